"""iput and iget equal an assignment between strided slices of the flattened operands."""

import numpy
import pytest
from numpy.testing import assert_array_equal

import pyshmem as shmem
from tests.spmd.helpers import host, load, pattern


def assigned(target, source, tst, sst, size):
    values, result = source.ravel()[::sst][:size], target.copy()
    result.flat[: values.size * tst : tst] = values
    return result


@pytest.mark.parametrize("dtype", ["uint8", "float32", "complex128"])
def test_strides_and_sizes(device, xp, me, left, right, dtype):
    blank = numpy.zeros(301, dtype)
    a, source = shmem.empty(301, dtype, device=device), shmem.array(pattern(me, 100, dtype), device=device)
    for tst, sst, size in [(1, 1, None), (3, 1, None), (2, 7, None), (100, 33, 4), (5, 2, 1), (2, 2, 0)]:
        load(a, 0)
        got = xp.asarray(blank.copy())
        shmem.iput(a, xp.asarray(pattern(me, 100, dtype)), right, tst, sst, size)
        shmem.iget(got, source, right, tst=tst, sst=sst, size=size)
        assert_array_equal(host(got), assigned(blank, pattern(right, 100), tst, sst, size))
        shmem.barrier_all()
        assert_array_equal(host(a), assigned(blank, pattern(left, 100), tst, sst, size))


def test_a_column_of_a_matrix(device, me, left, right):
    grid, expected = shmem.zeros((5, 4), "int64", device=device), numpy.zeros((5, 4), "int64")
    shmem.iput(grid, [me + 1] * 5, right, tst=4)
    shmem.barrier_all()
    expected[:, 0] = left + 1
    assert_array_equal(host(grid), expected)
    column = numpy.zeros(5, "int64")
    shmem.iget(column, grid, right, sst=4)
    assert_array_equal(column, me + 1)


@pytest.mark.parametrize(
    "view",
    [lambda a: a.T, lambda a: a[::-1, 1:], lambda a: a[:, 2]],
    ids=["transposed", "reversed", "column"],
)
def test_strides_count_in_the_c_order_of_a_view(device, xp, me, left, right, view):
    a, expected = shmem.zeros((9, 4), "int64", device=device), numpy.zeros((9, 4), "int64")
    shmem.iput(view(a), view(xp.asarray(pattern(me, (9, 4)))), right, 2, 3)
    shmem.barrier_all()
    view(expected)[...] = assigned(view(expected), view(pattern(left, (9, 4))), 2, 3, None)
    assert_array_equal(host(a), expected)

    load(a, pattern(me, (9, 4)))
    got = xp.asarray(expected)
    shmem.iget(view(got), view(a), right, 2, 3)
    view(expected)[...] = assigned(view(expected), view(pattern(right, (9, 4))), 2, 3, None)
    assert_array_equal(host(got), expected)


def test_bad_calls_change_nothing(device, xp, n, right):
    a, ones = shmem.zeros(10, "int64", device=device), xp.asarray([1] * 10)
    for error, text, call in [
        (ValueError, "tst.*0", lambda: shmem.iput(a, ones, right, tst=0)),
        (ValueError, "sst.*-1", lambda: shmem.iget(ones, a, right, sst=-1)),
        (TypeError, "float", lambda: shmem.iput(a, ones, right, tst=1.0)),
        (ValueError, "10", lambda: shmem.iput(a, ones, right, tst=2)),
        (ValueError, "5", lambda: shmem.iput(a, ones, right, sst=3, size=5)),
        (ValueError, "5", lambda: shmem.iget(ones, a, right, tst=3, size=5)),
        (ValueError, "-1", lambda: shmem.iput(a, ones, right, size=-1)),
        (ValueError, "3", lambda: shmem.iput(a, ones, right, tst=1 << 62, size=3)),
        (ValueError, f"PE {n}", lambda: shmem.iput(a, ones, n)),
        (ValueError, "not symmetric", lambda: shmem.iput(ones, a, right)),
        (TypeError, "float64", lambda: shmem.iput(a, numpy.ones(10), right)),
    ]:
        with pytest.raises(error, match=text):
            call()
    shmem.barrier_all()
    assert not host(a).any() and host(ones).all()


def test_a_scalar_fills_and_a_source_may_overlap(device, me):
    a, m = shmem.zeros(6, "int64", device=device), shmem.array(numpy.arange(12).reshape(3, 4), device=device)
    shmem.iput(a, 7, me, tst=2)
    shmem.iput(m[1:, :3], m.ravel()[2:8], me)
    shmem.quiet()
    assert a.tolist() == [7, 0] * 3 and m.tolist() == [[0, 1, 2, 3], [2, 3, 4, 7], [5, 6, 7, 11]]


def blocks_assigned(target, source, tst, sst, bsize, nblocks):
    values, result = source.ravel(), target.copy()
    for block in range((values.size - bsize) // sst + 1 if nblocks is None else nblocks):
        result.flat[block * tst : block * tst + bsize] = values[block * sst : block * sst + bsize]
    return result


@pytest.mark.parametrize(
    "view", [lambda a: a, lambda a: a.ravel()[::-2], lambda a: a.T[1:]], ids=["C", "1-D", "T"]
)
def test_blocks(device, xp, me, left, right, view):
    blank = numpy.zeros((9, 8), "int16")
    a, source = (
        shmem.empty((9, 8), "int16", device=device),
        shmem.array(pattern(me, (6, 5), "int16"), device=device),
    )
    for blocks in [(1, 1, 1, None), (5, 4, 3, None), (9, 2, 2, 4), (4, 4, 4, 0), (10**18, 10**18, 7, 1)]:
        load(a, 0)
        got = xp.asarray(blank.copy())
        shmem.ibput(view(a), view(xp.asarray(pattern(me, (6, 5), "int16"))), right, *blocks)
        shmem.ibget(view(got), view(source), right, *blocks)
        shmem.barrier_all()
        for result, sender in ((got, right), (a, left)):
            expected = blocks_assigned(view(blank), view(pattern(sender, (6, 5))), *blocks)
            assert_array_equal(host(view(result)), expected)
            assert host(result).sum() == expected.sum()


def test_bad_blocks_move_nothing(device, xp, right):
    a, ones = shmem.zeros(10, "int64", device=device), xp.ones(12, "int64")
    for blocks, text in [
        ((2, 3, 3), "tst is 2"),
        ((3, 0, 1), "sst is 0"),
        ((3, 3, 0), "bsize is 0"),
        ((3, 3, 2), "nblocks 4 .* target of 3"),
        ((3, 3, 2, -1), "nblocks -1"),
    ]:
        with pytest.raises(ValueError, match=text):
            shmem.ibput(a, ones, right, *blocks)
    with pytest.raises(TypeError, match="float64"):
        shmem.ibget(xp.zeros(10), a, right)
    shmem.ibput(a, 7, right, tst=4, bsize=2)
    shmem.barrier_all()
    assert a.tolist() == [7, 7, 0, 0, 7, 7, 0, 0, 7, 7]
