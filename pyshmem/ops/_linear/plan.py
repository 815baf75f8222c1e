"""A linear layer's three strategies for dividing the work, and the transfers of each."""

from enum import Enum, auto
from typing import NamedTuple

from pyshmem.ops._cache import plan_cache
from pyshmem.ops._layout import Interval, Layout, Shape, even_layout
from pyshmem.ops._sharding.chunks import Chunk, nonempty, plan_all_gather, plan_all_to_all


class Strategy(Enum):
    ROWS = auto()  # A PE multiplies its rows of x by all of the weight.
    FEATURES = auto()  # It multiplies all of x by its rows of the weight.
    SPLIT_K = auto()  # It multiplies its columns of both, and the PEs add up their products.


class LinearPlan(NamedTuple):
    strategy: Strategy
    layout: Layout  # of the result
    chunks: tuple[Chunk, ...] = ()  # empty if a PE has all of the operand already
    k_ranges: tuple[Interval, ...] = ()  # each PE's columns, for Strategy.SPLIT_K


def check_shapes(x: Shape, weight: Shape, bias: Shape | None) -> None:
    if len(x) != 2 or len(weight) != 2:
        raise ValueError(f"x must be [rows, in] and weight [out, in], but their shapes are {x} and {weight}")
    if x[1] != weight[1]:
        raise ValueError(
            f"x of shape {x} has {x[1]} features, but weight of shape {weight} takes {weight[1]}"
        )
    if bias not in (None, weight[:1]):
        raise ValueError(f"bias has shape {bias}, but weight of shape {weight} needs {weight[:1]}")


@plan_cache
def plan_linear(shape: Shape, x: Layout | None, weight: Layout | None, itemsize: int, me: int) -> LinearPlan:
    """``shape`` is the result's. A whole operand has None for its layout; at least one is sharded."""
    split = x or weight
    assert split
    n = split.n_pes

    if x and x.axis == 0:
        chunks = plan_all_gather(weight, itemsize, nonempty(x.parts), me) if weight and n > 1 else ()
        return LinearPlan(Strategy.ROWS, Layout(shape, 0, x.bounds), chunks)

    layout = even_layout(shape, 1, n)
    wide = max(itemsize, 4)  # Partial sums travel unrounded, so the error does not grow with the PEs.
    gathered = itemsize * split.shape[1] * (shape[0] + shape[1] // n)  # if both are split on their terms
    if n == 1 or (weight and weight.axis == 0) or (x and weight and gathered < wide * shape[0] * shape[1]):
        chunks = plan_all_gather(x, itemsize, nonempty(layout.parts), me) if x and n > 1 else ()
        return LinearPlan(Strategy.FEATURES, layout, chunks)

    chunks = plan_all_to_all(shape[0], shape[1], wide, nonempty(split.parts), layout.parts)
    return LinearPlan(Strategy.SPLIT_K, layout, chunks, split.parts)
