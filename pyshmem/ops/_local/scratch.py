"""Temporary arrays."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from pyshmem._base.raw_arrays import copyable
from pyshmem._cuda.capture import capturing, keep, outside_capture, refuse_capture
from pyshmem.ops._local.arrays import Array, device_of, empty, is_dense, to_device


def upload_table(array: Array) -> Array:
    """Copy one of a plan's arrays to the GPU. The copy is complete on return, even during a capture."""
    with outside_capture():
        return to_device(array, "cuda")


class Table:
    """As `upload_table`, for a plan that may be new at every call: the host does not wait for the copy."""

    def __init__(self, array: Array) -> None:
        import cupy

        with outside_capture(), cupy.cuda.using_allocator(_table_pool().malloc):
            self._array = cupy.asarray(array)
            self._copied = cupy.cuda.get_current_stream().record(cupy.cuda.Event(disable_timing=True))

    def get(self) -> Array:
        """The array on the GPU, for work on the current stream."""
        if (copied := self._copied) is not None:
            import cupy

            if copied.done:
                self._copied = None
            elif capturing():
                copied.synchronize()
            else:
                cupy.cuda.get_current_stream().wait_event(copied)
        return keep(self._array)


@cache
def _table_pool() -> Any:
    """In the default pool, each table would split a result's free block, and so cost another of those."""
    import cupy

    return cupy.cuda.MemoryPool()


def dense(array: Array, device: str, channels_last: bool = False, alignment: int = 1) -> Array:
    """``array`` itself if it is on ``device``, aligned and dense in the given order, or else such a copy."""
    if device_of(array) != device:
        if device == "cuda":
            refuse_capture("an operation with an operand on the host")
        return to_device(array, device, channels_last)
    if _is_usable(array, channels_last, alignment):
        return array
    copy = empty(array.shape, array.dtype, device, channels_last)
    copyable(copy)[...] = copyable(array)
    return copy


def dense_output(
    target: Array, channels_last: bool = False, alignment: int = 1
) -> AbstractContextManager[Array]:
    """Yields ``target`` if it is aligned and dense, or else a temporary that is copied to it on exit."""
    return (
        nullcontext(target)
        if _is_usable(target, channels_last, alignment)
        else _through_temporary(target, channels_last)
    )


@contextmanager
def _through_temporary(target: Array, channels_last: bool) -> Iterator[Array]:
    temporary = empty(target.shape, target.dtype, device_of(target), channels_last)
    yield temporary
    copyable(target)[...] = copyable(temporary)


def _is_usable(array: Array, channels_last: bool, alignment: int) -> bool:
    """An ``alignment`` other than 1 is valid only for a GPU array."""
    return is_dense(array, channels_last) and (alignment == 1 or array.data.ptr % alignment == 0)
