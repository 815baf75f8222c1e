"""A convolution that is split by filter: which channels each PE needs, and in which slabs it gets them."""

from itertools import pairwise
from math import prod
from typing import NamedTuple

from pyshmem.ops._cache import plan_cache
from pyshmem.ops._exchange.exchange import Exchange
from pyshmem.ops._exchange.fetch import fetch_rows
from pyshmem.ops._layout import Interval, Layout, even_layout
from pyshmem.ops._window.geometry import Window
from pyshmem.ops._window.stencil_plan import output_shape, rows_read, shifted

MIN_SLAB_BYTES = 1 << 20


class FilterRange(NamedTuple):
    """Filters that make one local convolution: whole groups, or part of one group.

    Both intervals count from the first that this PE has.
    """

    filters: Interval
    channels: Interval


class Slab(NamedTuple):
    outputs: Interval
    windows: tuple[Window, ...]
    exchange: Exchange | None  # None where every PE has the channels that it needs


class FiltersPlan(NamedTuple):
    """No partial sums travel, so the result is rounded once."""

    layout: Layout  # of the result
    channels: Interval  # that this PE's filters read
    ranges: tuple[FilterRange, ...]
    axis: int  # along which the slabs are cut
    slabs: tuple[Slab, ...]


@plan_cache
def plan_filters(
    x: Layout, sharded: bool, itemsize: int, filters: int, groups: int, windows: tuple[Window, ...], me: int
) -> FiltersPlan:
    """``x`` is split by channel if it is ``sharded``. Otherwise it is whole, and its bounds are unused."""
    layout = even_layout(output_shape(x.shape, filters, windows), 1, x.n_pes, x.channels_last)
    per_filters, per_channels = filters // groups, x.shape[1] // groups

    def read_by(first: int, last: int) -> Interval:
        return (
            (first // per_filters * per_channels, -(-last // per_filters) * per_channels)
            if first < last
            else (0, 0)
        )

    channels = [read_by(*part) for part in layout.parts]
    first, last = layout.parts[me]
    whole_from, whole_to = -(-first // per_filters) * per_filters, last // per_filters * per_filters
    cuts = sorted({first, last, *(cut for cut in (whole_from, whole_to) if first < cut < last)})
    ranges = tuple(
        FilterRange(
            (a - first, b - first), (read_by(a, b)[0] - channels[me][0], read_by(a, b)[1] - channels[me][0])
        )
        for a, b in pairwise(cuts)
    )

    # Slabs overlap by a window, so they are cut where there is room for the most windows.
    cuts_along = {0: Window(1, 1, 1, 0, 0), **dict(enumerate(windows, start=2))}
    axis = max(cuts_along, key=lambda axis: x.shape[axis] / cuts_along[axis].extent)
    outputs = layout.shape[axis]
    if not sharded or channels == list(x.parts):
        return FiltersPlan(layout, channels[me], ranges, axis, (Slab((0, outputs), windows, None),))

    # Two slabs are in memory at once, and together they should be no larger than an even share of x.
    channel_bytes = prod(x.shape) // x.shape[1] * itemsize
    slab_bytes = max(channel_bytes * x.shape[1] // x.n_pes // 2, MIN_SLAB_BYTES)
    count = min(max(-(-channel_bytes * max(b - a for a, b in channels) // slab_bytes), 1), max(outputs, 1))
    slabs = []
    for interval in even_layout((outputs,), 0, count).parts:
        rows = rows_read(cuts_along[axis], x.shape[axis], interval)
        fetch = fetch_rows(x, itemsize, ([mine] for mine in channels), within={axis: rows})
        slabs.append(
            Slab(interval, shifted(windows, axis, rows[0], interval[0]) if axis else windows, Exchange(fetch))
        )
    return FiltersPlan(layout, channels[me], ranges, axis, tuple(slabs))
