"""The schedule of Hopper's kernel for attention, against the whole matrix of queries and keys."""

import numpy as np
import pytest

from pyshmem.ops._attention import hopper
from pyshmem.ops._attention.launch import DeviceMask
from tests.support import has_gpu
from tests.support.reference_attention import PATTERNS, random_spans, visible

pytestmark = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
cupy = __import__("cupy") if has_gpu() else None


def schedule(spans, keys, rows, columns):
    """Returns the padded spans, and each tile's first query, count of key tiles and runs, in order."""
    scheduler, table = hopper.Scheduler(len(spans), keys, rows, columns), cupy.asarray(spans)
    scratch = cupy.full(scheduler.scratch_bytes // 4, -1, np.int32)
    *addresses, count, capacity = scheduler.launch(scratch.data.ptr, DeviceMask(table=table.data.ptr))
    padded, tiles, runs, claimed = np.split(scratch.get(), [(a - addresses[0]) // 4 for a in addresses[1:]])
    assert claimed[0] == 0
    runs = runs[: count * capacity * 2].reshape(count, capacity, 2)
    tiles = [
        (i * rows, length, runs[i, :n].tolist()) for i, length, n, _ in tiles[: 4 * count].reshape(-1, 4)
    ]
    return padded[: count * rows * 4].reshape(-1, 2, 2), tiles


@pytest.mark.parametrize("pattern", PATTERNS)
def test_skips_the_empty_tiles_and_masks_just_the_partial_ones(pattern):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        queries, keys, rows, half = rng.integers(1, [100, 100, 12, 6]).tolist()
        spans, columns = random_spans(rng, queries, keys, pattern), 2 * half
        seen = visible(spans, keys + columns)
        padded, tiles = schedule(spans, keys, rows, columns)

        assert (padded[:queries] == spans).all() and (padded[queries:] == spans[-1]).all()
        assert sorted(first for first, _, _ in tiles) == list(range(0, queries, rows))
        assert (np.diff([count for _, count, _ in tiles]) <= 0).all()
        for first, count, runs in tiles:
            blocks = {key: seen[first : first + rows, key : key + columns] for key in range(0, keys, columns)}
            expected = [(key, not block.all()) for key, block in blocks.items() if block.any()]
            visited = [(key, start & 1) for start, stop in runs for key in range(start & ~1, stop, columns)]
            assert visited == (expected or [(-columns, True)])
            assert count == len(visited)


def test_grows_with_the_queries_and_not_with_the_keys():
    keys = 2**31 - 1024
    _, tiles = schedule(random_spans(np.random.default_rng(0), 100_000, keys, "causal"), keys, 128, 128)
    assert max(len(runs) for _, _, runs in tiles) == 2
    assert tiles[0][1] == keys // 128 and tiles[0][2][-1][1] == keys


def test_tiles_that_share_keys_stay_together_in_a_long_sequence():
    position = np.arange(4096)
    spans = np.zeros((len(position), 2, 2), np.int32)
    spans[:, 0, 0], spans[:, 0, 1] = position // 16 * 16, position + 1  # documents of 16 tiles
    documents = np.array([first for first, _, _ in schedule(spans, 4096, 1, 2)[1]]) // 16
    assert max(np.ptp(np.flatnonzero(documents == each)) for each in range(256)) < 256
