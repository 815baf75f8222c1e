"""The plans and the CPU's arithmetic of linear and the norms, in one process."""

import numpy as np
import pytest

from pyshmem.ops._layout import Layout, even_layout
from pyshmem.ops._linear import cpu as linear_cpu
from pyshmem.ops._linear.plan import Strategy, plan_linear
from pyshmem.ops._norm import cpu as norm_cpu
from pyshmem.ops._norm.operation import plan_norm
from pyshmem.ops._sharding import chunks
from tests.support import reference
from tests.support.reference import DTYPES, assert_close, normal, random_bounds


def traffic(chunk):
    """The elements that each PE sends to each other one."""
    (fetch,) = chunk.exchange.fetches
    sent = np.zeros((fetch.layout.n_pes,) * 2, int)
    for receiver in range(len(sent)):
        for owner, piece in fetch.pieces(receiver):
            sent[owner, receiver] += np.prod(piece.shape) * (owner != receiver)
    return sent


@pytest.mark.parametrize("seed", range(20))
def test_chunks_cover_every_row_once(seed, monkeypatch):
    monkeypatch.setattr(chunks, "MIN_CHUNK_BYTES", 64)
    rng = np.random.default_rng(seed)
    shape, axis, n = tuple(rng.integers(0, 300, 2).tolist()), seed % 2, int(rng.integers(1, 9))
    layout = Layout(shape, axis, random_bounds(rng, shape[axis], n))
    for plan in (
        chunks.plan_all_gather(layout, 2, [True] * n, int(rng.integers(n))),
        chunks.plan_all_to_all(*shape, 4, [True] * n, even_layout(shape, 1, n).parts),
    ):
        assert sorted(row for chunk in plan for row in range(shape[0])[chunk.rows]) == [*range(shape[0])]


def test_a_large_weight_travels_in_chunks_that_load_every_owner_alike():
    split = even_layout((8192, 8192), 0, 4)
    plan = plan_linear(split.shape, split, split, 2, 1)
    assert plan.strategy is Strategy.ROWS
    assert [chunk.rows.start // 1024 for chunk in plan.chunks] == [2, 3, 4, 5, 6, 7, 0, 1]
    sent = [traffic(chunk).sum(axis=1).tolist() for chunk in plan.chunks]
    assert sent == [[0] * 4] * 2 + [[1024 * 8192] * 4] * 6


@pytest.mark.parametrize(("terms", "strategy"), [(1024, Strategy.FEATURES), (4096, Strategy.SPLIT_K)])
def test_operands_that_are_split_on_their_terms_travel_if_that_moves_less_than_sums(terms, strategy):
    split = even_layout((1024, terms), 1, 4)
    assert plan_linear((1024, 1024), split, split, 2, 0).strategy is strategy


def test_nothing_travels_where_the_other_operand_is_whole():
    split = even_layout((64, 64), 0, 4)
    assert not plan_linear((64, 64), split, None, 2, 0).chunks
    assert not plan_linear((64, 64), None, split, 2, 0).chunks
    assert not plan_norm(split) and not plan_norm(Layout((64, 64), 1, (0, 0, 64, 64)))


def test_a_pe_with_an_empty_part_is_left_out():
    by_rows, by_columns = (Layout((6, 6), axis, (0, 5, 6, 6)) for axis in (0, 1))
    (gathering,) = plan_linear((6, 6), by_rows, even_layout((6, 6), 0, 3), 4, 0).chunks
    assert traffic(gathering).sum(axis=0).tolist() == [24, 24, 0]
    (summing,) = plan_linear((6, 6), by_columns, None, 4, 0).chunks
    assert traffic(summing).sum(axis=1).tolist() == [24, 24, 0]
    assert traffic(*plan_norm(by_columns)).tolist() == [[0, 18, 0], [18, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_arithmetic_in_many_blocks(dtype, monkeypatch):
    monkeypatch.setattr(linear_cpu, "_TILE", 8)
    monkeypatch.setattr(norm_cpu, "_BLOCK_ELEMENTS", 64)
    for width in (21, 150):
        x, weight, bias = (
            normal(i, shape, dtype) for i, shape in enumerate([(19, width), (width, width), width])
        )
        y = np.empty_like(x)
        linear_cpu.multiply(y, x, weight, bias, False)
        assert_close(y, reference.linear(x, weight, bias))
        for centered in (True, False):
            norm_cpu.normalize(y, x, weight[0], bias, 1e-5, centered)
            assert_close(y, reference.norm(x, weight[0], bias, centered=centered))
