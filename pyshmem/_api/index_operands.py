"""Brings the operands of an access by index into the one form that the core takes."""

import numbers
import operator
from typing import Any

import numpy

from pyshmem import _core
from pyshmem._api.contexts import Ctx
from pyshmem._api.teams import TEAM_WORLD
from pyshmem._base.errors import IndexValueError
from pyshmem._base.operands import Array, as_array, as_source, on_gpu
from pyshmem._base.raw_arrays import copyable, viewed_as
from pyshmem._cuda.capture import refuse_capture
from pyshmem._cuda.staging import dense_copy, device_of

_SCALAR_SIZES = (1, 2, 4, 8)  # that the core repeats by itself


class Items:
    """The rows that a call names. Each has a place in C order on the table's first `axes` axes, and a rank.

    What is on the host has been checked, if the table is on a GPU. The rest is left to the core.
    """

    def __init__(self, table: Array, indices: Any, pe: Any) -> None:
        arrays = _index_arrays(table, indices if isinstance(indices, tuple) else (indices,))
        self._table, self.axes, self.places = table, len(arrays), _places(table, arrays)
        self.ranks: Any = operator.index(pe) if isinstance(pe, numbers.Integral) else _integers(pe, "pe")
        try:
            self.shape = numpy.broadcast_shapes(self.places.shape, numpy.shape(self.ranks))
        except ValueError:
            raise ValueError(
                f"pe of shape {numpy.shape(self.ranks)} does not fit indices of shape {self.places.shape}"
            ) from None

    def plain_indices(self) -> Array:
        return self._plain(self.places, self.shape, "indices")

    def plain_ranks(self, ctx: Ctx | None) -> Array | int:
        if isinstance(ranks := self.ranks, int):
            return ranks
        if on_gpu(self._table) and not on_gpu(ranks):
            size = len(TEAM_WORLD._member().pes if ctx is None else ctx._pes)
            if (bad := ranks[(ranks < 0) | (ranks >= size)]).size:
                raise ValueError(f"PE {bad[0]} is out of range: there are {size} PEs")
        return self._plain(ranks, self.shape, "pe")

    def plain_rows(self, values: Any, role: str) -> Array:
        values = as_source(values, self._table.dtype)
        if not on_gpu(values) and not values.ndim and values.itemsize in _SCALAR_SIZES:
            return values
        rows = self._plain(copyable(values), self.shape + self._table.shape[self.axes :], role)
        return viewed_as(rows, values.dtype)

    def _plain(self, array: Array, shape: tuple[int, ...], role: str) -> Array:
        """Returns `array` broadcast to `shape`, contiguous, aligned and private, on the table's device."""
        if array.shape != shape:
            try:
                array = _array_module(array).broadcast_to(array, shape)
            except ValueError:
                raise ValueError(
                    f"{role} of shape {array.shape} does not fit indices that choose shape {shape}"
                ) from None
        device = device_of(self._table)
        fits = device_of(array) == device and _core.is_dense_and_private(array)
        return array if fits else dense_copy(array, device)


def _index_arrays(table: Array, given: tuple[Any, ...]) -> list[Array]:
    """Returns an index array for each leading axis. A mask becomes the positions at which it is true."""
    arrays: list[Array] = []
    for index in map(as_array, given):
        if index.dtype != bool:
            arrays.append(_integers(index, "indices"))
        elif index.ndim and index.shape == table.shape[len(arrays) :][: index.ndim]:
            if on_gpu(index):
                refuse_capture("an access by a mask, whose true elements the host must count")
            arrays += index.nonzero()
        else:
            raise IndexValueError(
                f"a mask of shape {index.shape} does not fit an array of shape {table.shape}"
            )
    if not 0 < len(arrays) <= table.ndim:
        raise IndexValueError(f"{len(arrays)} index arrays do not fit an array of shape {table.shape}")
    return arrays


def _places(table: Array, arrays: list[Array]) -> Array:
    """Returns places in C order. An index on a GPU that is out of range gives one for a kernel to refuse."""
    if len(arrays) == 1 and (on_gpu(arrays[0]) or not on_gpu(table)):
        return arrays[0]

    for index, extent in zip(arrays, table.shape, strict=False):
        if not on_gpu(index) and index.size and not -extent <= index.min() <= index.max() < extent:
            bad = index[(index < -extent) | (index >= extent)]
            raise IndexValueError(f"index {bad[0]} is out of range for an axis of {extent} elements")
    if len(arrays) == 1:
        return arrays[0]
    if not any(map(on_gpu, arrays)):
        extents = [max(extent, 1) for extent in table.shape[: len(arrays)]]
        return numpy.asarray(numpy.ravel_multi_index(tuple(arrays), extents, mode="wrap"))

    refuse_capture("an access by several index arrays; one needs no conversion")
    device = device_of(next(filter(on_gpu, arrays)))
    arrays = [array if device_of(array) == device else dense_copy(array, device) for array in arrays]
    xp = _array_module(arrays[0])
    places, valid, count = 0, True, 1
    for index, extent in zip(arrays, table.shape, strict=False):
        places = places * extent + index % max(extent, 1)
        valid, count = valid & (-extent <= index) & (index < extent), count * extent
    return xp.asarray(xp.where(valid, places, count))


def _integers(obj: Any, role: str) -> Array:
    if obj is ... or isinstance(obj, slice):
        raise TypeError(f"{role} must be integers, not {obj!r}; slice the symmetric array instead")
    array = as_array(obj)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{role} must be integers, not {array.dtype}")
    if (
        array.dtype.kind == "u"
        and array.itemsize == 8
        and not on_gpu(array)
        and array.max(initial=0) >= 2**63
    ):
        raise IndexValueError(f"{role} holds {array.max()}, which is out of range")
    if on_gpu(array) and array.dtype != numpy.int64:
        refuse_capture(f"an access by index that must convert {role} of dtype {array.dtype}; int64 will do")
    if array.dtype == numpy.uint64 and on_gpu(array):
        array = _array_module(array).minimum(array, 2**63 - 1)  # still out of range, where a cast would wrap
    return _array_module(array).asarray(array, dtype=numpy.int64)


def _array_module(array: Any) -> Any:
    if isinstance(array, numpy.ndarray | numpy.generic):
        return numpy
    import cupy

    return cupy
