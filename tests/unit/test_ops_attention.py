"""Attention's plan and CPU arithmetic, run for all PEs in one process."""

import tracemalloc

import numpy as np
import pytest

from pyshmem.ops import KeyRanges, _attention_cpu
from pyshmem.ops._attention_plan import HEADS, TOKENS, check_layouts, plan_attention
from pyshmem.ops._layout import Layout, even_layout
from pyshmem.ops._local import accumulator
from tests import reference
from tests.reference import assert_close, normal


def rows_of(intervals):
    return np.array([row for interval in intervals for row in range(*interval)], int)


def split_attention(q, k, v, layout, key_ranges=None, causal=False):
    ranges = None if key_ranges is None else KeyRanges(key_ranges)
    results = []
    for pe, part in enumerate(np.split(q, layout.bounds[1:-1], layout.axis)):
        plan = plan_attention(layout, k.shape, ranges, causal, pe)
        keys, values = (a.take(rows_of(plan.needs[pe]), layout.axis) for a in (k, v))
        y = np.full((*part.shape[:2], v.shape[2]), np.nan, q.dtype)
        lse = np.full(part.shape[:2], np.nan, accumulator(q.dtype))
        if y.size:
            _attention_cpu.attend(
                y, lse, part.copy(), keys, values, plan.mask, plan.grouping, q.shape[2] ** -0.5
            )
        results.append((y, lse))
    return [np.concatenate(parts, layout.axis) for parts in zip(*results, strict=True)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("axis", [TOKENS, HEADS])
@pytest.mark.parametrize("seed", range(40))
def test_agrees_with_float64_in_small_tiles(seed, axis, monkeypatch):
    monkeypatch.setattr(_attention_cpu, "_TILE_QUERIES", 5)
    monkeypatch.setattr(_attention_cpu, "_TILE_KEYS", 7)
    rng = np.random.default_rng(seed)
    *arrays, keywords = reference.random_attention(rng)
    q, k, v = (a.astype(reference.DTYPES[seed % 4]) for a in arrays)
    layout = Layout(q.shape, axis, reference.random_bounds(rng, q.shape[axis], rng.integers(1, 9)))
    expected = reference.attention(q, k, v, **keywords)
    for actual, wanted in zip(split_attention(q, k, v, layout, **keywords), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("seed", range(20))
def test_a_pe_needs_exactly_the_keys_its_queries_see(seed):
    rng = np.random.default_rng(seed)
    ranges, causal = rng.integers([-5, 0] * 2, [70, 6] * 2, (30, 4)), bool(seed % 2)
    layout = Layout((30, 1, 8), TOKENS, reference.random_bounds(rng, 30, 5))
    needs = plan_attention(layout, (64, 1, 8), KeyRanges(ranges), causal, 0).needs
    mask = reference.attention_mask(30, 64, ranges, causal)
    for (start, stop), intervals in zip(layout.parts, needs, strict=True):
        np.testing.assert_array_equal(rows_of(intervals), np.flatnonzero(mask[start:stop].any(axis=0)))


def test_a_pe_needs_only_the_key_heads_of_its_groups():
    plan = plan_attention(Layout((4, 9, 8), HEADS, (0, 2, 2, 7, 9)), (4, 3, 8), None, False, 2)
    assert plan.needs == (((0, 1),), (), ((0, 3),), ((2, 3),))
    assert plan.grouping == (3, 2)


def test_there_is_no_matrix_of_all_scores():
    q = normal(0, (4096, 1, 4))
    tracemalloc.start()
    split_attention(q, q, q, even_layout(q.shape, TOKENS, 1), causal=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * 4096 / 4


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint64])
def test_the_largest_count_means_all_later_keys(dtype):
    ranges = KeyRanges(np.array([3, np.iinfo(dtype).max, np.iinfo(dtype).max, 1], dtype))
    assert plan_attention(even_layout((2, 1, 4), TOKENS, 1), (10, 1, 4), ranges, False, 0).needs == (
        ((3, 10),),
    )


def test_key_ranges_are_immutable_values():
    array = np.array([[0, 2, 5, 1]])
    ranges = KeyRanges(array)
    assert len({ranges, KeyRanges(array.astype(np.int16))}) == 1
    array[0, 1] = 3
    assert ranges != KeyRanges(array)
    assert ranges.array.tolist() == [[0, 2, 5, 1]]
    with pytest.raises(ValueError, match="read-only"):
        ranges.array[0, 0] = 1


@pytest.mark.parametrize(
    ("array", "error", "message"),
    [
        ([0.0, 1.0, 0.0, 0.0], TypeError, "float64"),
        ([[0, 1]], ValueError, r"\(1, 2\)"),
        ([0, 4, 9, -2], ValueError, "negative count -2"),
    ],
)
def test_bad_key_ranges(array, error, message):
    with pytest.raises(error, match=message):
        KeyRanges(array)


@pytest.mark.parametrize(
    ("shapes", "axes", "message"),
    [
        ([(4, 8)] * 3, (0, 0, 0), r"\(4, 8\).*\[tokens, heads, width\]"),
        ([(4, 2, 8), (4, 2, 8), (5, 2, 8)], (0, 0, 0), "same tokens and heads"),
        ([(4, 2, 8), (4, 2, 6), (4, 2, 8)], (0, 0, 0), "same width"),
        ([(4, 3, 8), (4, 2, 8), (4, 2, 8)], (0, 0, 0), "must divide"),
        ([(4, 2, 8)] * 3, (0, 1, 1), "axes 0, 1 and 1"),
        ([(4, 2, 8)] * 3, (2, 2, 2), "axes 2, 2 and 2"),
    ],
)
def test_bad_layouts(shapes, axes, message):
    with pytest.raises(ValueError, match=message):
        check_layouts(*map(even_layout, shapes, axes, (2, 2, 2)))
