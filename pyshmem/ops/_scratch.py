"""Temporary arrays, and how long they live.

A captured CUDA graph holds addresses, and CuPy's pool would hand a temporary's memory to someone else as soon
as the call returned. So whatever a call uses during a capture is kept until finalize.
"""

from typing import TypeVar

from pyshmem import _job
from pyshmem.ops._layout import Shape
from pyshmem.ops._local import Array, DType, device_of, empty, is_dense, to_device

T = TypeVar("T")


def capturing() -> bool:
    """Whether a CUDA graph is capturing the current stream."""
    import cupy

    stream = cupy.cuda.get_current_stream()
    return bool(stream.ptr and stream.is_capturing())


def keep(owner: T) -> T:
    """Call this on whatever owns GPU memory that a launch uses and the caller does not hold, cached or not."""
    if capturing():
        _job.current().cache.setdefault(__name__, {})[id(owner)] = owner
    return owner


def scratch(shape: Shape, dtype: DType, device: str, channels_last: bool = False) -> Array:
    array = empty(shape, dtype, device, channels_last)
    return keep(array) if device == "cuda" else array


def dense(array: Array, device: str, channels_last: bool = False) -> Array:
    """``array`` on ``device`` without gaps, in that order: itself if it is so already, or else a temporary."""
    if device_of(array) != device:
        if device == "cuda" and capturing():
            raise RuntimeError("a CUDA graph cannot capture an operation with an operand on the host")
        return to_device(array, device, channels_last)
    if is_dense(array, channels_last):
        return array
    copy = scratch(array.shape, array.dtype, device, channels_last)
    copy[...] = array
    return copy
