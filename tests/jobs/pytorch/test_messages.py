"""Sends and receives."""

import datetime
import functools
import itertools
import time

import pytest
import torch
import torch.distributed as dist

import pyshmem as shmem
import pyshmem.torch
from pyshmem import moe
from tests.jobs.pytorch.helpers import WORLD, ahead_of_others, blank, same, strided, values
from tests.support import eventually

LONG = 3_000_001  # floats: several times what the buffers between two ranks hold


def ramp(rank, count, device):
    return torch.arange(count, device=device) + float(rank)


def wait(works):
    for work in works:
        work.wait()


@pytest.mark.parametrize("size", [0, 1, 17, 4099, 256 << 10, (256 << 10) + 1, 1 << 20, (5 << 20) + 3])
@pytest.mark.parametrize("offset", [0, 1])
def test_every_rank_sends_first(device, size, offset, me, left, right):
    def data(rank):
        return (torch.arange(size + offset, device=device) % 251 + rank).byte()[offset:]

    room = blank(size + 2 * offset + 1, device, torch.uint8)
    got = room[2 * offset : -1]
    wait([dist.isend(data(me), right), dist.irecv(got, left)])
    assert torch.equal(got, data(left)) and room[-1] == 99 and (room[: 2 * offset] == 99).all()


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex128])
def test_a_chain_of_blocking_calls_on_strided_tensors(device, dtype, me, n):
    x = strided(values(me, (30, 7), device, dtype))
    if me:
        assert dist.recv(x, me - 1) == me - 1
    if me < n - 1:
        dist.send(x, me + 1)
    same(x, values(0, (30, 7), device, dtype))


def test_tags_match_in_any_order(device, me, left, right):
    sizes = {-5: 3, 0: LONG, 7: 1000, 2**31 - 1: 300_000} | {tag: tag for tag in range(10, 40)}
    sends = [dist.isend(ramp(me + tag % 97, size, device), right, tag=tag) for tag, size in sizes.items()]
    for tag, size in reversed(sizes.items()):
        dist.recv(got := blank(size, device), left, tag=tag)
        assert torch.equal(got, ramp(left + tag % 97, size, device))
    wait(sends)


@pytest.mark.parametrize("receives_first", [False, True])
def test_messages_with_one_tag_keep_their_order(device, receives_first, me, left, right):
    sizes = [5, 200_000, 5, 5, 200_000] * 8
    got = [blank(size, device) for size in sizes]
    steps = [
        lambda: [dist.isend(ramp(me + i, size, device), right) for i, size in enumerate(sizes)],
        lambda: [dist.irecv(tensor, left) for tensor in got],
    ]
    works = steps[receives_first]()
    WORLD.Barrier()
    wait(reversed(works + steps[not receives_first]()))
    same(got, [ramp(left + i, size, device) for i, size in enumerate(sizes)])


def test_a_long_stream_of_messages(device, me):
    numbers = torch.arange(600, device=device)
    got = torch.zeros_like(numbers)
    if me < 2:
        wait([dist.irecv(got[i], 0) if me else dist.isend(numbers[i], 1) for i in range(len(numbers))])
    same(got, numbers * (me == 1))


@pytest.mark.parametrize("attempt", range(3))
def test_a_thousand_pending_messages(device, attempt, me, left, right):
    """On the GPU the waits fill CUDA's launch queue, so only the first can move the messages."""
    sent, got = ramp(me, 1000, device), blank(1000, device)
    receives = [dist.irecv(got[tag], left, tag=tag) for tag in reversed(range(len(got)))]
    wait(receives + [dist.isend(sent[tag], right, tag=tag) for tag in range(len(got))])
    same(got, ramp(left, 1000, device))


def test_destroying_a_group_ends_its_receives(device, me, left, right):
    group, got = dist.new_group(), blank(300, device)
    receives = [dist.irecv(element, left, group) for element in got]
    dist.destroy_process_group(group)
    for receive in receives:
        with pytest.raises(RuntimeError, match="was destroyed"):
            receive.wait()
    same(got, blank(300, device))
    wait([dist.irecv(got, left), dist.isend(ramp(me, 300, device), right)])
    same(got, ramp(left, 300, device))


def test_a_batch_with_every_rank_itself_included(device, me, n):
    got = [blank(400_000, device) for _ in range(n)]
    sends = [dist.P2POp(dist.isend, ramp(me * n + rank, 400_000, device), rank) for rank in range(n)]
    wait(dist.batch_isend_irecv(sends + [dist.P2POp(dist.irecv, got[rank], rank) for rank in range(n)]))
    assert all(torch.equal(got[rank], ramp(rank * n + me, 400_000, device)) for rank in range(n))


def test_groups_keep_their_messages_apart(device, me, left, right):
    group, got = dist.new_group(), [blank(4, device), blank(4, device)]
    sends = [dist.isend(ramp(me, 4, device), right), dist.isend(-ramp(me, 4, device), right, group)]
    wait([dist.irecv(got[1], left, group), dist.irecv(got[0], left), *sends])
    same(got, [ramp(left, 4, device), -ramp(left, 4, device)])
    dist.destroy_process_group(group)


def test_a_send_goes_on_while_its_rank_is_in_a_collective(device, me, n):
    x, count = ramp(me, LONG, device), torch.ones(1, device=device)
    works = [dist.isend(x, 1)] if me == 0 else []
    if me == 1:
        dist.recv(x, 0)
    dist.all_reduce(count)
    wait(works)
    assert count.item() == n and torch.equal(x, ramp(0 if me < 2 else me, LONG, device))


def fill_the_launch_queue(x):
    for _ in range(3000):
        x += 1


@pytest.mark.only("cuda")
@pytest.mark.parametrize("order", ["send_first", "collective_first"])
@pytest.mark.parametrize("captured", [False, True])
def test_a_send_goes_on_while_cuda_blocks_its_ranks_threads(device, order, captured, me, n):
    x, count = ramp(me, LONG, device), torch.zeros(1, device=device)
    dist.all_reduce(count)

    def step():
        total = dist.all_reduce(count, async_op=True) if me != 1 and order == "collective_first" else None
        works = [dist.isend(x, 1)] if me == 0 else []
        if me == 1:
            dist.recv(x, 0)
        total.wait() if total else dist.all_reduce(count)
        return works

    graph = torch.cuda.CUDAGraph()
    if captured:
        with torch.cuda.graph(graph):
            wait(step())
    for _ in range(2):
        count.fill_(1)
        WORLD.Barrier()
        time.sleep(0.3 * (me == 1))
        works = graph.replay() if captured else step()
        fill_the_launch_queue(count)
        wait(works or [])
        assert count.item() == n + 3000 and torch.equal(x, ramp(0 if me < 2 else me, LONG, device))


def waiting_call(kind, device, right):
    """Returns a call that leaves the stream waiting for the other ranks, and does not block the host."""
    ones = pyshmem.torch.ones(1, 4, 32, 8, device=device)
    if kind == "sum":
        return lambda: shmem.sum_reduce(torch.empty_like(ones), ones)
    if kind == "long sum":  # On a team other than the world, it takes three launches.
        team, long = shmem.TEAM_WORLD.split_strided(), torch.zeros(1 << 20, device=device)
        return lambda: shmem.sum_reduce(long, long, team=team)
    if kind == "barrier":
        return lambda: shmem.barrier_all(stream=torch.cuda.current_stream())
    if kind == "conv":
        weight, sizes = torch.ones(4, 4, 3, 3, device=device), [32] * dist.get_world_size()
        return functools.partial(pyshmem.torch.conv, ones, weight, padding=1, sizes=sizes)
    if kind == "dispatch":
        dispatcher, ids = (
            moe.Dispatcher(8, 1, 128, 8, device=device),
            torch.full((128, 1), right, device=device),
        )
        return functools.partial(dispatcher.dispatch, ones.view(128, 8), ids)
    commands = shmem.CommandBuffer(device=device)
    commands.collective("barrier_all")
    commands.end()
    return commands.submit


@pytest.mark.only("cuda")
@pytest.mark.parametrize("order", ["send_first", "collective_first"])
@pytest.mark.parametrize(
    ("kind", "replayed"),
    [
        *itertools.product(["sum", "long sum", "barrier", "conv", "dispatch"], [False, True]),
        ("commands", False),
    ],
)
def test_a_send_goes_on_during_any_call_that_waits(device, kind, replayed, order, me, right):
    x, count, side = ramp(me, LONG, device), torch.zeros(1, device=device), torch.cuda.Stream()
    call = waiting_call(kind, device, right)
    for _ in range(2):
        call()
    if replayed:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call()
        kept, call = call, graph.replay  # noqa: F841
        call()
    fill_the_launch_queue(count)
    torch.cuda.synchronize()
    WORLD.Barrier()
    if me == 1:
        time.sleep(0.3)
        dist.recv(x, 0)
    if order == "collective_first":
        call()
    with torch.cuda.stream(side):
        works = [dist.isend(x, 1)] if me == 0 else []
    if order == "send_first":
        call()
    fill_the_launch_queue(count)
    wait(works)
    assert count.item() == 6000 and torch.equal(x, ramp(0 if me < 2 else me, LONG, device))


@pytest.mark.only("cuda")
def test_a_graphs_send_goes_on_while_its_rank_is_in_a_collective(device, me, n):
    x, count = ramp(me, LONG, device), torch.ones(1, device=device)
    dist.all_reduce(count)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        works = [dist.isend(x, 1)] if me == 0 else []
        if me == 1:
            dist.recv(x, 0)
        dist.all_reduce(count)
        wait(works)
    graph.replay()
    assert count.item() == n * n and torch.equal(x, ramp(0 if me < 2 else me, LONG, device))


@pytest.mark.only("cuda")
def test_a_pending_message_leaves_a_graph_all_the_sms(device, me, n):
    import cupy

    source = 'extern "C" __global__ void fill(float* x) { atomicAdd(x, 1); }'
    fill = cupy.RawKernel(source, "fill", enable_cooperative_groups=True)
    attributes = cupy.cuda.Device().attributes
    sms = attributes["MultiProcessorCount"]
    room = fill.max_dynamic_shared_size_bytes = attributes["MaxSharedMemoryPerBlockOptin"]
    x, count, blocks = ramp(me, LONG, device), torch.ones(1, device=device), torch.zeros(1, device=device)

    def step():
        dist.all_reduce(count, dist.ReduceOp.MAX)
        stream = cupy.cuda.Stream.from_external(torch.cuda.current_stream())
        if me == 0:
            fill((sms,), (1,), (blocks.data_ptr(),), shared_mem=room, stream=stream)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    works = [dist.irecv(x, 1)] if me == 0 else []
    graph.replay()
    assert blocks.item() == (2 * sms if me == 0 else 0)
    WORLD.Barrier()
    if me == 1:
        dist.send(x, 0)
    wait(works)
    assert torch.equal(x, ramp(1 if me < 2 else me, LONG, device))


def test_a_receive_finishes_unattended(device, me, left, right):
    got, sent = blank(LONG, device), ramp(me, LONG, device)
    wait([dist.isend(sent[:1], right), dist.irecv(got[:1], left)])
    with ahead_of_others():
        receive = dist.irecv(got, left)
        if me == 0:
            with pytest.raises(dist.DistBackendError, match="still pending"):
                receive.wait(datetime.timedelta(milliseconds=20))
            if device == "cuda":
                torch.cuda.synchronize()  # A pending message does not hold up the GPU.
    send = dist.isend(sent, right)
    assert eventually(lambda: receive.is_completed() and send.is_completed())
    assert torch.equal(got, ramp(left, LONG, device))


def test_objects(device, me, n):
    objects = [{"from": me}, "x" * 500_000 * me]
    if me == 1:
        dist.send_object_list(objects, 0, device=torch.device(device))
    if me == 0:
        dist.recv_object_list(objects, 1, device=torch.device(device))
        assert objects == [{"from": 1}, "x" * 500_000]


@pytest.mark.only("cpu")
@pytest.mark.parametrize("size", [3, 200_000])
def test_from_any_source(device, size, me, n):
    if me:
        dist.send(ramp(me, size, device), 0, tag=3)
        return
    got = [blank(size, device) for _ in range(1, n)]
    sources = [dist.recv(tensor, tag=3) for tensor in got]
    assert sorted(sources) == list(range(1, n))
    same(got, [ramp(source, size, device) for source in sources])


@pytest.mark.only("cuda")
def test_the_host_waits_for_nothing(device, me, left, right):
    got, sent = blank(LONG, device), ramp(me, LONG, device)
    wait([dist.isend(sent, right), dist.irecv(got, left)])
    sent += 1
    with ahead_of_others():
        wait([dist.isend(sent, right), dist.irecv(got, left)])
    assert torch.equal(got, ramp(left + 1, LONG, device))


@pytest.mark.only("cuda")
def test_a_receive_on_the_gpu_needs_a_source(device):
    with pytest.raises(ValueError, match="must name its source"):
        dist.recv(blank(1, device))
