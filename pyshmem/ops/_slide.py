"""Runs an operation that slides a window over a split array."""

from collections.abc import Callable

from pyshmem.ops._conv_plan import Window
from pyshmem.ops._layout import along
from pyshmem.ops._local import Array
from pyshmem.ops._scratch import writing
from pyshmem.ops._sharded import ShardedArray
from pyshmem.ops._slide_plan import SlidePlan


def slide(
    y: ShardedArray,
    x: ShardedArray,
    plan: SlidePlan,
    compute: Callable[[Array, Array, tuple[Window, ...]], None],
) -> None:
    """``compute(y, x, windows)`` is the local arithmetic."""
    channels_last, parts = x._layout.channels_last, [x.local] * len(plan.strips)
    with writing(y.local, channels_last) as result:
        if plan.own and result.size:
            arrival = plan.exchange.start(x.team, *parts) if plan.exchange else list
            compute(result, x.local, plan.own)
            fetched = arrival()
        else:
            fetched = plan.exchange.run(x.team, *parts) if plan.exchange else []
        for strip, rows in zip(plan.strips, fetched, strict=True):
            if (edge := result[along(x.axis, strip.outputs)]).size:
                with writing(edge, channels_last) as target:
                    compute(target, rows, strip.windows)
