"""One PE's attention on the CPU: an online softmax over tiles of queries and keys."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy

from pyshmem import _core
from pyshmem.ops._attention.arguments import Grouping, Mask, Scoring, batched
from pyshmem.ops._attention.merge import is_partial
from pyshmem.ops._local.arrays import Array
from pyshmem.ops._window.blocks import blocks

_TILE_QUERIES, _TILE_KEYS = 512, 512


class _Tile(NamedTuple):
    keys: slice
    partial: slice  # of those keys; every query sees the rest
    hidden: Array  # bool [queries, partial keys]


def attend(
    y: Array, lse: Array, q: Array, k: Array, v: Array, mask: Mask, grouping: Grouping, scoring: Scoring
) -> None:
    """Fill ``y`` and ``lse``, in whose dtype the arithmetic is. They may all have a batch axis."""
    if not y.size:
        return
    y, lse, q, k, v = batched(y, lse, q, k, v)
    for entry in zip(y, lse, q, k, v, strict=True):
        attend_entry(*entry, mask, grouping, scoring)


def attend_entry(
    y: Array, lse: Array, q: Array, k: Array, v: Array, mask: Mask, grouping: Grouping, scoring: Scoring
) -> None:
    scale = scoring.scale / (scoring.softcap or 1)
    # Tall tiles suit BLAS, but compute more hidden pairs along the edges of a mask.
    height = _TILE_QUERIES if (mask.spans == mask.spans[:1]).all() else _TILE_QUERIES // 2
    memory = numpy.empty(height * _TILE_KEYS, lse.dtype)  # for every tile's scores, so it stays in cache
    for (rows,) in blocks((len(q),), height):
        tiles = list(_key_tiles(mask.spans[rows]))
        widest = max((tile.keys.stop - tile.keys.start for tile in tiles), default=1)
        # Few queries or few keys leave room in a tile for more heads.
        max_heads = len(memory) // ((rows.stop - rows.start) * max(widest, q.shape[2], v.shape[2]))
        for heads, key_heads in _head_batches(q.shape[1], grouping, max(max_heads, 1)):
            queries = numpy.multiply(q[rows, heads].swapaxes(0, 1), scale, dtype=lse.dtype, order="C")
            keys, values = k[:, key_heads], v[:, key_heads]
            means, peaks, totals = _softmax_product(queries, keys, values, tiles, memory, scoring.softcap)
            y[rows, heads] = means.swapaxes(0, 1)
            with numpy.errstate(divide="ignore"):
                apart = is_partial(y, lse)
                lse[rows, heads] = (
                    numpy.stack([peaks.T, totals.T], -1) if apart else (peaks + numpy.log(totals)).T
                )


def _softmax_product(
    queries: Array, k: Array, v: Array, tiles: list[_Tile], memory: Array, softcap: float | None
) -> tuple[Array, Array, Array]:
    """The result, peaks and totals of ``[heads, queries, width]``, whose heads share out those of ``k``."""
    (heads, rows, width), dtype = queries.shape, queries.dtype
    queries = queries.reshape(k.shape[1], -1, width)
    # A finite start spares rows that have seen no key yet from computing inf - inf.
    row_max = numpy.full((*queries.shape[:2], 1), numpy.finfo(dtype).min)
    row_sum, decay = numpy.zeros_like(row_max), numpy.empty_like(row_max)
    sums = numpy.zeros((*queries.shape[:2], v.shape[2]), dtype)

    for tile in tiles:
        keys, values = (a[tile.keys].astype(dtype, copy=False).swapaxes(0, 1) for a in (k, v))
        scores = memory[: heads * rows * keys.shape[1]].reshape(*queries.shape[:2], -1)
        numpy.matmul(queries, keys.mT, out=scores)
        if softcap:
            numpy.multiply(numpy.tanh(scores, out=scores), softcap, out=scores)
        partial = scores.reshape(heads, rows, -1)[..., tile.partial]
        numpy.copyto(partial, -numpy.inf, where=tile.hidden)
        _core.softmax_step(scores, row_max, row_sum, decay)
        sums *= decay
        sums += _weighted_sums(scores, values, tile)

    means = numpy.divide(sums, row_sum, out=numpy.zeros_like(sums), where=row_sum != 0)
    return means.reshape(heads, rows, -1), row_max.reshape(heads, rows), row_sum.reshape(heads, rows)


def _weighted_sums(weights: Array, values: Array, tile: _Tile) -> Array:
    """``weights @ values``, in which a hidden key counts for nothing, even if its value is not finite."""
    sums = weights @ values
    if not tile.hidden.size or numpy.isfinite(sums).all():
        return sums
    sums = weights @ numpy.where(numpy.isfinite(values), values, 0)
    seen = numpy.ones_like(weights[0])  # A weight of zero may only have underflowed.
    seen.reshape(-1, len(tile.hidden), seen.shape[1])[..., tile.partial] = ~tile.hidden
    for infinity in (numpy.inf, -numpy.inf):  # A NaN counts as both.
        found = (numpy.isnan(values) | (values == infinity)).astype(weights.dtype)
        sums[seen @ found > 0] += infinity
    return sums


def _head_batches(heads: int, grouping: Grouping, limit: int) -> Iterator[tuple[slice, slice]]:
    """Runs of at most ``limit`` query heads, with their key heads: whole groups, or a part of one."""
    first = 0
    while first < heads:
        key_head, within = divmod(first + grouping.skipped, grouping.size)
        count = min(limit, heads - first)
        groups = 0 if within else count // grouping.size
        count = groups * grouping.size or min(count, grouping.size - within)
        yield slice(first, first + count), slice(key_head, key_head + max(groups, 1))
        first += count


def _key_tiles(spans: Array) -> Iterator[_Tile]:
    """Tiles that begin and end with a key that some query sees."""
    starts, stops = spans[..., :1], spans[..., 1:]
    end, last = stops.max(), 0
    while last < end:
        first = int(max(starts[stops > last].min(), last))
        last = int(min(first + _TILE_KEYS, stops[starts < first + _TILE_KEYS].max()))
        reach = numpy.where(starts <= first, stops, 0).max(axis=1)  # of each query, unbroken from first
        common = min(max(int(reach.min()), first), last)
        keys = numpy.arange(common, last, dtype=spans.dtype)
        hidden = (keys < starts) | (stops <= keys)
        yield _Tile(slice(first, last), slice(common - first, None), hidden[:, 0] & hidden[:, 1])
