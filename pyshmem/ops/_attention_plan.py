"""Which keys each PE needs for its queries, and where they lie once it has fetched them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy

from pyshmem.ops._exchange_plan import Needs
from pyshmem.ops._key_ranges import KeyRanges
from pyshmem.ops._layout import Layout, Shape
from pyshmem.ops._local import Array

TOKENS, HEADS = 0, 1
_MAX_KEYS = 2**31 - 1024  # positions are 32-bit, and a tile may reach past the last key


@dataclass(frozen=True, eq=False)
class Mask:
    """Which keys each of a PE's queries sees. Cached plans hold one, so kernels can cache by its identity."""

    spans: (
        Array  # int32 [queries, 2, 2]: two [start, stop) among the keys given; (0, 0) if empty; may overlap
    )


class Grouping(NamedTuple):
    """Query head ``h`` reads key head ``(h + skipped) // size``."""

    size: int
    skipped: int


@dataclass(frozen=True, eq=False)
class AttentionPlan:
    needs: Needs  # tokens or heads of k and v, whichever is split
    mask: Mask
    grouping: Grouping


def check_layouts(q: Layout, k: Layout, v: Layout) -> None:
    shapes = f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}"
    if any(len(a.shape) != 3 or 0 in a.shape[1:] for a in (q, k, v)):
        raise ValueError(f"{shapes}, but must be [tokens, heads, width], with at least one head and column")
    if k.shape[:2] != v.shape[:2]:
        raise ValueError(f"{shapes}, but k and v must have the same tokens and heads")
    if q.shape[2] != k.shape[2]:
        raise ValueError(f"{shapes}, but q and k must have the same width")
    if q.shape[HEADS] % k.shape[HEADS]:
        raise ValueError(f"{shapes}, but the heads of k must divide those of q")
    if k.shape[TOKENS] > _MAX_KEYS:
        raise ValueError(f"{shapes}, but there can be at most {_MAX_KEYS} keys")
    if q.axis not in (TOKENS, HEADS) or not q.axis == k.axis == v.axis:
        raise ValueError(
            f"q, k and v are split on axes {q.axis}, {k.axis} and {v.axis}, "
            "but must all be split by tokens (axis 0) or all by heads (axis 1)"
        )


@lru_cache(maxsize=32)
def plan_attention(q: Layout, k: Shape, ranges: KeyRanges | None, causal: bool, me: int) -> AttentionPlan:
    spans = _visible(q.shape[TOKENS], k[TOKENS], ranges, causal)
    group = q.shape[HEADS] // k[HEADS]
    skipped = 0
    mine = slice(*q.parts[me])
    needs: Needs
    if q.axis == HEADS:
        needs = tuple(((a // group, -(-b // group)),) if a < b else () for a, b in q.parts)
        skipped = mine.start % group
    else:
        unions = [_union(spans[start:stop]) for start, stop in q.parts]
        needs = tuple(tuple((start, stop) for start, stop in union.tolist()) for union in unions)
        spans = _compacted(spans[mine], unions[me])
    return AttentionPlan(needs, Mask(spans.astype(numpy.int32)), Grouping(group, skipped))


def _visible(queries: int, keys: int, ranges: KeyRanges | None, causal: bool) -> Array:
    """Every query's two spans, in global key positions."""
    given = numpy.array([0, keys, 0, 0]) if ranges is None else ranges.array
    if given.ndim == 2 and len(given) != queries:
        raise ValueError(f"key_ranges has shape {given.shape}, but q has {queries} tokens")
    spans = numpy.broadcast_to(given, (queries, 4)).reshape(queries, 2, 2).cumsum(axis=2)
    limit = (numpy.arange(queries) + keys - queries + 1).reshape(queries, 1, 1) if causal else keys
    spans = numpy.maximum(numpy.minimum(spans, limit), 0)
    spans[spans[..., 0] == spans[..., 1]] = 0
    return spans


def _union(spans: Array) -> Array:
    """The fewest sorted, disjoint intervals that cover the same keys as ``spans``."""
    starts, stops = numpy.sort(spans[spans[..., 0] < spans[..., 1]], axis=0).T
    joined = numpy.flatnonzero(starts[1:] <= stops[:-1])
    return numpy.column_stack([numpy.delete(starts, joined + 1), numpy.delete(stops, joined)])


def _compacted(spans: Array, union: Array) -> Array:
    """``spans`` as positions among the keys of ``union``, laid end to end."""
    starts, stops = union.T
    skipped = numpy.append(0, stops - numpy.cumsum(stops - starts))  # keys left out before each interval
    return spans - skipped[numpy.searchsorted(starts, spans[..., :1], side="right")]
