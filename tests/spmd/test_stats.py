"""The times and the traffic that stats() reports."""

import json
import time

import numpy
import pytest
from numpy.testing import assert_array_equal

import pyshmem as shmem
from pyshmem.qp import QueuePair
from tests.spmd.helpers import counted

TIMES = ("build_ns", "ring_ns", "poll_ns")


def test_the_matrix_has_every_kind_of_call(device, me, n, right, left):
    a, mine = shmem.zeros(64, "int64", device=device), shmem.zeros(64, "int64", device=device)
    signal, commands = shmem.new_signal(device=device), shmem.CommandBuffer(device=device)
    commands.put(a[:5], mine[:5], right)
    commands.put_signal(a[:2], mine[:2], right, signal, 1, shmem.SIGNAL_ADD)
    commands.get(mine[32:35], a[32:35], left)
    commands.end()
    before, row_before = shmem.traffic_matrix(), shmem.stats()

    for pe in range(n):
        shmem.put(a[: 1 + me % 7 + 2 * (pe % 7)], 0, pe)
    with shmem.TEAM_WORLD.split_strided(n - 1, -1, n) as reverse, reverse.create_ctx() as ctx:
        shmem.atomic_fetch_add(a[40:41], 1, 0, ctx=ctx)
    shmem.atomic_add_at(a[48:], [0, 1, 2], 1, left)
    with QueuePair(right) as qp:
        word = shmem.zeros(1, "int64")
        qp.put_nbi(word, 1)
        qp.atomic(word, "add", 1)
    for _ in range(3):
        commands.submit().wait()
    row = counted(row_before)
    added = {name: matrix - before[name] for name, matrix in shmem.traffic_matrix().items()}

    pes = numpy.arange(n)
    to_right, to_left = (numpy.roll(numpy.eye(n, dtype=int), step, axis=1) for step in (1, -1))
    assert_array_equal(
        added["bytes_put"], 8 * (1 + pes[:, None] % 7 + 2 * (pes % 7) + (1 + 3 * 7) * to_right)
    )
    assert_array_equal(added["bytes_got"], 8 * 3 * 3 * to_left)
    assert_array_equal(added["atomics"], (pes == n - 1) + 3 * to_left + (1 + 3) * to_right)
    for name, word in (("bytes_put", "to"), ("bytes_got", "from"), ("atomics", "to")):
        assert [row[f"{name}_{word}_{pe}"] for pe in pes] == added[name][me].tolist()
        assert row[name] == added[name][me].sum()
    assert json.loads(json.dumps(row)) == row


def test_collectives_on_the_cpu_count_no_traffic():
    a = shmem.ones(1 << 16)
    before = shmem.stats()
    shmem.sum_reduce(a, a)
    assert not any(count for name, count in counted(before).items() if name.startswith(("bytes", "atomics")))


@pytest.mark.parametrize("rounds", [1, 300])
def test_whatever_posts_shows_time(right, rounds):
    a = shmem.zeros(1)
    with QueuePair(right) as qp:
        for _ in range(100):  # past the turns that a new ring times
            qp.atomic_fetch(a, "fetch", 0)
        before, start = shmem.stats(), time.monotonic_ns()
        for _ in range(rounds):
            qp.atomic_fetch(a, "fetch", 0)
        wall, added = time.monotonic_ns() - start, counted(before)
    assert min(added[name] for name in TIMES) > 0 and not added["untimed_wqes"]
    # A sample stands for 63 other turns, at up to 20 us each.
    assert sum(added[name] for name in TIMES) < wall + (rounds > 64) * 3 * rounds * 20_000
