"""One PE's own arrays, whether NumPy's or CuPy's."""

from typing import Any, TypeAlias

import numpy

from pyshmem._operands import as_array, on_gpu
from pyshmem.ops._layout import Shape

Array: TypeAlias = Any  # numpy.ndarray or cupy.ndarray; CuPy is optional and has no type stubs
DType: TypeAlias = numpy.dtype[Any]

# The types that arithmetic takes, and what tile.cuh calls them.
KERNEL_TYPES = {"float16": "Half", "bfloat16": "BFloat16", "float32": "float", "float64": "double"}


def device_of(array: Array) -> str:
    return "cuda" if on_gpu(array) else "cpu"


def namespace(device: str) -> Any:
    if device == "cpu":
        return numpy
    import cupy

    return cupy


def to_device(array: Array, device: str) -> Array:
    """``array`` in C order on ``device``, copied only if it has to be."""
    if not array.flags.c_contiguous:
        array = array.copy(order="C")
    if device_of(array) == device:
        return array
    return array.get() if device == "cpu" else namespace(device).asarray(array, blocking=True)


def accumulator(dtype: DType) -> DType:
    return numpy.dtype(numpy.float64 if dtype.itemsize == 8 else numpy.float32)


def check_floats(**arrays: Array) -> None:
    """Require one floating-point type of all the arrays that are not None."""
    (first, dtype), *others = ((name, a.dtype) for name, a in arrays.items() if a is not None)
    if str(dtype) not in KERNEL_TYPES:
        raise TypeError(f"{first} is {dtype}, but must be one of {', '.join(KERNEL_TYPES)}")
    for name, other in others:
        if other != dtype:
            raise TypeError(f"{first} is {dtype}, but {name} is {other}")


def output(out: Array | None, shape: Shape, like: Array, **inputs: Array) -> Array:
    """The array to write a result to: ``out`` if it is fit for that, or a new one if it is None."""
    device = device_of(like)
    xp = namespace(device)
    if out is None:
        return xp.empty(shape, like.dtype)
    if as_array(out) is not out:
        raise TypeError(f"out must be a NumPy or CuPy array, not {type(out).__name__}")
    if out.dtype != like.dtype:
        raise TypeError(f"out is {out.dtype}, but the result is {like.dtype}")
    if device_of(out) != device:
        raise ValueError(f"out is on {device_of(out)}, but the result is on {device}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape} on this PE, but the result has {shape}")
    if not out.flags.c_contiguous:
        raise ValueError(f"out must be C-contiguous, but has shape {out.shape} and strides {out.strides}")
    if device == "cpu" and not out.flags.writeable:
        raise ValueError("out is read-only")
    for name, array in inputs.items():
        comparable = array is not None and array.size and out.size and device_of(array) == device
        if comparable and xp.may_share_memory(out, array):
            raise ValueError(f"out overlaps {name}")
    return out
