"""Runs an operation that slides a window over a split array."""

from collections.abc import Callable

from pyshmem.ops._conv_plan import Window
from pyshmem.ops._layout import along
from pyshmem.ops._local import Array, empty
from pyshmem.ops._scratch import writing
from pyshmem.ops._sharded import ShardedArray
from pyshmem.ops._slide_plan import SlidePlan

Compute = Callable[[Array, Array, tuple[Window, ...]], None]  # the local arithmetic, of y, x and windows


def slide(y: ShardedArray, x: ShardedArray, plan: SlidePlan, compute: Compute) -> None:
    channels_last, parts = x._layout.channels_last, [x.local] * len(plan.strips)
    with writing(y.local, channels_last) as result:
        edges = [result[along(x.axis, strip.outputs)] for strip in plan.strips]
        # Where the own part is computed too, that writes wrong values to the edges meanwhile.
        targets = [empty(e.shape, e.dtype, x.device, channels_last) for e in edges] if plan.own else edges

        def compute_edges(fetched: list[Array]) -> None:
            for target, rows, strip in zip(targets, fetched, plan.strips, strict=True):
                if target.size:
                    compute(target, rows, strip.windows)

        if not plan.own:
            compute_edges(plan.exchange.run(x.team, *parts) if plan.exchange else [])
            return
        arrival = plan.exchange.start(x.team, *parts) if plan.exchange else None
        if result.size:
            compute(result, x.local, plan.own)
        if arrival:
            arrival.wait(compute_edges)
        for edge, target in zip(edges, targets, strict=True):
            if edge.size:
                edge[...] = target
