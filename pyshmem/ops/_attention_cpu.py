"""One PE's attention on the CPU: an online softmax over tiles of queries and keys."""

from collections.abc import Iterator

import numpy

from pyshmem.ops._attention_plan import Grouping, Mask
from pyshmem.ops._local import Array

_TILE_QUERIES, _TILE_KEYS = 256, 512


def attend(
    y: Array, lse: Array, q: Array, k: Array, v: Array, mask: Mask, grouping: Grouping, scale: float
) -> None:
    """Fill ``y`` and ``lse``. Arithmetic is in ``lse``'s dtype."""
    dtype = lse.dtype
    floor = numpy.log(numpy.finfo(dtype).tiny) / 2
    for first in range(0, len(q), _TILE_QUERIES):
        rows = slice(first, first + _TILE_QUERIES)
        queries = q[rows].transpose(1, 0, 2).astype(dtype, order="C") * scale
        # A finite start spares rows that have seen no key yet from computing inf - inf.
        peak = numpy.full((*queries.shape[:2], 1), numpy.finfo(dtype).min)
        total = numpy.zeros_like(peak)
        sums = numpy.zeros((*queries.shape[:2], v.shape[2]), dtype)

        for columns, hidden in _key_tiles(mask.spans[rows]):
            keys, values = k[columns].astype(dtype, copy=False), v[columns].astype(dtype, copy=False)
            for head in range(len(queries)):
                key_head = (head + grouping.skipped) // grouping.size
                scores = queries[head] @ keys[:, key_head].T
                if hidden is not None:
                    numpy.copyto(scores, -numpy.inf, where=hidden)
                new_peak = numpy.maximum(peak[head], scores.max(axis=1, keepdims=True))
                scores -= new_peak
                # Subnormal weights would slow the product many times over. The floor is far below rounding.
                weights = numpy.exp(numpy.maximum(scores, floor, out=scores), out=scores)
                if hidden is not None:
                    numpy.copyto(weights, 0, where=hidden)
                decay = numpy.exp(peak[head] - new_peak)
                total[head] = total[head] * decay + weights.sum(axis=1, keepdims=True)
                sums[head] = sums[head] * decay + weights @ values[:, key_head]
                peak[head] = new_peak

        y[rows] = numpy.divide(sums, total, out=numpy.zeros_like(sums), where=total != 0).transpose(1, 0, 2)
        with numpy.errstate(divide="ignore"):
            lse[rows] = (peak + numpy.log(total))[..., 0].T


def _key_tiles(spans: Array) -> Iterator[tuple[slice, Array | None]]:
    """The tiles of keys that some query sees, each with its mask of hidden pairs if there are any."""
    starts, stops = spans[..., :1], spans[..., 1:]
    end, last = stops.max(), 0
    while last < end:
        first = max(starts[stops > last].min(), last)
        last = min(first + _TILE_KEYS, end)
        if ((starts <= first) & (last <= stops)).any(axis=1).all():
            yield slice(first, last), None
        else:
            keys = numpy.arange(first, last, dtype=spans.dtype)
            yield slice(first, last), ((keys < starts) | (stops <= keys)).all(axis=1)
