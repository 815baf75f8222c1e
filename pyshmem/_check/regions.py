"""The bytes that a view covers, exactly, and a map that finds those which overlap."""

import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy

from .._operands import Array, address_of

T = TypeVar("T")

_MOST_WORK = 100_000  # Overlap is NP-hard for contrived strides.
_ANYWHERE = 4096  # NumPy takes no null pointer, even one that it never follows.


class Region(NamedTuple):
    """Runs of contiguous bytes along some axes, which lie between `low` and `high`."""

    low: int
    high: int
    run: int
    axes: tuple[tuple[int, int], ...] = ()  # (stride, extent), by ascending stride

    @property
    def nbytes(self) -> int:
        return self.run * math.prod(extent for _, extent in self.axes)

    def shifted(self, by: int) -> "Region":
        return Region(self.low + by, self.high + by, self.run, self.axes)

    def view(self) -> numpy.ndarray[Any, Any]:
        """Host memory at these addresses."""
        strides, shape = zip(*reversed(self.axes), (1, self.run), strict=True)
        layout = {
            "version": 3,
            "typestr": "|u1",
            "data": (self.low, True),
            "shape": shape,
            "strides": strides,
        }
        return numpy.asarray(SimpleNamespace(__array_interface__=layout))

    def overlaps(self, other: "Region") -> bool:
        if self.high <= other.low or other.high <= self.low:
            return False
        if self.low == other.low or not (self.axes or other.axes):
            return True
        views = self.shifted(_ANYWHERE).view(), other.shifted(_ANYWHERE).view()
        try:
            return numpy.shares_memory(*views, _MOST_WORK)  # type: ignore[call-arg, arg-type, unused-ignore]
        except numpy.exceptions.TooHardError:
            return False


def regions_of(array: Array, count: int | None = None) -> list[Region]:
    """Those of the first `count` elements in C order; by default, of all."""
    count = array.size if count is None else min(count, array.size)
    if not count * array.itemsize:
        return []
    address, shape, strides = address_of(array), array.shape, array.strides
    if array.flags.c_contiguous:
        return [Region(address, address + count * array.itemsize, count * array.itemsize)]
    regions = []
    for axis, stride in enumerate(strides):
        whole, count = divmod(count, math.prod(shape[axis + 1 :]))
        if whole:
            regions.append(_box(address, array.itemsize, (whole, *shape[axis + 1 :]), strides[axis:]))
        address += whole * stride
    return regions


def element_of(array: Array, index: int) -> Region:
    """At that index in C order."""
    low = address_of(array)
    for extent, stride in zip(reversed(array.shape), reversed(array.strides), strict=True):
        index, position = divmod(index, extent)
        low += position * stride
    return Region(low, low + array.itemsize, array.itemsize)


def _box(address: int, run: int, shape: Sequence[int], strides: Sequence[int]) -> Region:
    given = [(stride, extent) for stride, extent in zip(strides, shape, strict=True) if stride and extent > 1]
    low = address + sum(stride * (extent - 1) for stride, extent in given if stride < 0)
    axes = sorted((abs(stride), extent) for stride, extent in given)
    while axes and axes[0][0] == run:
        run *= axes.pop(0)[1]
    return Region(low, low + run + sum(stride * (extent - 1) for stride, extent in axes), run, tuple(axes))


def _cell_of(region: Region) -> tuple[int, int]:
    level = (region.high - region.low).bit_length()
    return level, region.low >> level


class RegionMap(Generic[T]):
    """Regions of like span share a grid of cells that wide, so a search visits few that it does not touch."""

    def __init__(self) -> None:
        self._grids: dict[int, dict[int, dict[Region, T]]] = {}  # by the cells' log2 width, then by cell

    def setdefault(self, region: Region, value: T) -> T:
        level, cell = _cell_of(region)
        return self._grids.setdefault(level, {}).setdefault(cell, {}).setdefault(region, value)

    def remove(self, region: Region) -> None:
        level, cell = _cell_of(region)
        grid = self._grids[level]
        del grid[cell][region]
        if not grid[cell]:
            del grid[cell]

    def near(self, region: Region) -> Iterator[tuple[Region, T]]:
        """Those whose bounds overlap its own. The exact test costs more, so callers make it last."""
        for level, grid in self._grids.items():
            cells = range((region.low >> level) - 1, (region.high - 1 >> level) + 1)
            for cell in cells if len(cells) < len(grid) else grid:
                for other, value in grid[cell].items() if cell in grid else ():
                    if other.low < region.high and region.low < other.high:
                        yield other, value
