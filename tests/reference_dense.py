"""Linear layers and norms as one process computes them, written without any of pyshmem's code."""

import numpy as np
import pytest


def linear(x, weight, bias=None):
    y = x.astype(np.float64) @ weight.astype(np.float64).T
    return y if bias is None else y + bias.astype(np.float64)


def norm(x, scale=None, bias=None, eps=1e-5, *, centered):
    x = x.astype(np.float64)
    if centered:
        x = x - x.mean(axis=-1, keepdims=True)
    y = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)
    y = y if scale is None else y * scale.astype(np.float64)
    return y if bias is None else y + bias.astype(np.float64)


def onnx(operator, *inputs, **attributes):
    """One of ONNX Runtime's operators, on float32. Skips the test where that is not installed."""
    onnxruntime, helper = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx.helper")
    named = {f"input{i}": array for i, array in enumerate(inputs) if array is not None}
    element = helper.np_dtype_to_tensor_dtype(np.dtype(np.float32))
    graph = helper.make_graph(
        [helper.make_node(operator, list(named), ["y"], **attributes)],
        operator,
        [helper.make_tensor_value_info(name, element, array.shape) for name, array in named.items()],
        [helper.make_tensor_value_info("y", element, None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, named)[0]
