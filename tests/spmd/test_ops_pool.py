"""Pooling across the PEs of a job, against ONNX Runtime."""

import re

import numpy as np
import pytest
from onnx import helper, numpy_helper

from pyshmem import ops
from tests.spmd.ops_helpers import random_split, whole
from tests.support import reference
from tests.support.reference import assert_close, normal


@pytest.mark.parametrize("seed", range(9))
def test_random_windows_and_splits(seed, device, eager):
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    kernel = rng.integers(1, 5, rank)
    attributes = {
        "strides": rng.integers(1, 3, rank).tolist(),
        "pads": rng.integers(0, kernel, (2, rank)).ravel().tolist(),
    }
    x = normal(rng, (2, 3, *rng.integers(4, 4 + 40 // rank**2, rank)))
    split = random_split(rng, x, device)
    for operation, name, extra in [
        (ops.max_pool, "MaxPool", {}),
        (ops.average_pool, "AveragePool", {"count_include_pad": seed % 2}),
    ]:
        y = operation(split, kernel, **attributes, **extra)
        assert y.axis == split.axis
        assert_close(
            whole(y), reference.onnx(name, {"x": x}, kernel_shape=kernel.tolist(), **attributes, **extra)
        )


@pytest.mark.parametrize("seed", range(6))
def test_ceil_mode(seed, device, eager):
    rng = np.random.default_rng(seed)
    kernel = rng.integers(2, 5, seed % 2 + 1)
    attributes = {
        "strides": rng.integers(2, 5, len(kernel)).tolist(),
        "pads": rng.integers(0, kernel, (2, len(kernel))).ravel().tolist(),
        "ceil_mode": 1,
    }
    x = normal(rng, (2, 3, *rng.integers(5, 20, len(kernel))))
    split = random_split(rng, x, device, 2)
    # With count_include_pad, ONNX Runtime departs from ONNX's own cases.
    for operation, name in [(ops.max_pool, "MaxPool"), (ops.average_pool, "AveragePool")]:
        expected = reference.onnx(name, {"x": x}, 19, kernel_shape=kernel.tolist(), **attributes)
        assert_close(whole(operation(split, kernel, **attributes)), expected)


@pytest.mark.large  # ONNX computes their results in Python.
def test_onnxs_own_cases(device):
    """Those of floats, and without indices. Importing the modules is what makes their cases."""
    from onnx.backend.test.case import node
    from onnx.backend.test.case.node import averagepool, maxpool  # noqa: F401

    cases = [
        case
        for case in node._NodeTestCases
        if "pool" in case.name and not re.search("uint8|argmax", case.name)
    ]
    assert len(cases) > 30
    for case in cases:
        (call,), (((x,), (expected,)),) = case.model.graph.node, case.data_sets
        attributes = {each.name: helper.get_attribute_value(each) for each in call.attribute}
        attributes["auto_pad"] = attributes.get("auto_pad", b"NOTSET").decode()
        operation = ops.max_pool if call.op_type == "MaxPool" else ops.average_pool
        x, expected = (
            array if isinstance(array, np.ndarray) else numpy_helper.to_array(array)
            for array in (x, expected)
        )
        y = whole(operation(ops.shard(x, 2, device=device), **attributes))
        np.testing.assert_allclose(y, expected, rtol=1e-3, atol=1e-4, err_msg=case.name)


@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_the_global_average_is_rounded_once(dtype, device):
    x = normal(0, (2, 5, 33, 40), dtype)
    for axis in (1, 2):
        y = ops.global_average_pool(random_split(np.random.default_rng(axis), x, device, axis))
        assert (y.axis, y.dtype) == (axis, dtype)
        assert_close(whole(y), x.astype(np.float64).mean(axis=(2, 3), keepdims=True))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.max_pool(x, [9]), ValueError, "spans 9"),
        (lambda x: ops.max_pool(x, [2, 2]), ValueError, "kernel_shape must be 1"),
        (lambda x: ops.average_pool(x, None), TypeError, "kernel_shape"),
        (lambda x: ops.global_average_pool(x.local), TypeError, "ShardedArray"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(ops.shard(np.ones((1, 2, 8)), 2))
