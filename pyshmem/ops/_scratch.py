"""Temporary arrays, and how long they live.

A captured CUDA graph holds addresses, and CuPy's pool would hand a temporary's memory to someone else as soon
as the call returned. So whatever a call uses during a capture is kept until finalize.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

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
    """For whatever owns GPU memory that a launch uses and the caller does not hold, cached or not."""
    if capturing():
        _job.current().cache.setdefault(__name__, {})[id(owner)] = owner
    return owner


def keeping() -> AbstractContextManager[Any]:
    """Within this, `keep` applies to all that CuPy allocates on this thread."""
    import cupy

    allocate, kept = cupy.cuda.get_allocator(), _job.current().cache.setdefault(__name__, {})

    def allocate_and_keep(size: int) -> Any:
        memory = allocate(size)
        kept[id(memory)] = memory
        return memory

    manager: AbstractContextManager[Any] = cupy.cuda.using_allocator(allocate_and_keep)
    return manager


def scratch(shape: Shape, dtype: DType, device: str, channels_last: bool = False) -> Array:
    array = empty(shape, dtype, device, channels_last)
    return keep(array) if device == "cuda" else array


def dense(array: Array, device: str, channels_last: bool = False, alignment: int = 1) -> Array:
    """``array`` on ``device`` without gaps, in that order: itself, or else a temporary."""
    if device_of(array) != device:
        if device == "cuda" and capturing():
            raise RuntimeError("a CUDA graph cannot capture an operation with an operand on the host")
        return to_device(array, device, channels_last)
    if _fit(array, channels_last, alignment):
        return array
    copy = scratch(array.shape, array.dtype, device, channels_last)
    copy[...] = array
    return copy


@contextmanager
def writing(target: Array, channels_last: bool = False, alignment: int = 1) -> Iterator[Array]:
    """Yields an array without gaps, in that order, whose values end up in ``target``."""
    if _fit(target, channels_last, alignment):
        yield target
        return
    stand_in = scratch(target.shape, target.dtype, device_of(target), channels_last)
    yield stand_in
    target[...] = stand_in


def _fit(array: Array, channels_last: bool, alignment: int) -> bool:
    """Only GPU arrays may be asked for an alignment."""
    return is_dense(array, channels_last) and (alignment == 1 or array.data.ptr % alignment == 0)
