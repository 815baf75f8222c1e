"""Other libraries' arrays and streams, and Python's values, as operands. The compiled core calls these."""

import numbers
import sys
from typing import Any

import numpy

from ._values import as_values

Array = Any  # a numpy.ndarray or a cupy.ndarray

_DLPACK_HOST = (1, 3)  # plain and pinned
_VALUES = (numbers.Number, numpy.generic, list, tuple, range, str, bytes)


def on_gpu(array: Array) -> bool:
    return not isinstance(array, numpy.ndarray)


def address_of(array: Array) -> int:
    return int(array.data.ptr if on_gpu(array) else array.ctypes.data)


def exports_memory(obj: Any) -> bool:
    """Whether it is an array of any library's. From NumPy 2.6 on, scalars have DLPack's methods too."""
    return hasattr(obj, "__dlpack__") and not isinstance(obj, numpy.generic)


def _existing_array(obj: Any) -> Array | None:
    """The memory of `obj` as a NumPy or CuPy array, with no copy."""
    if isinstance(obj, numpy.ndarray):
        return obj
    if not exports_memory(obj):
        return None
    torch = sys.modules.get("torch")
    if torch and isinstance(obj, torch.Tensor):
        return _from_torch(torch, obj)
    return _from_dlpack(obj)


def _from_dlpack(obj: Any) -> Array:
    if obj.__dlpack_device__()[0] not in _DLPACK_HOST:
        import cupy

        return obj if isinstance(obj, cupy.ndarray) else cupy.from_dlpack(obj)
    array = numpy.from_dlpack(obj)
    return array if array.flags.writeable or _says_if_read_only(obj) else numpy.asarray(_Writable(array))


def _from_torch(torch: Any, tensor: Any) -> Array:
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("a tensor's memory must hold its values: call resolve_conj() or resolve_neg() first")
    if tensor.dtype != torch.bfloat16:
        return _from_dlpack(tensor.detach())
    import ml_dtypes

    return _from_dlpack(tensor.detach().view(torch.int16)).view(ml_dtypes.bfloat16)


def _says_if_read_only(obj: Any) -> bool:
    """Before version 1, DLPack could not, and NumPy assumes the worst."""
    try:
        return "versioned" in repr(obj.__dlpack__(max_version=(1, 0)))
    except TypeError:
        return False


class _Writable:
    def __init__(self, array: numpy.ndarray[Any, Any]) -> None:
        self._owner = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def runs_on_gpu(target: Any, source: Any) -> bool:
    """Where a collective with these operands was meant to run, however wrong they are."""
    operand = next((obj for obj in (target, source) if hasattr(obj, "__dlpack_device__")), None)
    return operand is not None and operand.__dlpack_device__()[0] not in _DLPACK_HOST


def as_array(obj: Any) -> Array:
    array = _existing_array(obj)
    return numpy.asarray(obj) if array is None else array


def require_array(obj: Any, role: str) -> Array:
    array = None if isinstance(obj, numpy.generic) else _existing_array(obj)
    if array is None:
        hint = "; a[3] is a copy, while a[3:4] is a view" if isinstance(obj, numpy.generic) else ""
        raise TypeError(f"the {role} must be an array, not {type(obj).__name__}{hint}")
    return array


def as_source(obj: Any, dtype: numpy.dtype[Any]) -> Array:
    """An array as it is; a scalar or list in `dtype`."""
    return as_values(obj, dtype) if isinstance(obj, _VALUES) else require_array(obj, "source")


def as_bits(obj: Any, dtype: numpy.dtype[Any]) -> int:
    """One number, as the bits of a word of `dtype`."""
    array = as_source(obj, dtype)
    if array.size != 1:
        raise ValueError(f"the value must be one number, not shape {array.shape}")
    if array.dtype != dtype:
        raise TypeError(f"the value has dtype {array.dtype} and the target {dtype}")
    return int.from_bytes(array.tobytes(), "little")


def stream_pointer(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for name in ("ptr", "cuda_stream"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    raise TypeError(f"stream must be a CuPy or PyTorch stream, not {type(stream).__name__}")
