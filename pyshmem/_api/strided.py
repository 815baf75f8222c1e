"""The calls that take strides, which count elements in C order. Views do that work for every other call."""

import operator
from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy
from numpy.lib.stride_tricks import as_strided

from pyshmem import _core
from pyshmem._api.contexts import Ctx, note_remote_write
from pyshmem._api.indexed import get_at, put_at
from pyshmem._api.teams import TEAM_WORLD, Team
from pyshmem._base.observers import observed
from pyshmem._base.operands import Array, as_array, as_source, on_gpu, require_array
from pyshmem._base.raw_arrays import copyable
from pyshmem._base.tensors import note_write
from pyshmem._cuda.staging import assign, dense_copy, device_of


@observed
def iput(
    target: Array,
    source: Any,
    pe: SupportsIndex,
    tst: SupportsIndex = 1,
    sst: SupportsIndex = 1,
    size: SupportsIndex | None = None,
    ctx: Ctx | None = None,
) -> None:
    """Puts every `sst`th element of `source` into every `tst`th of `target`: `size` of them, or all."""
    to = _target_elements(target, tst)
    source = as_source(source, to.array.dtype)
    values = _StridedElements(source, sst, "sst").read()
    note_remote_write(target, pe, ctx)
    if source.ndim == 0:
        for row, _ in to.rows(_count(to, to.size, size)):
            _core.put(row, source, pe, None, ctx)
        return
    if to.array.ndim > 1:
        values = dense_copy(values, device_of(values))  # An earlier row could overwrite a later one's values.
    for row, span in to.rows(_count(to, values.size, size)):
        _core.put(row, values[span], pe, None, ctx)


@observed
def iget(
    target: Array,
    source: Array,
    pe: SupportsIndex,
    tst: SupportsIndex = 1,
    sst: SupportsIndex = 1,
    size: SupportsIndex | None = None,
    ctx: Ctx | None = None,
) -> None:
    """Gets every `sst`th element of `source` into every `tst`th of `target`: `size` of them, or all."""
    to, remote = _target_elements(target, tst), _StridedElements(require_array(source, "source"), sst, "sst")
    values = to.read()
    count = _count(to, remote.size, size)
    for row, span in remote.rows(count):
        _core.get(values[span], row, pe, None, ctx)
    to.write_back(values, count)
    note_write(target)


@observed
def ibput(
    target: Array,
    source: Any,
    pe: SupportsIndex,
    tst: SupportsIndex = 1,
    sst: SupportsIndex = 1,
    bsize: SupportsIndex = 1,
    nblocks: SupportsIndex | None = None,
    ctx: Ctx | None = None,
) -> None:
    """Puts blocks of `bsize` elements, which start `sst` apart in `source` and `tst` apart in `target`.

    It moves `nblocks` of them, or all that the source holds.
    """
    _core.require_writable(target)
    to = _Blocks(require_array(target, "target"), tst, bsize, "tst")
    values = as_source(source, to.array.dtype)
    if values.ndim:
        blocks = _Blocks(values, sst, bsize, "sst")
        count = _block_count(to, blocks.count, nblocks)
        values = (blocks if blocks.has_view else blocks.copy()).view(count)
    else:
        count = _block_count(to, to.count, nblocks)
    note_remote_write(target, pe, ctx)
    if to.has_view:
        _core.put(to.view(count), values, pe, None, ctx)
    else:
        put_at(to.array, to.indices(count), values, operator.index(pe), ctx)


@observed
def ibget(
    target: Array,
    source: Array,
    pe: SupportsIndex,
    tst: SupportsIndex = 1,
    sst: SupportsIndex = 1,
    bsize: SupportsIndex = 1,
    nblocks: SupportsIndex | None = None,
    ctx: Ctx | None = None,
) -> None:
    """Gets blocks of `bsize` elements, which start `sst` apart in `source` and `tst` apart in `target`.

    It moves `nblocks` of them, or all that the source holds.
    """
    _core.require_writable(target)
    to = _Blocks(require_array(target, "target"), tst, bsize, "tst")
    remote = _Blocks(require_array(source, "source"), sst, bsize, "sst")
    count = _block_count(to, remote.count, nblocks)
    if remote.array.dtype != to.array.dtype:
        raise TypeError(f"the source has dtype {remote.array.dtype} and the target {to.array.dtype}")
    flat = to if to.has_view else to.copy()
    if remote.has_view:
        _core.get(flat.view(count), remote.view(count), pe, None, ctx)
    else:
        assign(
            flat.view(count), as_array(get_at(remote.array, remote.indices(count), operator.index(pe), ctx))
        )
    if flat is not to:
        index = to.indices(count)
        copyable(to.array)[index] = copyable(flat.view(count))  # Peers may be writing between the blocks.
    note_write(target)


@observed
def alltoalls(
    target: Array,
    source: Any,
    tst: SupportsIndex = 1,
    sst: SupportsIndex = 1,
    size: SupportsIndex | None = None,
    team: Team | None = None,
) -> None:
    """Sends block j of rank i's source to block i of rank j's target, with strides. Collective.

    Only every `sst`th element of `source` and every `tst`th of `target` take part. `size` counts those of one
    block.
    """
    try:
        to, values, sent = _alltoall_operands(target, source, tst, sst)
    except (TypeError, ValueError):
        _core.refuse_collective("alltoall", team, target, source)
        raise
    _core.alltoall(values, sent, size, team)
    to.write_back(values, to.size if size is None else operator.index(size) * (team or TEAM_WORLD).n_pes())
    note_write(target)


def check_alltoalls(
    target: Array,
    source: Any,
    tst: SupportsIndex = 1,
    sst: SupportsIndex = 1,
    size: SupportsIndex | None = None,
    team: Team | None = None,
) -> None:
    _core.checks.alltoall(*_alltoall_operands(target, source, tst, sst)[1:], size, team)


def _alltoall_operands(
    target: Array, source: Any, tst: SupportsIndex, sst: SupportsIndex
) -> "tuple[_StridedElements, Array, Array]":
    to = _target_elements(target, tst)
    return to, to.read(), _StridedElements(as_source(source, to.array.dtype), sst, "sst").read()


def _target_elements(target: Any, stride: SupportsIndex) -> "_StridedElements":
    _core.require_writable(target)  # The target's rows, or a copy, could be writable although it is not.
    return _StridedElements(require_array(target, "target"), stride, "tst")


class _StridedElements:
    """Every `stride`th element of an array."""

    def __init__(self, array: Array, stride: SupportsIndex, name: str) -> None:
        if (stride := operator.index(stride)) < 1:
            raise ValueError(f"{name} is {stride}; it must be at least 1")
        self.array, self._stride = array.reshape(-1) if array.flags.c_contiguous else array, stride
        self.size = -(-array.size // stride)

    def read(self) -> Array:
        """Returns a view of the elements if one exists, and otherwise a copy."""
        flat = (
            self.array if self.array.ndim == 1 else dense_copy(self.array, device_of(self.array)).reshape(-1)
        )
        return flat[:: self._stride]

    def write_back(self, values: Array, count: int) -> None:
        """Stores the first `count` values in the array, in case `read` returned a copy."""
        for row, span in self.rows(count) if self.array.ndim > 1 else ():
            assign(row, values[span])

    def rows(self, count: int) -> Iterator[tuple[Array, slice]]:
        """Yields the first `count` elements as views along the last axis, each with its slice of them."""
        done = 0
        for number, index in enumerate(numpy.ndindex(self.array.shape[:-1])):
            first = -number * self.array.shape[-1] % self._stride
            row = self.array[index][first :: self._stride][: count - done]
            yield row, slice(done, done + row.size)
            done += row.size
            if done == count:
                return


class _Blocks:
    """Blocks of `size` elements of an array, which start `stride` elements apart."""

    def __init__(self, array: Array, stride: SupportsIndex, size: SupportsIndex, name: str) -> None:
        self._stride, self._size, self._name = operator.index(stride), operator.index(size), name
        if not 1 <= self._size <= self._stride:
            raise ValueError(
                f"bsize is {size} and {name} is {stride}; both must be at least 1, and {name} >= bsize"
            )
        self.array = array.reshape(-1) if array.flags.c_contiguous else array
        self.has_view = self.array.ndim == 1
        self.count = (array.size - self._size) // self._stride + 1

    def copy(self) -> "_Blocks":
        return _Blocks(dense_copy(self.array, device_of(self.array)), self._stride, self._size, self._name)

    def view(self, count: int) -> Array:
        """Returns the first `count` blocks as rows."""
        array, (step,) = self.array, self.array.strides
        shape, strides = (count, self._size), (self._stride * step if count > 1 else 0, step)
        if on_gpu(array):
            return type(array)(shape, array.dtype, array.data, strides)
        as_bytes = array.view(f"V{array.itemsize}")  # as_strided cannot describe every dtype.
        return as_strided(as_bytes, shape, strides).view(array.dtype)

    def indices(self, count: int) -> tuple[Array, ...]:
        """Returns the indices of the same elements."""
        starts = numpy.array(range(0, count * self._stride, self._stride), numpy.int64)
        return numpy.unravel_index(starts[:, None] + numpy.arange(self._size), self.array.shape)


def _block_count(target: _Blocks, available: int, nblocks: SupportsIndex | None) -> int:
    count = available if nblocks is None else operator.index(nblocks)
    if not 0 <= count <= min(available, target.count):
        raise ValueError(
            f"nblocks {count} does not fit a source of {available} blocks and a target of {target.count}"
        )
    return count


def _count(target: _StridedElements, available: int, size: SupportsIndex | None) -> int:
    count = available if size is None else operator.index(size)
    if not 0 <= count <= min(available, target.size):
        raise ValueError(
            f"size {count} does not fit {available} strided elements and a target of {target.size}"
        )
    return count
