"""Which tiles of keys each tile of queries visits, and which of those need masking."""

from typing import NamedTuple

import numpy

from pyshmem import _core
from pyshmem.ops._local.arrays import Array

# Neighbouring queries share keys, so tiles are reordered only within and between bands of this many.
_BAND = 256


class Schedule(NamedTuple):
    """int32 tables, laid out as attention_hopper.cu reads them. Their size is linear in the queries."""

    spans: Array  # padded to whole tiles
    tiles: Array  # (first query, key tiles, first run, stop run) of each query tile, the longest first
    runs: Array  # (first key, stop key, partial, 0) of adjacent key tiles that are all full or all partial


def make_schedule(spans: Array, tile_queries: int, tile_keys: int) -> Schedule:
    """The schedule for a `Mask`'s spans.

    Queries that see nothing still get their zeros: a tile of them visits the keys before the first.
    """
    tiles, runs = _core.schedule_tiles(spans, tile_queries, tile_keys)
    count, work = len(tiles), tiles[:, 1].copy()
    tiles[work == 0, 1:] = 1, len(runs), len(runs) + 1
    runs = numpy.concatenate([runs, numpy.array([(-tile_keys, 0, 1, 0)], runs.dtype)])

    band_work = numpy.maximum.reduceat(work, numpy.arange(0, count, _BAND))
    band = numpy.arange(count) // _BAND
    order = numpy.lexsort((-work, band, -band_work[band]))
    padding = numpy.zeros((-len(spans) % tile_queries, 2, 2), spans.dtype)
    return Schedule(numpy.concatenate([spans, padding]), tiles[order], runs)
