"""Signals, waits, fences and barriers."""

import operator
import threading
import time

import numpy
import pytest

import pyshmem as shmem
from tests.spmd.helpers import host, scaled


def test_comparisons(device):
    for dtype, seen, others in [
        ("int32", -3, (-4, 2)),
        ("uint64", 1 << 63, (5, 2**64 - 1)),
        ("float32", -0.5, (-1, 0)),
    ]:
        word = shmem.full(1, seen, dtype, device=device)
        for name, symbol in {"eq": "==", "ne": "!=", "gt": ">", "ge": ">=", "lt": "<", "le": "<="}.items():
            for value, cmp in zip(
                (seen, *others), (name, symbol, getattr(shmem, f"CMP_{name.upper()}")), strict=True
            ):
                assert shmem.test(word, cmp, value) is getattr(operator, name)(seen, value)


def test_signals_add_up_and_set(device, me, n, left, right):
    inbox, signal = shmem.zeros(n, "int64", device=device), shmem.new_signal(device=device)
    for pe in range(n):
        shmem.put_signal_nbi(inbox[me : me + 1], me + 1, pe, signal, 2, shmem.SIGNAL_ADD)
    assert shmem.signal_wait_until(signal, ">=", 2 * n) == 2 * n
    assert list(host(inbox)) == list(range(1, n + 1))
    shmem.barrier_all()
    shmem.put_signal(inbox[:0], [], right, signal, 2**64 - 1 - me, shmem.SIGNAL_SET)
    shmem.wait_until(signal, shmem.CMP_NE, 2 * n)
    assert shmem.signal_fetch(signal) == 2**64 - 1 - left


@pytest.mark.parametrize("how", ["set", "add", "fence"])
def test_a_payload_is_never_stale(device, xp, me, n, left, right, how):
    """Stamped payloads go round the ring, through a window of slots."""
    rounds = scaled(100_000, 3000) if device == "cpu" else scaled(100_000 if how == "set" else 2000, 128)
    window, widths = 64, (1, 8, 200)
    slots = shmem.zeros((window, 200), "int64", device=device)
    sent, taken = shmem.new_signal(device=device), shmem.new_signal(device=device)
    payload = numpy.empty(200, "int64")
    for first in range(1, rounds + 1, window):
        stamps = range(first, min(first + window, rounds + 1))
        shmem.wait_until(taken, ">=", first - 1)
        for stamp in stamps:
            target = slots[stamp % window, : widths[stamp % 3]]
            payload[:] = stamp
            source = payload[: target.size] if device == "cpu" else stamp
            if how == "fence":
                shmem.put(target, source, right)
                shmem.fence()
                shmem.put(sent, stamp, right)
            elif how == "set":
                shmem.put_signal(target, source, right, sent, stamp, shmem.SIGNAL_SET)
            else:
                shmem.put_signal(target, source, right, sent, 1, shmem.SIGNAL_ADD)
        arrived = first - 1
        while arrived < stamps[-1]:
            checked, arrived = arrived, shmem.signal_wait_until(sent, ">", arrived)
            seen = slots if device == "cpu" else slots.get()
            for stamp in range(arrived, checked, -1):
                assert seen[stamp % window, widths[stamp % 3] - 1] == stamp
        shmem.atomic_set(taken, arrived, left)


def test_a_fence_orders_puts_and_atomics(device, right):
    words = shmem.zeros(1000 if device == "cpu" else 20, "int64", device=device)
    for i in range(words.size):
        shmem.atomic_add(words[i : i + 1], 1000, right)
        shmem.fence()
        shmem.put(words[i : i + 1], 7, right)
        shmem.fence()
        shmem.atomic_inc(words[i : i + 1], right)
    shmem.barrier_all()
    assert (host(words) == 8).all()


def test_no_pe_leaves_a_barrier_early(me, n, left, right):
    rounds = scaled(70_000, 1000)
    stamps = shmem.zeros(2, "int64")
    views = [stamps[:1], stamps[1:]]
    for i in range(1, rounds + 1):
        shmem.put(views[i % 2], i, (me + i) % n)
        shmem.barrier_all()
        assert stamps[i % 2] == i


def test_a_wait_releases_the_gil(device, me):
    word = shmem.zeros(1, "int64", device=device)

    def later():
        time.sleep(0.02)
        shmem.atomic_set(word, 3, me)

    thread = threading.Thread(target=later)
    thread.start()
    shmem.wait_until(word, "!=", 0)
    thread.join()
    assert host(word)[0] == 3


def test_a_signal_alone_follows_a_fence(device, me, n, left, right):
    data, signal = shmem.zeros(1000, "int64", device=device), shmem.new_signal(device=device)
    count = shmem.new_signal(device=device)
    shmem.put_nbi(data, me + 1, right)
    shmem.fence()
    shmem.signal_set(signal, 2**63 + me, right)
    shmem.signal_add(signal=count, value=me + 1, pe=0)
    assert shmem.signal_wait_until(signal, "!=", 0) == 2**63 + left
    assert (data == left + 1).all()
    if me == 0:
        shmem.signal_wait_until(count, "==", n * (n + 1) // 2)
    for call in (shmem.signal_set, shmem.signal_add):
        with pytest.raises(TypeError, match="a signal has dtype uint64"):
            call(data[:1], 1, right)


def test_pe_quiet_completes_the_calls_to_those_pes(device, xp, me, n, left):
    a = shmem.zeros(50_000, "int64", device=device)
    with shmem.TEAM_WORLD.split_strided(n - 1, -1) as team, team.create_ctx() as ctx:
        rank = team.my_pe()
        for value in range(1, 6):
            shmem.put_nbi(a, xp.full(a.size, value * n + me), (rank - 1) % n, ctx=ctx)
            shmem.pe_quiet(iter([(rank - 1) % n]), ctx)
            shmem.sync_all()
            assert (a == value * n + left).all()
            got = xp.zeros(100, "int64")
            shmem.get_nbi(got, a[:100], me)
            shmem.pe_quiet(pes=numpy.arange(n))
            assert (got == value * n + left).all()
            shmem.sync_all()
    shmem.pe_quiet([])
    with pytest.raises(ValueError, match=f"PE {n} is out of range"):
        shmem.pe_quiet([0, n])
    with pytest.raises(TypeError, match="not iterable"):
        shmem.pe_quiet(0)
