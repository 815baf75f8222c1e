"""A PE's part of an array, extended by its neighbours' rows."""

import operator
from typing import Any, SupportsIndex

from pyshmem._base.observers import operation
from pyshmem._base.raw_arrays import copyable
from pyshmem.ops._cache import plan_cache
from pyshmem.ops._exchange.exchange import Exchange
from pyshmem.ops._exchange.fetch import fetch_rows
from pyshmem.ops._layout import Interval, Layout, Shape, along
from pyshmem.ops._local.arrays import Array, namespace, output
from pyshmem.ops._local.scratch import dense_output
from pyshmem.ops._sharding.operands import OperationCall
from pyshmem.ops._sharding.sharded import ShardedArray, check_sharded

_MAX_WRAPS = 1 << 16  # Each wrap around the array adds a region to the plan.


@operation
def halo_exchange(
    x: ShardedArray, before: SupportsIndex, after: SupportsIndex, *, periodic: bool = False, out: Any = None
) -> Array:
    """Return this PE's part of ``x`` with ``before`` and ``after`` more rows along the split axis.

    The rows come from as many PEs as it takes. Past the ends of the array they are zeros, or wrap around if
    ``periodic``. The result is an ordinary array. Collective.
    """
    with OperationCall("halo_exchange", x=x, out=out) as call:
        check_sharded(x=x)
        before, after, periodic = operator.index(before), operator.index(after), bool(periodic)
        exchange = plan_halo(x._layout, x.dtype.itemsize, before, after, periodic)
        shape, channels_last = exchange.fetches[0].shape(call.me), x._layout.channels_last
        result = output(out, shape, x.local, channels_last, x=x.local)
        call.agree(f"{x}, before={before}, after={after}, periodic={periodic}", result)

        origin = x.bounds[call.me] - before
        with dense_output(result, channels_last) as target:
            for outside in () if periodic else ((0, -origin), (x.bounds[-1] - origin, shape[x.axis])):
                if outside[0] < outside[1]:
                    rows = copyable(target[along(x.axis, outside)])
                    rows[...] = namespace(x.device).zeros((), rows.dtype)
            exchange.run(call.team, x.local, into=[target])
        return result


@plan_cache
def plan_halo(layout: Layout, itemsize: int, before: int, after: int, periodic: bool) -> Exchange:
    check_halo(layout.shape, layout.axis, before, after, periodic)
    rows = layout.shape[layout.axis]
    widened = [(start - before, stop + after) for start, stop in layout.parts]
    if not periodic or before == after == 0:
        return Exchange(fetch_rows(layout, itemsize, ([interval] for interval in widened)))
    return Exchange(fetch_rows(layout, itemsize, (wrapped(start, stop, rows) for start, stop in widened)))


def check_halo(shape: Shape, axis: int, before: int, after: int, periodic: bool) -> None:
    if before < 0 or after < 0:
        raise ValueError(f"halo widths cannot be negative: before={before}, after={after}")
    rows, widest = shape[axis], max(before, after)
    if periodic and widest and rows == 0:
        raise ValueError(f"axis {axis} of shape {shape} has no rows to wrap around")
    if periodic and widest > _MAX_WRAPS * rows:
        raise ValueError(f"a halo of {widest} rows would wrap around {rows} more than {_MAX_WRAPS} times")


def wrapped(start: int, stop: int, rows: int) -> list[Interval]:
    origins = range(start // rows * rows, stop, rows)
    return [(max(start - origin, 0), min(stop - origin, rows)) for origin in origins]
