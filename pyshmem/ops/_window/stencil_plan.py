"""Which outputs of a stencil each PE computes, and which halo rows it fetches for them."""

from math import prod
from typing import NamedTuple

from pyshmem.ops._cache import plan_cache
from pyshmem.ops._exchange.exchange import Exchange
from pyshmem.ops._exchange.fetch import Fetch
from pyshmem.ops._layout import Interval, Layout, Shape, replaced
from pyshmem.ops._window.geometry import Window

# Below this, copying a part together with its halos costs less than computing its edges separately.
MIN_OVERLAPPED_BYTES = 1 << 20


class Boundary(NamedTuple):
    """Outputs that are computed from fetched rows.

    Two edges of the same geometry make one boundary, which is computed as a batch of twice the size.
    """

    starts: tuple[int, ...]  # of each edge, among this PE's outputs
    shape: Shape  # of one edge
    windows: tuple[Window, ...]


class StencilPlan(NamedTuple):
    """A PE computes all its outputs from its own part while the halos travel, and then the edges again."""

    layout: Layout  # of the result
    interior: tuple[Window, ...] | None  # for its own part; None if the boundaries cover everything
    exchange: Exchange | None  # a fetch for each boundary; None if no PE has one
    boundaries: tuple[Boundary, ...]


@plan_cache
def plan_stencil(
    x: Layout, itemsize: int, channels: int, windows: tuple[Window, ...], me: int
) -> StencilPlan:
    shape = output_shape(x.shape, channels, windows)
    if x.axis < 2:
        return StencilPlan(x._replace(shape=shape), windows, None, ())

    window, rows = windows[x.axis - 2], x.shape[x.axis]
    inner = (first_output(window, bound, rows) for bound in x.bounds[1:-1])
    layout = x._replace(shape=shape, bounds=(0, *inner, shape[x.axis]))
    min_rows = MIN_OVERLAPPED_BYTES / max(prod(x.shape) // max(rows, 1) * itemsize, 1)
    edges = [_edges(window, rows, *parts, min_rows) for parts in zip(x.parts, layout.parts, strict=True)]

    first, last = layout.parts[me]
    interior = None if edges[me][0] == (first, last) else shifted(windows, x.axis, x.bounds[me], first)
    work = [_boundaries(x, layout, windows, pe, edges[pe]) for pe in range(x.n_pes)]
    count = max(map(len, work))
    unused = (Boundary((), replaced(shape, x.axis, 0), windows), [(0, 0)])
    padded = [mine + [unused] * (count - len(mine)) for mine in work]
    fetches = [
        Fetch(
            x, itemsize, tuple(tuple(x.region({x.axis: r}) for r in mine[i][1]) for mine in padded), joined=0
        )
        for i in range(count)
    ]
    return StencilPlan(
        layout,
        interior,
        Exchange(*fetches) if fetches else None,
        tuple(boundary for boundary, _ in padded[me]),
    )


def _boundaries(
    x: Layout, y: Layout, windows: tuple[Window, ...], pe: int, edges: tuple[Interval, Interval]
) -> list[tuple[Boundary, list[Interval]]]:
    """A PE's boundaries, each with the rows that it reads."""
    boundaries: list[tuple[Boundary, list[Interval]]] = []
    for start, stop in (edge for edge in edges if edge[0] < edge[1]):
        rows = rows_read(windows[x.axis - 2], x.shape[x.axis], (start, stop))
        boundary = Boundary(
            (start - y.bounds[pe],),
            replaced(y.shape, x.axis, stop - start),
            shifted(windows, x.axis, rows[0], start),
        )
        if (
            boundaries
            and boundaries[0][0][1:] == boundary[1:]
            and len(range(*boundaries[0][1][0])) == len(range(*rows))
        ):
            return [
                (
                    boundary._replace(starts=boundaries[0][0].starts + boundary.starts),
                    [*boundaries[0][1], rows],
                )
            ]
        boundaries.append((boundary, [rows]))
    return boundaries


def output_shape(x: Shape, channels: int, windows: tuple[Window, ...]) -> Shape:
    return (x[0], channels, *(window.outputs(size) for window, size in zip(windows, x[2:], strict=True)))


def rows_read(window: Window, rows: int, outputs: Interval) -> Interval:
    first, last = outputs
    start = max(first * window.stride - window.before, 0)
    stop = min((last - 1) * window.stride - window.before + window.extent, rows)
    return (start, stop) if first < last and start < stop else (0, 0)


def shifted(windows: tuple[Window, ...], axis: int, first_row: int, first_output: int) -> tuple[Window, ...]:
    """The windows for an input and an output that start at those rows.

    `after` is left alone, because the arithmetic takes its extent from the output's shape.
    """
    window = windows[axis - 2]
    moved = window._replace(before=window.before + first_row - first_output * window.stride)
    return (*windows[: axis - 2], moved, *windows[axis - 1 :])


def _edges(
    window: Window, rows: int, part: Interval, outputs: Interval, min_rows: float
) -> tuple[Interval, Interval]:
    """The leading and the trailing outputs that read other PEs' rows.

    If overlapping would not pay, all the outputs are returned as the leading ones.
    """
    first, last = outputs
    start, stop = rows_read(window, rows, outputs)
    leading = -(-(part[0] + window.before) // window.stride) if start < min(part[0], stop) else first
    trailing = (part[1] + window.before - window.extent) // window.stride + 1 if stop > part[1] else last
    if (leading, trailing) != outputs and (
        2 * (trailing - leading) < last - first or part[1] - part[0] < min_rows
    ):
        return outputs, (last, last)
    return (first, leading), (trailing, last)


def first_output(window: Window, bound: int, rows: int) -> int:
    """The first output of the PE whose input begins at row ``bound``.

    An output goes to the PE that holds the middle of its window, which keeps halos short. Padding that
    preserves the length also preserves the bounds, however asymmetric it is.
    """
    outputs = window.outputs(rows)
    if bound in (0, rows):
        return outputs if bound else 0
    preserving = window.before + window.after == window.extent - 1
    shift = 0 if preserving else window.before - (window.extent - 1) // 2
    return min(max(-(-(bound + shift) // window.stride), 0), outputs)
