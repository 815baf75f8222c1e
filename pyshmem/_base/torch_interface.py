"""The parts of PyTorch that the compiled core calls for plain tensors, without any Python code between."""

import sys
from typing import Any

from pyshmem._base import streams, tensors

_FIRST_VERSION = "2.6"  # Tensors of an older PyTorch take the general path.


def describe() -> dict[str, Any] | None:
    """Returns what csrc/bindings/torch_interface.cpp reads."""
    torch = sys.modules["torch"]
    if torch.__version__ < _FIRST_VERSION:
        return None
    return {
        "tensor_type": torch.Tensor,
        "parameter_type": torch.nn.Parameter,
        "strided": torch.strided,
        "dtypes": tensors.NUMPY_DTYPES,
        "is_tracing": torch._C._is_tracing,
        "dispatch_modes": torch._C._len_torch_dispatch_stack,
        "function_modes": torch._C._len_torch_function_stack,
        "without_function_modes": _without_function_modes,
        "increment_version": torch._C._increment_version,
        "raw_stream": getattr(torch._C, "_cuda_getCurrentRawStream", None),  # A build for the CPU has none.
        "stream_objects": _stream_objects,
    }


def _without_function_modes() -> Any:
    """Returns a context that turns the modes off, or None if one of them is tracing the program."""
    return None if tensors.is_traced() else sys.modules["torch"]._C.DisableTorchFunction()


def _stream_objects(ordinal: int) -> tuple[Any, Any]:
    stream = sys.modules["torch"].cuda.current_stream(ordinal)
    return stream, streams.ForeignStream(stream.cuda_stream, stream)
