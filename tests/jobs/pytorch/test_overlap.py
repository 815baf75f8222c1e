"""Asynchronous calls: that they return early, finish by themselves, and keep their order."""

import datetime
import gc
import random
import time

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

import pyshmem as shmem
from tests.jobs.pytorch.helpers import WORLD, ahead_of_others, blank, same, values
from tests.support import eventually


@pytest.fixture(autouse=True)
def started(device):
    """A group's first call on the GPU waits for the others."""
    dist.all_reduce(torch.ones(1, device=device))


def test_a_call_returns_before_the_others_make_it_and_finishes_unattended(device, me, n):
    x = torch.ones(100_000, device=device)
    with ahead_of_others():
        work = dist.all_reduce(x, async_op=True)
        if me == 0:
            assert not work.is_completed()
            with pytest.raises(dist.DistBackendError, match="still pending"):
                work.wait(datetime.timedelta(milliseconds=20))
    assert eventually(work.is_completed)
    work.wait()
    assert x.unique().tolist() == [n]


def test_the_future_holds_the_tensors(device, me, n):
    future = dist.all_reduce(torch.ones(1000, device=device), async_op=True).get_future()
    gc.collect()
    litter = [blank(1000, device) for _ in range(10)]
    same(future.then(lambda done: done.value()[0] + 1).wait(), torch.full_like(litter[0], n + 1))


def test_calls_keep_their_order_whichever_are_asynchronous(device, me, n):
    x, works = torch.ones(3000, device=device, dtype=torch.float64), []
    for step in range(24):
        works.append(dist.all_reduce(x, async_op=(step + me) % 3 > 0))
    for work in filter(None, reversed(works)):
        work.wait()
    same(x, torch.full_like(x, n**24))


def test_a_callback_may_make_a_collective_and_wait_for_it(device, me, n):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    tensors = [torch.ones(size, device=device) for size in range(1, 20)]
    futures = [dist.all_reduce(x, async_op=True).get_future().then(again) for x in tensors]
    same([future.wait() for future in futures], [torch.full_like(x, n * n) for x in tensors])


@pytest.mark.parametrize("attached_first", [False, True])
@pytest.mark.parametrize("waits", [False, True])
def test_a_callbacks_call_comes_where_it_was_attached(device, attached_first, waits, me, n):
    """Rank 0 attaches it before the future is done, and the others after."""
    a, b, c = (torch.full((4,), value, device=device) for value in (1.0, 10.0, 1000.0))
    with ahead_of_others():
        first = dist.all_reduce(a, async_op=True)
        second = None if attached_first else dist.all_reduce(b, async_op=True)
        if me:
            first.wait()
        third = []
        # On a GPU, a future orders only the tensors that its callback returns.
        future = first.get_future().then(lambda _: third.append(dist.all_reduce(c, async_op=not waits)) or c)
        second = second or dist.all_reduce(b, async_op=True)
    future.wait(), second.wait()
    for work in filter(None, third):
        work.wait()
    assert [x[0].item() for x in (a, b, c)] == [n, 10 * n, 1000 * n]


@pytest.mark.only("cpu")
@pytest.mark.parametrize("seed", range(4))
def test_trees_of_callbacks_in_any_timing(device, seed, me, n):
    program, timing = random.Random(seed), random.Random(seed * n + me)
    tensors, futures = [torch.full((3,), float(i)) for i in range(60)], []

    def add(x):
        time.sleep(timing.choice([0, 0, 1e-3]))
        return dist.all_reduce(x, async_op=True).get_future()

    for x in tensors:
        time.sleep(timing.choice([0, 0, 1e-3]))
        parent = program.choice([None, *futures[-3:]])
        futures.append(parent.then(lambda _, x=x: add(x).wait()) if parent else add(x))
    torch.futures.wait_all(futures)
    assert [x[0].item() for x in tensors] == [n * i for i in range(60)]


@pytest.mark.only("cpu")
def test_a_callback_may_wait_for_later_calls(device, me, n):
    a, b, c = (torch.ones(4) for _ in range(3))
    with ahead_of_others():
        first, second = (dist.all_reduce(x, async_op=True).get_future() for x in (a, b))
        sums = [first.then(lambda _: torch.futures.wait_all([second]) and a + b)]
        if me == 0:  # This call is made only after the callback has been attached.
            sums.append(first.then(lambda _: third.wait() and a + c))
        third = dist.all_reduce(c, async_op=True)
    third.wait()
    same([future.wait() for future in sums], [torch.full((4,), 2.0 * n)] * len(sums))


@pytest.mark.only("cpu")
def test_a_callback_that_fails_holds_up_nothing(device, n, caplog):
    x = torch.ones(1)
    with ahead_of_others():
        future = dist.all_reduce(x, async_op=True).get_future()
        future.add_done_callback(lambda _: [][0])
        failed = future.then(lambda _: 1 / 0).then(lambda done: done.value())
    dist.all_reduce(x)
    for wait in (failed.wait, lambda: torch.futures.wait_all([failed])):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            wait()
    assert x.item() == n * n and "IndexError" in caplog.text


def test_groups_do_not_wait_for_each_other(device, me, n):
    groups, tensors = [dist.new_group(), dist.new_group()], [values(me, 9, device, salt=i) for i in range(2)]
    for group in groups:
        dist.all_reduce(torch.ones(1, device=device), group=group)
    order = [0, 1] if me % 2 or device == "cuda" else [1, 0]  # Streams may share a hardware queue.
    for work in [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]:
        work.wait()
    same(tensors, [sum(values(rank, 9, device, salt=i) for rank in range(n)) for i in range(2)])
    for group in groups:
        dist.destroy_process_group(group)


def test_pyshmems_own_collectives_may_come_between(device, me, n):
    x, count = torch.ones(100_000), torch.ones(1, device=device)
    work = dist.all_reduce(x, async_op=True)
    shmem.barrier_all()
    shmem.sum_reduce(count, count)
    work.wait()
    assert x.unique().tolist() == count.tolist() == [n]


def test_a_barrier_holds_back_the_first_rank(device, me):
    with ahead_of_others():
        work = dist.barrier(async_op=True)
        assert me or not eventually(work.is_completed, 0.05)
    work.wait()
    assert work.is_completed()


def test_a_barrier_with_a_timeout_of_its_own(device, me):
    options = torch._C._distributed_c10d.BarrierOptions()
    options.timeout, options.asyncOp = datetime.timedelta(milliseconds=20), False
    with ahead_of_others():
        if me:
            dist.barrier()
        else:
            with pytest.raises(dist.DistBackendError, match="still pending"):
                dist.group.WORLD.barrier(options)


def test_a_finished_call_holds_no_tensor(device, left, right):
    x, y = (
        torch.ones(1000, device=device, dtype=torch.int16),
        torch.ones(1000, device=device, dtype=torch.int16),
    )
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in (x, y)]
    dist.all_reduce(x, async_op=True).get_future().wait()
    assert all([work.wait() for work in (dist.isend(x, right), dist.irecv(y, left))])
    del x, y
    assert eventually(lambda: all(storage.expired() for storage in storages), 2)


@pytest.mark.only("cuda")
def test_the_current_stream_goes_on_during_a_call(device, me, n):
    x, y = torch.ones(1 << 20, device=device), torch.zeros(8, device=device) + 0  # The kernel is now loaded.
    with ahead_of_others():
        work = dist.all_reduce(x, async_op=True)
        assert (y + 1).tolist() == [1] * 8
    work.wait()
    assert x.unique().tolist() == [n]


@pytest.mark.only("cuda")
@pytest.mark.parametrize("async_op", [False, True])
def test_calls_follow_their_stream(device, async_op, me, n):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(1 << 20, device=device)
        torch.cuda._sleep(20_000_000 * (me + 1))
        if work := dist.all_reduce(x.add_(1), async_op=async_op):
            work.wait()
        assert (x * 2).unique().tolist() == [2 * n]


@pytest.mark.only("cuda")
def test_a_cuda_graph(device, me, n, left, right):
    x, y, passed = (torch.zeros(n, 5000, device=device) for _ in range(3))
    gathered, swapped = [torch.zeros_like(x) for _ in range(n)], torch.zeros_like(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y.copy_(x)
        work = dist.all_reduce(y, async_op=True)
        dist.all_gather(gathered, x)
        work.wait()
        dist.all_to_all_single(swapped, x, [1] * n, [1] * n)
        for message in [dist.isend(x, right), dist.irecv(passed, left)]:
            message.wait()
    for salt in range(3):
        everyones = [values(rank, x.shape, device, salt=salt) for rank in range(n)]
        x.copy_(everyones[me])
        WORLD.Barrier()
        graph.replay()
        same((y, gathered, passed), (sum(everyones), everyones, everyones[left]))
        same(swapped, torch.stack(everyones)[:, me])
