"""Splitting, gathering and halos, and the workspace under them."""

import numpy as np
import pytest

import pyshmem as shmem
from pyshmem import ops
from pyshmem.ops._exchange.exchange import workspace
from pyshmem.ops._local.arrays import to_device
from tests.spmd.ops_helpers import random_split
from tests.support.reference import normal, random_bounds


def assert_equal(actual, expected):
    np.testing.assert_array_equal(to_device(actual, "cpu"), expected, strict=True)


@pytest.mark.parametrize(("axis", "dtype"), [(0, np.float64), (1, np.uint8), (-1, np.float32)])
def test_shard_and_gather(axis, dtype, me, n, device, xp):
    whole = np.arange(7 * 3 * 10).reshape(7, 3, 10).astype(dtype)
    x = ops.shard(whole, axis, device=device)
    assert (x.shape, x.axis, x.dtype, x.device) == (whole.shape, axis % 3, dtype, device)
    assert isinstance(x.local, xp.ndarray)
    assert_equal(x.local, np.array_split(whole, n, axis)[me])
    assert_equal(x.gather(), whole)


def test_a_shard_is_a_copy_where_the_array_is(device, xp):
    whole = xp.asarray(normal(0, (16, 2)))
    x = ops.shard(whole)
    assert x.device == device
    assert not xp.may_share_memory(x.local, whole)


def test_from_local_takes_uneven_and_empty_parts(me, n, device):
    lengths = [(3, 0, 5, 1)[pe % 4] for pe in range(n)]
    parts = [normal(pe, (2, length)) for pe, length in enumerate(lengths)]
    x = ops.from_local(parts[me], axis=1, device=device)
    assert x.bounds == (0, *np.cumsum(lengths))
    assert_equal(x.gather(), np.hstack(parts))


@pytest.mark.parametrize("seed", range(5))
def test_reshard(seed, me, n, device):
    rng = np.random.default_rng(seed)
    whole = rng.integers(0, 100, (5, 7, 3, 9)).astype(["u1", "f2", "f4", "i8", "c16"][seed])
    x = random_split(rng, whole, device)
    for axis in (seed % 4, -1, x.axis):
        x = x.reshard(axis)
        assert_equal(x.local, np.array_split(whole, n, axis)[me])


def test_teams_work_apart_and_hand_their_memory_on(me, n, device):
    shmem.zeros(0, device=device)
    for width in (2, 3, 2):
        row, column = shmem.TEAM_WORLD.split_2d(width)
        with row, column:
            for team in (row, column):
                whole = normal(team.translate_pe(0), (4, 70_000 if team is row and width == 3 else 9))
                x = ops.shard(whole, 1, team=team, device=device)
                assert x.team is team and len(x.bounds) == team.n_pes() + 1
                assert_equal(x.reshard(0).gather(), whole)
            with pytest.raises(ValueError, match="split over"):
                x.reshard(0, out=ops.shard(whole, team=row, device=device))
            if me == 0:  # The call names no team, so it waits for none.
                with pytest.raises(TypeError, match="ShardedArray"):
                    ops.layer_norm(x.local)
    with pytest.raises(ValueError, match="destroyed"):
        x.gather()


def test_with_local(device):
    whole = normal(0, (5, 4))
    x = ops.shard(whole, device=device)
    y = x.with_local(x.local[:, :2])
    assert (y.shape, y.bounds) == ((5, 2), x.bounds)
    assert_equal(y.gather(), whole[:, :2])
    with pytest.raises(ValueError, match=r"\(9, 4\)"):
        x.with_local(np.zeros((9, 4)))


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize(("before", "after"), [(1, 2), (13, 0)])
def test_halo_exchange(before, after, periodic, me, n, device, xp):
    whole = normal(0, (2, 11, 3))
    start, stop = random_bounds(np.random.default_rng(before), 11, n)[me : me + 2]
    x = ops.from_local(whole[:, start:stop], axis=1, device=device)
    padded = np.pad(whole, [(0, 0), (before, after), (0, 0)], "wrap" if periodic else "constant")
    expected = padded[:, start : stop + before + after]
    out = xp.asarray(np.full(expected.shape, np.nan, np.float32))
    assert ops.halo_exchange(x, before, after, periodic=periodic, out=out) is out
    assert_equal(out, expected)


def test_a_message_larger_than_its_slot_goes_in_pieces(me, n, device):
    shmem.zeros(0, device=device)
    lanes, slot = workspace(shmem.TEAM_WORLD, device).geometry
    rows = lanes * slot * 5 // 2 // 24
    whole = np.arange(3 * rows).reshape(3, rows)
    x = ops.from_local(whole[:, : rows if me == 0 else 0], axis=1, device=device)
    assert np.array_equal(to_device(x.gather(), "cpu"), whole)


def test_back_to_back_exchanges_do_not_overwrite_each_other(me, n, device):
    # Data flows one way, so nothing but the freeing of slots holds a sender back.
    wholes = [normal(step, (n, 500)) for step in range(12)]
    arrays = [ops.shard(whole, device=device) for whole in wholes]
    results = [ops.halo_exchange(x, 1, 0) for x in arrays]
    for result, whole in zip(results, wholes, strict=True):
        assert_equal(result, np.pad(whole, [(1, 0), (0, 0)])[me : me + 2])


def test_exchanges_on_different_streams(device, xp):
    if device != "cuda":
        pytest.skip("streams are a GPU's")
    wholes = [normal(step, (8, 5000)) for step in range(4)]
    arrays = [ops.shard(whole, device=device) for whole in wholes]
    streams = [xp.cuda.Stream(non_blocking=True) for _ in arrays]
    xp.cuda.get_current_stream().synchronize()
    results, wholes, streams = [], wholes * 8, streams * 8
    for x, stream in zip(arrays * 8, streams, strict=True):
        with stream:
            results.append(x.gather())
    for result, whole, stream in zip(results, wholes, streams, strict=True):
        stream.synchronize()
        assert_equal(result, whole)


def test_a_halo_is_a_few_large_wqes(me, n, device):
    if shmem.transport(me) == "direct" or n == 1:
        pytest.skip("no WQEs are posted")
    x = ops.shard(normal(0, (256, n, 64)), axis=1, device=device)

    def counted(before, after):
        start = shmem.stats()
        ops.halo_exchange(x, before, after, periodic=True)
        shmem.quiet()
        return {name: count - start[name] for name, count in shmem.stats().items()}

    counted(0, 0), counted(1, 0)  # First calls compare their arguments on the host too.
    idle, busy = counted(0, 0), counted(1, 0)
    assert busy["bytes_put"] - idle["bytes_put"] >= x.local.nbytes
    assert 0 < busy["wqes"] - idle["wqes"] < 8 + 4 * n  # not one for each of the 256 lines


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.shard(np.zeros((2, 2)), axis=2), ValueError, "axis 2"),
        (lambda x: ops.shard(np.zeros(2), device="gpu"), ValueError, "'gpu'"),
        (lambda x: ops.shard(np.array([None])), TypeError, "object"),
        (lambda x: ops.shard(np.ma.masked_less([1, 2], 2)), TypeError, "mask"),
        (lambda x: ops.shard(x), TypeError, "ShardedArray"),
        (lambda x: shmem.CommandBuffer().call(ops.shard, x.local, device="cpu"), TypeError, "its `out=`"),
        (lambda x: ops.halo_exchange(x.local, 1, 1), TypeError, "ShardedArray"),
        (lambda x: ops.halo_exchange(x, -1, 1), ValueError, "before=-1"),
        (lambda x: ops.halo_exchange(x, 0, 0, out=x.local), ValueError, "overlaps x"),
        (lambda x: (lone := ops.shard([1.0])).reshard(0, out=lone), ValueError, "overlaps x"),
        (lambda x: x.gather(out=np.zeros(3)), ValueError, r"\(3,\).*\(16,\)"),
        (lambda x: x.gather(out=[0.0] * 16), TypeError, "not list"),
        (lambda x: x.gather(out=np.zeros(16, np.int64)), TypeError, "int64.*float64"),
        (lambda x: x.gather(out=np.zeros(32)[::2]), ValueError, "contiguous"),
    ],
)
def test_bad_arguments(call, error, message):
    x = ops.shard(np.arange(16.0))
    with pytest.raises(error, match=message):
        call(x)
    assert_equal(x.gather(), np.arange(16.0))


def test_numpys_error_settings_do_not_reach_the_arithmetic(device):
    # Each query's last key outweighs the first by far.
    q = np.arange(8 * 4, dtype="float32").reshape(8, 1, 4)
    x = ops.shard(q, device=device)
    with np.errstate(all="raise"):
        y = ops.attention(x, x, x, scale=10)
        assert np.geterr()["under"] == "raise"
    np.testing.assert_allclose(to_device(y.gather(), "cpu"), np.broadcast_to(q[-1], q.shape), rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.halo_exchange(x, 0, 10**12, periodic=True), "more than 65536 times"),
        (lambda x: ops.max_pool(x, [10**9], pads=[10**9 // 2] * 2), "exceeds x.* by over 65536"),
        (lambda x: ops.max_pool(x, [1], strides=[2**63 - 1]), "strides must be at most"),
    ],
)
def test_sizes_that_could_never_finish_are_refused_at_once(call, message):
    with pytest.raises(ValueError, match=message):
        call(ops.shard(np.ones((1, 1, 16)), axis=2))
