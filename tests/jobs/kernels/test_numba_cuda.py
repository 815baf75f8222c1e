"""Kernels of numba.cuda."""

import time

import cupy
import numpy as np
import pytest

import pyshmem as shmem
from pyshmem.numba import ctx
from tests.jobs.kernels import atomics
from tests.jobs.kernels import cuda_kernels as kernels


def symmetric(values):
    return shmem.array(values, device="cuda")


@pytest.mark.parametrize("count", [3, 50_001])
def test_puts_and_gets(count, me, left, right):
    def row(pe):
        return np.arange(count, dtype="int32") + 1000 * pe

    rows, results = symmetric(np.stack([row(me), *[0 * row(me)] * 3])), cupy.zeros(2, "int32")
    kernels.transfer[1, 128](ctx(), rows, shmem.new_signal(device="cuda"), results)
    shmem.barrier_all()
    np.testing.assert_array_equal(rows.get(), [row(me), row(left), row(left), row(me)])
    assert results.tolist() == [row(left)[-1], row(me)[-1]]


def test_elements_and_signals(me, left, right):
    table, arrived = symmetric(np.zeros(64, complex)), shmem.new_signal(device="cuda")
    fetched, reached = cupy.zeros((2, 64), complex)
    kernels.elements[1, 64](ctx(), table, fetched, reached, arrived)
    shmem.barrier_all()
    sent = 1j * np.arange(64) + me
    np.testing.assert_array_equal(table.get(), sent - me + left)
    np.testing.assert_array_equal(fetched.get(), sent)
    np.testing.assert_array_equal(reached.get(), -1 if shmem.ptr(table, right) is None else sent)
    assert arrived.item() == sum(range(64))


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_atomics_agree_with_numpy(dtype, right):
    before, values = atomics.operands(dtype, (7, 40), 3)
    table, old = symmetric(before[:4]), cupy.array(before[:2] + (np.arange(40) == 0), dtype)
    kernels.update[1, 40](ctx(), table, cupy.array(values), old, right)
    shmem.barrier_all()
    expected = atomics.expected(before, values)[:4]
    expected[0, 0] = before[0, 0]  # The comparison fails.
    np.testing.assert_array_equal(table.get(), expected)
    np.testing.assert_array_equal(old.get(), before[:2])


def test_collectives(me, n):
    every = np.random.default_rng(0).integers(-99, 99, (n, 5 * n), "int32")
    source, gathered = cupy.array(every[me]), cupy.zeros(every.size, "int32")
    sums, dealt = cupy.zeros((2, 5 * n), "int32")
    kernels.collectives[1, 64](ctx(), source, sums, gathered, dealt)
    shmem.barrier_all()
    expected = every.max(0), every.ravel(), every[:, 5 * me : 5 * me + 5].ravel(), every[0]
    for got, wanted in zip((sums, gathered, dealt, source), expected, strict=True):
        np.testing.assert_array_equal(got.get(), wanted)


def test_a_global_array_is_live(me, left, right):
    inbox, outbox, seen = symmetric(np.zeros(1)), symmetric(np.zeros(1)), cupy.zeros(1)

    @kernels.cuda.jit
    def relay(ctx, seen, right):
        ctx.put(inbox, outbox, right)
        ctx.barrier_all()
        seen[0] = inbox[0]

    for turn in 1, 2:
        outbox[0] = 10 * turn + me
        relay[1, 1](ctx(), seen, right)
        shmem.barrier_all()
        assert seen[0] == 10 * turn + left


def test_a_global_array_of_the_cpu_heap_is_refused():
    table = shmem.zeros(1)

    @kernels.cuda.jit
    def read(seen):
        seen[0] = table[0]

    with pytest.raises(Exception, match="pass it as an argument"):
        read[1, 1](cupy.zeros(1))


@pytest.mark.parametrize("poll", [kernels.poll, kernels.work_until_told], ids=["idle", "working"])
def test_a_loop_sees_a_peers_put(poll, me):
    flags, seen = symmetric(np.zeros(2, "int64")), cupy.zeros(1, "int64")
    poll[1, 1](cupy.ones(2, "int64"), seen)
    shmem.barrier_all()
    if me == 0:
        poll[1, 1](flags, seen)
    elif me == 1:
        time.sleep(0.1)
        shmem.put(flags[1:], 7, 0)
        shmem.fence()
        shmem.atomic_set(flags[:1], 1, 0)
    shmem.barrier_all()
    assert me or seen[0] == 7


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("pe", "named PE -1"),
        ("length", "ctx.put in a kernel .* its target has 3 elements, where the call takes 4"),
    ],
)
def test_a_bad_put_moves_nothing_and_fails_the_job(fault, message, restart, me):
    target, source = symmetric(np.zeros(4, "int32")), symmetric(np.ones(4, "int32"))
    with pytest.raises(shmem.PeerError if me else shmem.KernelError, match=message):
        shmem.barrier_all()
        if me == 0:
            kernels.put[1, 32](ctx(), *((target, source, -1) if fault == "pe" else (target[:3], source, 0)))
        shmem.barrier_all()
    assert not target.any()
