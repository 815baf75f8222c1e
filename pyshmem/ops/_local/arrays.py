"""One PE's own arrays, whether NumPy's or CuPy's."""

import math
from functools import cache
from typing import Any, TypeAlias

import numpy

from pyshmem import _core
from pyshmem._base.operands import as_array, exports_memory, on_gpu
from pyshmem._base.raw_arrays import copyable, gpu_empty, viewed_as
from pyshmem.ops._cache import plan_cache
from pyshmem.ops._layout import Shape, along, memory_order

Array: TypeAlias = Any  # numpy.ndarray or cupy.ndarray; CuPy is optional and has no type stubs
DType: TypeAlias = numpy.dtype[Any]

# The types that arithmetic takes, and what tile.cuh calls them.
KERNEL_TYPES = {"float16": "Half", "bfloat16": "BFloat16", "float32": "float", "float64": "double"}
# Within these limits, in bytes, cudaMemcpy2DAsync is faster than CuPy's strided copy.
_MIN_COPY_WIDTH, _MAX_COPY_PITCH = 512, 2**31 - 1


def device_of(array: Array) -> str:
    return "cpu" if isinstance(array, numpy.ndarray) else "cuda"


def namespace(device: str) -> Any:
    if device == "cpu":
        return numpy
    import cupy

    return cupy


def in_memory_order(array: Array, channels_last: bool) -> Array:
    return array.transpose(memory_order(array.ndim, True)) if channels_last else array


def from_memory_order(array: Array, channels_last: bool) -> Array:
    return array.transpose(0, -1, *range(1, array.ndim - 1)) if channels_last else array


def is_dense(array: Array, channels_last: bool = False) -> bool:
    """Whether ``array`` lies without gaps in C order or, with axis 1 innermost, channels last."""
    return (
        _has_channels_last_strides(array.shape, array.strides, array.itemsize)
        if channels_last
        else array.flags.c_contiguous
    )


# Transposing a CuPy array to read its flags takes as long as launching a kernel.
@plan_cache
def _has_channels_last_strides(shape: Shape, strides: Shape, itemsize: int) -> bool:
    pairs = zip(shape, strides, _dense_strides(shape, itemsize, True), strict=True)
    return 0 in shape or all(length == 1 or stride == dense for length, stride, dense in pairs)


@plan_cache
def _dense_strides(shape: Shape, itemsize: int, channels_last: bool) -> Shape:
    order = memory_order(len(shape), channels_last)
    inner = (order[order.index(axis) + 1 :] for axis in range(len(shape)))
    return tuple(math.prod(shape[axis] for axis in axes) * itemsize for axes in inner)


def is_channels_last(array: Array) -> bool:
    return array.ndim > 2 and is_dense(array, True)


def copied(array: Array, channels_last: bool) -> Array:
    copy = copyable(in_memory_order(array, channels_last)).copy(order="C")
    return from_memory_order(viewed_as(copy, array.dtype), channels_last)


def empty(shape: Shape, dtype: DType, device: str, channels_last: bool = False) -> Array:
    strides = _dense_strides(shape, dtype.itemsize, True) if channels_last else None
    return (
        numpy.ndarray(shape, dtype, strides=strides) if device == "cpu" else gpu_empty(shape, dtype, strides)
    )


def copy_rows(target: Array, axis: int, start: int, source: Array, channels_last: bool) -> None:
    """Copy ``source`` into ``target`` from row ``start`` of ``axis``. Both are dense, in the same order."""
    row = _dense_strides(source.shape, source.itemsize, channels_last)[axis]
    width, pitch = source.shape[axis] * row, target.shape[axis] * row
    if not on_gpu(source) or width < _MIN_COPY_WIDTH or pitch > _MAX_COPY_PITCH:
        target[along(axis, (start, start + source.shape[axis]))] = source
        return
    cuda = namespace("cuda").cuda
    cuda.runtime.memcpy2DAsync(
        target.data.ptr + start * row,
        pitch,
        source.data.ptr,
        width,
        width,
        source.nbytes // width,
        cuda.runtime.memcpyDeviceToDevice,
        cuda.get_current_stream().ptr,
    )


def to_device(array: Array, device: str, channels_last: bool = False) -> Array:
    """``array`` on ``device``, dense in the given memory order. It is copied only if it has to be."""
    if device_of(array) == device and is_dense(array, channels_last):
        return array
    stored = copyable(in_memory_order(array, channels_last))
    if not stored.flags.c_contiguous:
        stored = stored.copy(order="C")
    if device_of(stored) != device:
        stored = stored.get() if device == "cpu" else namespace(device).asarray(stored, blocking=True)
    return from_memory_order(viewed_as(stored, array.dtype), channels_last)


@cache
def dtype_name(dtype: DType) -> str:
    """Cached, because ``str(dtype)`` takes microseconds."""
    return str(dtype)


def accumulator(dtype: DType) -> DType:
    """The type in which sums of ``dtype`` are kept."""
    return numpy.dtype(numpy.float64 if dtype.itemsize == 8 else numpy.float32)


def check_floats(**arrays: Array) -> None:
    """Require one floating-point type of all the arrays that are not None."""
    (first, dtype), *others = [(name, a.dtype) for name, a in arrays.items() if a is not None]
    if dtype_name(dtype) not in KERNEL_TYPES:
        raise TypeError(f"{first} is {dtype}, but must be one of {', '.join(KERNEL_TYPES)}")
    for name, other in others:
        if other != dtype:
            raise TypeError(f"{first} is {dtype}, but {name} is {other}")


def output(
    out: Array | None, shape: Shape, like: Array, channels_last: bool = False, /, **inputs: Array
) -> Array:
    """The array to write a result to: ``out``, once it is checked, or else a new one.

    ``out`` may be in either memory order, and must not overlap ``inputs``.
    """
    device = device_of(like)
    xp = namespace(device)
    if out is None:
        return empty(shape, like.dtype, device, channels_last)
    if not exports_memory(out):
        raise TypeError(f"out must be an array, not {type(out).__name__}")
    given, out = out, as_array(out)
    if out.dtype != like.dtype:
        raise TypeError(f"out is {out.dtype}, but the result is {like.dtype}")
    if device_of(out) != device:
        raise ValueError(f"out is on {device_of(out)}, but the result is on {device}")
    if device == "cuda" and (ordinal := out.data.device_id) != like.data.device_id:
        raise ValueError(f"out is on cuda:{ordinal}, but the result is on cuda:{like.data.device_id}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape} on this PE, but the result has {shape}")
    if not is_dense(out) and not is_channels_last(out):
        raise ValueError(
            f"out must be C-contiguous or channels last, but has shape {out.shape} and strides {out.strides}"
        )
    if device == "cpu" and not out.flags.writeable:
        raise ValueError("out is read-only")
    if given is not out or out.dtype.names:
        _core.require_writable(given)
    for name, array in inputs.items():
        comparable = array is not None and array.size and out.size and device_of(array) == device
        # An empty part overlaps nothing, but its PE should refuse what the others do.
        if out is array or (comparable and xp.may_share_memory(out, array)):
            raise ValueError(f"out overlaps {name}")
    return out
