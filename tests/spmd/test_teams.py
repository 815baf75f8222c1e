"""Making, numbering and destroying teams, and collectives on them."""

import contextlib
import gc
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pyshmem as shmem
from pyshmem import ops
from tests.spmd.helpers import host, scaled
from tests.spmd.test_collectives import CALLS, Checker, thinned, time_sliced
from tests.support import eventually

MOST_TEAMS, FULL_SLOTS = 512, 64


def assert_members(team, members):
    """`members` are PEs of the world, in the team's order."""
    me, members = shmem.my_pe(), list(members)
    assert bool(team) == (me in members)
    if not team:
        assert (team.my_pe(), team.n_pes()) == (-1, -1)
        return
    assert (team.my_pe(), team.n_pes(), team.translate_pe()) == (members.index(me), len(members), me)
    assert [team.translate_pe(rank) for rank in range(len(members))] == members
    ranks = [members.index(pe) if pe in members else -1 for pe in range(shmem.n_pes())]
    assert [shmem.TEAM_WORLD.translate_pe(pe, team) for pe in range(shmem.n_pes())] == ranks


def test_the_predefined_teams(me, n):
    assert_members(shmem.TEAM_WORLD, range(n))
    assert_members(shmem.TEAM_SHARED, [pe for pe in range(n) if pe == me or shmem.transport(pe) == "direct"])
    for team in (shmem.TEAM_WORLD, shmem.TEAM_SHARED):
        with pytest.raises(ValueError):
            team.destroy()


def test_collectives_on_the_shared_team(device):
    check = Checker(device)
    for name in thinned(CALLS, device, 2):
        check(name, 100, team=shmem.TEAM_SHARED)


def test_strided_splits(n):
    everything = list(range(n))
    for start, stride in [(0, 1), (0, 2), (n // 2, 1), (n - 1, 3), (n - 1, -1), (n - 1, -2)]:
        members = everything[start::stride]
        for size in (None, len(members), 1):
            with shmem.TEAM_WORLD.split_strided(start, stride, size) as team:
                assert_members(team, members[:size])


def test_a_split_counts_in_its_parents_ranks(n):
    with shmem.TEAM_WORLD.split_strided(n - 1, -1) as backwards, backwards.split_strided(0, 2) as team:
        assert_members(team, range(n - 1, -1, -2))
        if team:
            assert team.translate_pe(team=backwards) == 2 * team.my_pe()
            with team.split_strided(team.n_pes() - 1) as last:
                assert_members(last, [(n - 1) % 2])


def test_splits_by_color_and_key(me, n):
    rng = random.Random(0)
    for _ in range(6):
        colors, keys = rng.choices([None, 0, -5, 2**62], k=n), rng.choices([-1, 0, 7], k=n)
        with (
            shmem.TEAM_WORLD.split_strided(n - 1, -1) as backwards,
            backwards.split(colors[me], keys[me]) as team,
        ):
            same = [pe for pe in reversed(range(n)) if colors[pe] == colors[me] is not None]
            assert_members(team, sorted(same, key=keys.__getitem__))


def shuffled(seed, n, size=None):
    return random.Random(seed).sample(range(n), size or n)


def test_teams_of_any_pes_are_made_by_their_members_alone(device, me, n):
    check = Checker(device)
    for seed in thinned(range(8), device, 2):
        pes = shuffled(seed, n, max(1, n - seed % 3))
        if me in pes or seed % 2:
            with shmem.Team.of(iter(pes)) as team:
                assert_members(team, pes)
                check.seeds = itertools.count(seed)
                check(CALLS[seed], 700, team=team, root=len(pes) - 1)
                check(CALLS[-seed], 90_000 // n, team=team)


def test_contexts_and_operations_on_a_team_of_any_pes(device, xp, me, n):
    a, pes = shmem.zeros(n + 1, "int64", device=device), [*range(1, n), 0]
    with shmem.Team.of(pes) as team:
        ctx, rank = team.create_ctx(), team.my_pe()
        values = xp.arange(6.0 * n).reshape(-1, 2)
        assert (ops.shard(values, 0, team=team).gather() == values).all()
    with shmem.Team.of([pes[0], *pes[:0:-1]]) as team:  # Its rank 0 has the same plan, but other peers.
        assert (ops.shard(values, 0, team=team).gather() == values).all()
    with ctx, shmem.Team.of(shuffled(1, n)):  # The new team takes the slot, but not the context's PEs.
        shmem.put(a[n:], rank, (rank + 1) % n, ctx=ctx)
        shmem.atomic_add_at(a, xp.full(n, rank), xp.arange(n) + 1, xp.arange(n), ctx=ctx)
    shmem.barrier_all()
    assert host(a).tolist() == [rank + 1] * n + [(rank - 1) % n]


def test_bad_members_colors_and_keys_leave_the_job_running(me, n):
    for pes, error, text in [
        ([me, n], ValueError, "range"),
        ([me, me], ValueError, "once"),
        ([0.5], TypeError, "float"),
    ]:
        with pytest.raises(error, match=text):
            shmem.Team.of(pes)
    for arguments, error in [(["red"], TypeError), ([0, None], TypeError), ([2**63], ValueError)]:
        with pytest.raises(error):
            shmem.TEAM_WORLD.split(*arguments)
    assert not shmem.Team.of([])


def test_a_team_outlives_its_parent(n):
    check = Checker("cpu")
    with shmem.TEAM_WORLD.split_strided() as parent:
        child = parent.split_strided(n - 1, -1)
    with child, shmem.TEAM_WORLD.split_strided(0, 2) as successor:
        check("fcollect", 3, team=child)
        check("fcollect", 3, team=successor)


@pytest.mark.parametrize("width", [1, 2, 3, 100])
def test_rows_and_columns(device, me, n, width):
    check, (row, column) = Checker(device), shmem.TEAM_WORLD.split_2d(width)
    with row, column:
        assert_members(row, [pe for pe in range(n) if pe // width == me // width])
        assert_members(column, range(me % width, n, width))
        for name in thinned(["reduce", "alltoall"], device, 1):
            check(name, 700, team=row)
            check(name, 2, team=column)


def test_bad_splits_leave_the_job_running(n):
    for arguments in [(-1, 1, 1), (n, 1, 1), (0, 1, n + 1), (0, -1, 2), (0, 0, 2), (0, 1, 0), (0, 1, -1)]:
        with pytest.raises(ValueError):
            shmem.TEAM_WORLD.split_strided(*arguments)
    with pytest.raises(TypeError):
        shmem.TEAM_WORLD.split_strided(0.5)
    with pytest.raises(ValueError, match="0"):
        shmem.TEAM_WORLD.split_2d(0)
    with shmem.TEAM_WORLD.split_strided() as team:
        assert_members(team, range(n))


def test_false_and_destroyed_teams_are_refused(device, me):
    a = shmem.array([7], device=device)
    with shmem.TEAM_WORLD.split_strided(0, 1, 1) as team:
        assert bool(team) == (me == 0)
    assert not team
    for call in (
        team.sync,
        team.split_strided,
        team.create_ctx,
        lambda: shmem.sync(team),
        lambda: shmem.broadcast(a, [1], 0, team=team),
    ):
        with pytest.raises(ValueError, match="team"):
            call()
    assert host(a)[0] == 7


def test_the_odd_pes_leave_the_even_ones_untouched(device, me, n):
    check = Checker(device, 1 << 18)
    check.symmetric.fill(7)
    with shmem.TEAM_WORLD.split_strided(min(1, n - 1), 2) as odd:
        check("alltoall", 5, team=odd)
        for name in thinned(CALLS, device, 2):
            check(name, 3000, team=odd, root=max(odd.n_pes() - 1, 0))
        shmem.barrier_all()
        assert odd or (host(check.symmetric) == 7).all()


def test_ranks_not_pes_order_the_data(device, n):
    check = Checker(device)
    with shmem.TEAM_WORLD.split_strided(n - 1, -1) as backwards:
        for name, count in thinned([(name, count) for name in CALLS for count in (1, 3000)], device, 4):
            check(name, count, team=backwards)


@pytest.mark.parametrize("form", ["team.sync", "sync", "sync_all"])
def test_no_member_leaves_a_sync_early(n, form):
    arrived = shmem.zeros(1, "int64")
    with shmem.TEAM_WORLD.split_strided(0, 1 if form == "sync_all" else 2) as team:
        sync = {"team.sync": team.sync, "sync": lambda: shmem.sync(team), "sync_all": shmem.sync_all}[form]
        for turn in range(1, 11 if team else 0):
            if turn % team.n_pes() == team.my_pe():
                time.sleep(0.001)
            shmem.atomic_fetch_inc(arrived, 0)
            sync()
            assert shmem.atomic_fetch(arrived, 0) >= turn * team.n_pes()


def test_a_destroyed_teams_slot_serves_other_members(device, n):
    """Each team leaves its flags at another count, which the next must not take for its own."""
    check = Checker(device)
    for turn in range(4 if time_sliced(device) else scaled(FULL_SLOTS + 6, 12)):
        with shmem.TEAM_WORLD.split_strided(turn % 3 % n, 1 + turn % 2) as team:
            for count in (1, 2000)[: 1 + turn // 2 % 2]:
                check("reduce", count, team=team)


def test_pes_that_hold_different_teams_can_form_another(device, n):
    check = Checker(device)
    with contextlib.ExitStack() as stack:
        splits = [(0, 1, 1), (0, 2), (n - 1, 1), (n // 2, 1), (0, 1)]
        teams = [stack.enter_context(shmem.TEAM_WORLD.split_strided(*split)) for split in splits]
        for team in teams:
            check("fcollect", 2, team=team)


def test_every_slot_serves_and_one_more_team_is_a_memory_error(device, xp, n):
    check = Checker(device)
    with contextlib.ExitStack() as stack:
        teams = [stack.enter_context(shmem.Team.of(shuffled(seed, n))) for seed in range(MOST_TEAMS - 2)]
        for make in (shmem.TEAM_WORLD.split_strided, lambda: shmem.Team.of(range(n))):
            with pytest.raises(MemoryError, match=str(MOST_TEAMS)):
                make()
        for name, team in thinned(zip(CALLS, itertools.cycle(teams[40::230]), strict=False), device, 2):
            check(name, 5, team=team)
            check(name, 50_000 // n, "float32", "private", team=team)
        values = xp.arange(30_000.0)
        assert (ops.shard(values, 0, team=teams[-1]).gather() == values).all()
        teams[10].destroy()
        check("reduce", 5, team=stack.enter_context(shmem.TEAM_WORLD.split_strided(n - 1, -1)))


def test_dropped_teams_are_reclaimed(device, me, n):
    check, kept = Checker(device), shmem.TEAM_WORLD.split_strided()
    for turn in range(scaled(7000, MOST_TEAMS // 2)):
        row, column = shmem.TEAM_WORLD.split_2d(1 + turn % 2)
        inner = row.split_strided(0, 1, 1)
        if turn % 23 == 0:
            for team in (row, column, inner, kept):
                check("reduce", 2000, team=team)
    kept.destroy()


def test_a_team_stays_while_one_pe_or_a_context_holds_it(me, n):
    a, team = shmem.zeros(1, "int64"), shmem.TEAM_WORLD.split_strided(n - 1, -1)
    ctx, team = team.create_ctx(), shmem.TEAM_WORLD.split_strided()
    team = team if me == 0 else None
    for _ in range(FULL_SLOTS):
        shmem.TEAM_WORLD.split_strided()
    assert bool(team) == (me == 0)
    shmem.atomic_inc(a, 0, ctx=ctx)
    ctx.quiet()
    ctx.team.sync()
    assert a[0] == (n if me == n - 1 else 0)


def test_teams_that_only_cycles_and_their_own_workspaces_hold_are_reclaimed(device, xp, n):
    gc.disable()
    try:
        for turn in range(MOST_TEAMS + 6):
            cycle = [shmem.TEAM_WORLD.split_strided()]
            cycle.append(cycle)
            if turn % 128 == 0:
                values = xp.arange(4.0 * n) + turn
                assert (ops.shard(values, 0, team=cycle[0]).gather() == values).all()
    finally:
        gc.enable()


@pytest.mark.gpu
def test_a_graph_keeps_its_team(me, n):
    import cupy

    a, stream = shmem.ones(5, device="cuda"), cupy.cuda.Stream(non_blocking=True)
    team = shmem.TEAM_WORLD.split_strided()
    with stream:
        stream.begin_capture()
        shmem.sum_reduce(a, a, team=team)
        graph = stream.end_capture()
    member, team = team._member(), None
    for _ in range(FULL_SLOTS):
        shmem.TEAM_WORLD.split_strided()
    graph.launch(stream)
    stream.synchronize()
    assert member.handle.alive and (a.get() == n).all()
    member.destroy()


def test_threads_run_collectives_on_different_teams(device, xp, n):
    calls = [(name, count) for count in (1, 2000) for name in CALLS]
    calls = thinned(calls, device, 3)

    def work(check, team, stream):
        with stream:
            for name, count in calls:
                check(name, count, team=team)

    with shmem.TEAM_WORLD.split_strided() as first, shmem.TEAM_WORLD.split_strided(n - 1, -1) as second:
        stream = contextlib.nullcontext if device == "cpu" else lambda: xp.cuda.Stream(non_blocking=True)
        jobs = [(Checker(device), team, stream()) for team in (first, second)]
        if device == "cuda":
            for job in jobs:
                work(*job)  # Loading a kernel could wait for the other thread's.
        with ThreadPoolExecutor(2) as pool:
            for future in [pool.submit(work, *job) for job in jobs]:
                future.result()


@pytest.mark.gpu
def test_large_collectives_of_three_teams_in_any_order(me, n):
    """Each PE starts them in another order, so their blocks must all fit on the GPU while they wait."""
    import cupy

    teams = [shmem.TEAM_WORLD, *(shmem.TEAM_WORLD.split_strided() for _ in range(2))]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in teams]
    arrays = [shmem.full(3 << 20, me + k, "int32", device="cuda") for k in range(3)]
    for k in ((me + i) % 3 for i in range(3)):
        with streams[k]:
            shmem.sum_reduce(arrays[k], arrays[k], team=teams[k])
    cupy.cuda.Device().synchronize()
    shmem.quiet()
    assert all((a.get() == sum(range(n)) + k * n).all() for k, a in enumerate(arrays))
    for team in teams[1:]:
        team.destroy()


@pytest.mark.gpu
@pytest.mark.parametrize("count", [(3 << 20) + 1, 3 << 20])
def test_large_private_collectives_of_eight_teams_at_once(me, n, count):
    """Their widest launches cannot all fit on the GPU, so some must make way and be resumed."""
    import cupy

    teams = [shmem.TEAM_WORLD.split_strided() for _ in range(8)]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in teams]
    ramp = cupy.arange(count, dtype="int32")
    arrays = [ramp + (me + k) for k in range(len(teams))]
    shmem.barrier_all()
    time.sleep(0.05 * (me == 0))
    for team, stream, array in zip(teams, streams, arrays, strict=True):
        with stream:
            shmem.sum_reduce(array, array, team=team)
    cupy.cuda.Device().synchronize()
    shmem.quiet()
    assert all((a == (ramp + k) * n + sum(range(n))).all() for k, a in enumerate(arrays))
    for team in teams:
        team.destroy()


HOLD_SMS = r"""
extern "C" __global__ void hold(volatile int* started, volatile int* released) {
  extern __shared__ int all_of_it[];
  if (threadIdx.x == 0) {  // The polls of all threads would leave the engine none of the bus.
    atomicAdd(const_cast<int*>(started), 1);
    const long long start = clock64();
    while (!*released && clock64() - start < 20'000'000'000) __nanosleep(100'000);
  }
  __syncthreads();
}"""


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["sum_reduce", "sum_inscan", "fcollect"])
def test_a_large_private_collective_ends_on_a_gpu_that_is_nearly_full(me, n, call):
    """One PE's blocks take all the SMs that are left, until they make way for the others'."""
    import cupy
    import cupyx

    attributes = cupy.cuda.Device().attributes
    hold, blocks = cupy.RawKernel(HOLD_SMS, "hold"), attributes["MultiProcessorCount"] - 20
    hold.max_dynamic_shared_size_bytes = shared = attributes["MaxSharedMemoryPerBlockOptin"]
    team, flags = shmem.TEAM_WORLD.split_strided(), cupyx.zeros_pinned(2, "int32")
    ramp = cupy.arange((3 << 20) + 1, dtype="int32")
    parts = [ramp + pe for pe in range(n)]
    expected = {"sum_reduce": sum(parts), "sum_inscan": sum(parts[: me + 1]), "fcollect": cupy.hstack(parts)}
    target, stream = cupy.zeros_like(expected[call]), cupy.cuda.Stream(non_blocking=True)
    holder = cupy.cuda.Stream(non_blocking=True)
    shmem.barrier_all()
    if me == 0:
        hold((blocks,), (1024,), (flags.ctypes.data, flags[1:].ctypes.data), shared_mem=shared, stream=holder)
        assert eventually(lambda: flags[0] == blocks)
    with stream:
        getattr(shmem, call)(target, parts[me], team=team)
    stream.synchronize()
    still_held, flags[1] = not holder.done, 1
    holder.synchronize()
    shmem.quiet()
    assert (target == expected[call]).all() and still_held == (me == 0)
    team.destroy()


@pytest.mark.gpu
def test_a_late_pe_finds_a_whole_sm_while_the_others_wait_in_three_teams(me, n):
    import cupy

    source = 'extern "C" __global__ void hog(int* done) { extern __shared__ int s[]; *done = s[0] = 1; }'
    hog, done = cupy.RawKernel(source, "hog"), cupy.zeros(1, "int32")
    hog.max_dynamic_shared_size_bytes = shared = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]
    teams = [shmem.TEAM_WORLD, *(shmem.TEAM_WORLD.split_strided() for _ in range(2))]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in teams]
    arrays = [cupy.ones(3 << 17, "int32") for _ in teams]
    shmem.barrier_all()
    if me == 0:
        time.sleep(0.1)
        hog((1,), (1024,), (done,), shared_mem=shared)
        assert done.get()[0] == 1
    for team, stream, array in zip(teams, streams, arrays, strict=True):
        with stream:
            shmem.sum_reduce(array, array, team=team)
    cupy.cuda.Device().synchronize()
    shmem.quiet()
    assert all((array.get() == n).all() for array in arrays)
    for team in teams[1:]:
        team.destroy()


def test_ptr_takes_a_rank(device, me, n):
    a = shmem.full(3, me, device=device)
    with shmem.TEAM_WORLD.split_strided(n - 1, -1) as team:
        for rank in range(n):
            view, pe = team.ptr(a[1:], rank), n - 1 - rank
            reached = pe == me or shmem.transport(pe, device=device) == "direct"
            assert view.tolist() == [pe, pe] if reached else view is None
        for rank in (-1, n):
            with pytest.raises(ValueError, match=f"PE {rank} is out of range"):
                team.ptr(a, rank)
    with pytest.raises(ValueError, match="destroyed"):
        team.ptr(a, 0)
