"""Operands that the compiled core cannot use as they are. It calls these by name."""

import contextlib
import numbers
from typing import Any

import numpy

from . import _core, _job

Array = Any  # a numpy.ndarray or a cupy.ndarray

_DLPACK_HOST = (1, 3)  # plain and pinned
_VALUES = (numbers.Number, numpy.generic, list, tuple, range, str, bytes)


def on_gpu(array: Array) -> bool:
    return not isinstance(array, numpy.ndarray)


def _existing_array(obj: Any) -> Array | None:
    """The memory of `obj` as a NumPy or CuPy array, with no copy."""
    if isinstance(obj, numpy.ndarray):
        return obj
    if not hasattr(obj, "__dlpack__"):
        return None
    if obj.__dlpack_device__()[0] in _DLPACK_HOST:
        return numpy.from_dlpack(obj)
    import cupy

    return obj if isinstance(obj, cupy.ndarray) else cupy.from_dlpack(obj)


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


def as_values(obj: Any, dtype: numpy.dtype[Any]) -> numpy.ndarray[Any, Any]:
    """Python values in `dtype`. They may be rounded to a float type, but not otherwise change."""
    if dtype.kind in "SUMm" or dtype.names:
        values = numpy.array(obj, dtype)
        if dtype.kind in "SU" and (numpy.array(obj, dtype.kind) != values).any():
            raise ValueError(f"{obj!r} is too long for dtype {dtype}")
        return values

    given = numpy.array(obj)
    integral = dtype.kind in "biu"
    if given.dtype.kind == "O" or (integral and given.dtype.kind == "f"):
        given = numpy.array(obj, object)  # NumPy rounds a mix of large integers to floats.
        numeric = all(isinstance(value, numbers.Real) for value in given.flat)
    else:
        numeric = given.dtype.kind not in "SUMm" and (given.dtype.kind != "c" or dtype.kind == "c")
    if not numeric:
        raise TypeError(f"{_brief(obj)} cannot be taken as dtype {dtype}")
    return _as_integers(given, dtype) if integral else _as_floats(given, dtype)


def _as_integers(given: numpy.ndarray[Any, Any], dtype: numpy.dtype[Any]) -> numpy.ndarray[Any, Any]:
    if given.dtype.kind not in "biu":
        for value in given.flat:
            if not abs(value) < float("inf") or value != int(value):
                raise TypeError(f"{value} is not an integer, as dtype {dtype} requires")
    low, high = (0, 1) if dtype.kind == "b" else (numpy.iinfo(dtype).min, numpy.iinfo(dtype).max)
    for value in (given.min(), given.max()) if given.size else ():
        if not low <= int(value) <= high:
            raise ValueError(f"{value} is out of range for dtype {dtype}")
    return given.astype(dtype)


def _as_floats(given: numpy.ndarray[Any, Any], dtype: numpy.dtype[Any]) -> numpy.ndarray[Any, Any]:
    try:
        wide = given.astype(numpy.longdouble) if given.dtype.kind == "O" else given
    except (OverflowError, ValueError):
        raise ValueError(f"a value is out of range for dtype {dtype}") from None
    with numpy.errstate(over="ignore", invalid="ignore"):
        values = wide.astype(dtype)
    overflowed = numpy.isfinite(wide) & ~numpy.isfinite(values)
    if overflowed.any():
        raise ValueError(f"{wide[overflowed][0]} is out of range for dtype {dtype}")
    return values


def _brief(obj: Any) -> str:
    text = repr(obj)
    return text if len(text) <= 60 else f"{text[:57]}..."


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


def copy_beside(array: Array, neighbour: Array) -> Array:
    """A private copy of `array` on the device of `neighbour`, made in the current stream's order."""
    if on_gpu(neighbour):
        import cupy

        with neighbour.device:
            # CuPy would read pinned memory in place, after we have returned.
            return cupy.array(array) if on_gpu(array) else cupy.asarray(numpy.array(array))
    if not on_gpu(array):
        return array.copy()
    job = _job.current()
    if "cuda" in job.heaps:
        job.runtime.synchronize("a copy to the host")  # Unlike CuPy's wait, this one answers Ctrl-C.
    return array.get()


def staged_get(target: Array, source: Array, pe: int, count: int) -> None:
    """A get whose target is on another device than its source, or overlaps it."""
    shape = () if source.ndim == 0 else (count,)
    if on_gpu(source):
        import cupy

        with source.device:
            landed = cupy.empty(shape, source.dtype)
    else:
        landed = numpy.empty(shape, source.dtype)
    _core.get(landed, source, pe, landed.size)
    if on_gpu(landed) or on_gpu(target):
        landed = copy_beside(landed, target)
    with target.device if on_gpu(target) else contextlib.nullcontext():
        if count == target.size:
            target[...] = landed.reshape(target.shape) if source.ndim else landed
        else:
            target.flat[:count] = landed
