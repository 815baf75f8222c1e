"""Contexts: their PE numbers, and what orders and completes their calls."""

import contextlib
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from numpy.testing import assert_array_equal

import pyshmem as shmem
from pyshmem.qp import QueuePair
from tests.spmd.helpers import host, pattern


def test_a_context_knows_its_team():
    with shmem.Ctx() as plain, shmem.TEAM_WORLD.split_strided() as team:
        assert plain.team is shmem.TEAM_WORLD
        with team.create_ctx() as made, shmem.Ctx(team) as given:
            assert made.team is team and given.team is team


def test_every_call_takes_the_teams_pe_numbers(device, xp, me, n):
    """The team runs backwards, so rank `me` is another PE."""
    a, signal = shmem.array([100 * me] * 12, device=device), shmem.new_signal(device=device)
    got, mirror = xp.asarray([0] * 4), n - 1 - me
    with shmem.TEAM_WORLD.split_strided(n - 1, -1) as team, team.create_ctx() as ctx:
        shmem.put(a[0:1], me, me, ctx=ctx)
        shmem.put_nbi(a[1:2], me, me, ctx=ctx)
        shmem.iput(a[2:3], [me], me, ctx=ctx)
        shmem.put_signal(a[3:4], me, me, signal, me, shmem.SIGNAL_ADD, ctx=ctx)
        shmem.put_signal_nbi(a[4:5], me, me, signal, me, shmem.SIGNAL_ADD, ctx=ctx)
        shmem.atomic_set(a[5:6], me, me, ctx=ctx)
        shmem.atomic_add_at(a, [6], me - 100 * mirror, me, ctx=ctx)
        shmem.atomic_add_at(a, [7], me - 100 * mirror, [me], ctx=ctx)
        assert shmem.atomic_swap(a[8:9], me, me, ctx=ctx) == 100 * mirror
        assert shmem.atomic_compare_swap(a[9:10], 100 * mirror, me, me, ctx=ctx) == 100 * mirror
        shmem.atomic_swap_nbi(got[0:1], a[10:11], me, me, ctx=ctx)
        shmem.get(got[1:2], a[11:], me, ctx=ctx)
        shmem.get_nbi(got[2:3], a[11:], me, ctx=ctx)
        shmem.iget(got[3:4], a[11:], me, ctx=ctx)
        ctx.quiet()
        assert list(host(got)) == [100 * mirror] * 4
    shmem.barrier_all()
    assert list(host(a)) == [mirror] * 11 + [100 * me] and host(signal)[0] == 2 * mirror


def test_bad_contexts_and_pes_outside_the_team_are_refused(device, me):
    a = shmem.zeros(1, "int64", device=device)
    row, column = shmem.TEAM_WORLD.split_2d(1)
    with row, column, row.create_ctx() as alone:
        for pe in (1, -1):
            with pytest.raises(ValueError, match=f"PE {pe}"):
                shmem.put(a, 1, pe, ctx=alone)
            with pytest.raises(ValueError, match=f"PE {pe}"):
                shmem.atomic_add_at(a, [0, 0], 1, [0, pe], ctx=alone)
    for call in (alone.quiet, lambda: shmem.put(a, 1, 0, ctx=alone), lambda: shmem.fence(alone)):
        with pytest.raises(ValueError, match="destroyed"):
            call()
    with pytest.raises(TypeError, match="ctx"):
        shmem.put(a, 1, me, ctx=shmem.TEAM_WORLD)
    with pytest.raises(TypeError, match="team"):
        shmem.Ctx(0)
    shmem.barrier_all()
    assert host(a)[0] == 0


@pytest.mark.parametrize("how", ["ctx.quiet", "quiet(ctx)", "destroy", "barrier_all", "free"])
def test_what_completes_a_context(device, xp, me, left, right, how):
    inbox, theirs = shmem.zeros(50_000, "int64", device=device), shmem.array(pattern(me, 99), device=device)
    spare, flag, got = shmem.zeros(1), shmem.zeros(1, "int64"), xp.empty(99, "int64")
    with shmem.Ctx() as ctx:
        shmem.put_nbi(inbox, xp.asarray(pattern(me, inbox.size)), right, ctx=ctx)
        shmem.get_nbi(got, theirs, right, ctx=ctx)
        {
            "ctx.quiet": ctx.quiet,
            "quiet(ctx)": lambda: shmem.quiet(ctx),
            "destroy": ctx.destroy,
            "barrier_all": shmem.barrier_all,
            "free": lambda: shmem.free(spare),
        }[how]()
        assert_array_equal(host(got), pattern(right, 99))
        shmem.put(flag, 1, right)
        shmem.wait_until(flag, "==", 1)
        assert_array_equal(host(inbox), pattern(left, inbox.size))


def test_a_contexts_fence_orders_its_puts(device, right):
    rounds = 200 if device == "cpu" else 10
    a = shmem.zeros((rounds, 40), "int64", device=device)
    with shmem.Ctx() as ctx:
        for i in range(rounds):
            shmem.put_nbi(a[i], -1, right, ctx=ctx)
            ctx.fence() if i % 2 else shmem.fence(ctx)
            shmem.put(a[i, -1:], i, right, ctx=ctx)
    shmem.barrier_all()
    assert_array_equal(host(a)[:, -1], numpy.arange(rounds))


def test_more_posts_than_a_ring_holds(right):
    counter = shmem.zeros(1, "int64")
    with shmem.Ctx() as ctx:
        for _ in range(3000):
            shmem.atomic_inc(counter, right, ctx=ctx)
    shmem.barrier_all()
    assert counter[0] == 3000


def test_threads_make_and_use_their_own_contexts(device, n):
    threads, rounds = 3, 20 if device == "cpu" else 2
    counter = shmem.zeros(1, "int64", device=device)

    def work(_):
        for _ in range(rounds):
            with shmem.Ctx() as ctx:
                for pe in range(n):
                    shmem.atomic_inc(counter, pe, ctx=ctx)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
    shmem.barrier_all()
    assert host(counter)[0] == threads * rounds * n


@pytest.mark.parametrize("kind", ["context", "queue pair"])
def test_another_threads_calls_are_completed_or_refused_by_the_closing(kind, right):
    count, accepted = shmem.zeros(1, "int64"), 0

    def add_until_refused(add):
        nonlocal accepted
        with contextlib.suppress(ValueError, RuntimeError):
            for _ in range(10**6):
                add()
                accepted += 1

    with ThreadPoolExecutor(1) as pool:
        for _ in range(5):
            if kind == "context":
                ctx = shmem.Ctx()
                add, close = functools.partial(shmem.atomic_inc, count, right, ctx=ctx), ctx.destroy
            else:
                qp = QueuePair(right)
                add, close = functools.partial(qp.atomic, count, "add", 1), qp.close
            adding = pool.submit(add_until_refused, add)
            time.sleep(0.002)
            close()
            adding.result()
            assert shmem.atomic_fetch(count, right) == accepted
