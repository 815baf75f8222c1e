"""A part with its neighbours' edges."""

import operator
from functools import lru_cache

import pyshmem as shmem
from pyshmem._job import agree, refusing
from pyshmem.ops._exchange import fetch
from pyshmem.ops._exchange_plan import Needs, needed_shape
from pyshmem.ops._layout import Interval, Layout
from pyshmem.ops._local import Array, output
from pyshmem.ops._sharded import ShardedArray, check_sharded


def halo_exchange(
    x: ShardedArray, before: int, after: int, *, periodic: bool = False, out: Array | None = None
) -> Array:
    """Return this PE's part of ``x`` with ``before`` and ``after`` more rows along the split axis.

    The rows come from as many PEs as it takes. Past the ends of the array they are zeros, or wrap around if
    ``periodic``. The result is an ordinary array. Collective.
    """
    with refusing("halo_exchange"):
        check_sharded(x=x)
        before, after, periodic = operator.index(before), operator.index(after), bool(periodic)
        needs = plan_halo(x._layout, before, after, periodic)
        mine = needs[shmem.my_pe()]
        result = output(out, needed_shape(x._layout, mine), x.local, x=x.local)
    agree(f"halo_exchange({x}, before={before}, after={after}, periodic={periodic})")
    if result.size and any(start < 0 or stop > x.shape[x.axis] for start, stop in mine):
        result.reshape(-1).view("uint8").fill(0)  # as bytes, which works for every dtype
    return fetch(x.local, x._layout, needs, result)


@lru_cache(maxsize=256)
def plan_halo(layout: Layout, before: int, after: int, periodic: bool) -> Needs:
    if before < 0 or after < 0:
        raise ValueError(f"halo widths cannot be negative: before={before}, after={after}")
    widened = [(start - before, stop + after) for start, stop in layout.parts]
    if not periodic or before == after == 0:
        return tuple((interval,) for interval in widened)
    rows = layout.shape[layout.axis]
    if rows == 0:
        raise ValueError(f"axis {layout.axis} of shape {layout.shape} has no rows to wrap around")
    return tuple(_wrapped(start, stop, rows) for start, stop in widened)


def _wrapped(start: int, stop: int, rows: int) -> tuple[Interval, ...]:
    laps = range(start // rows * rows, stop, rows)
    return tuple((max(start - lap, 0), min(stop - lap, rows)) for lap in laps)
