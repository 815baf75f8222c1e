"""Temporary arrays, and how long they live.

A captured CUDA graph holds addresses, and CuPy's pool would hand a temporary's memory to someone else as soon
as the call returned. So whatever a call uses during a capture is kept until finalize.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from pyshmem import _job
from pyshmem.ops._local import Array, device_of, empty, is_dense, to_device

T = TypeVar("T")


def capturing() -> bool:
    """Whether a CUDA graph is capturing the current stream."""
    import cupy

    stream = cupy.cuda.get_current_stream()
    return bool(stream.ptr and stream.is_capturing())


def keep(owner: T) -> T:
    """For cached objects that own GPU memory which a launch uses."""
    if capturing():
        _job.current().cache.setdefault(__name__, {})[id(owner)] = owner
    return owner


@contextmanager
def keeping() -> Iterator[None]:
    """Within this, CuPy allocates on this thread from a pool that is kept. Stages then share their memory."""
    import cupy

    with cupy.cuda.using_allocator(keep(cupy.cuda.MemoryPool()).malloc):
        yield


def dense(array: Array, device: str, channels_last: bool = False, alignment: int = 1) -> Array:
    """``array`` on ``device`` without gaps, in that order: itself, or else a temporary."""
    if device_of(array) != device:
        if device == "cuda" and capturing():
            raise RuntimeError("a CUDA graph cannot capture an operation with an operand on the host")
        return to_device(array, device, channels_last)
    if _fit(array, channels_last, alignment):
        return array
    copy = empty(array.shape, array.dtype, device, channels_last)
    copy[...] = array
    return copy


@contextmanager
def writing(target: Array, channels_last: bool = False, alignment: int = 1) -> Iterator[Array]:
    """Yields an array without gaps, in that order, whose values end up in ``target``."""
    if _fit(target, channels_last, alignment):
        yield target
        return
    stand_in = empty(target.shape, target.dtype, device_of(target), channels_last)
    yield stand_in
    target[...] = stand_in


def _fit(array: Array, channels_last: bool, alignment: int) -> bool:
    """Only GPU arrays may be asked for an alignment."""
    return is_dense(array, channels_last) and (alignment == 1 or array.data.ptr % alignment == 0)
