"""Calls are ordered with the current streams of PyTorch and of CuPy, both ways."""

import contextlib

import numpy
import pytest

import pyshmem as shmem
from pyshmem import ops
from tests.spmd.helpers import host

pytestmark = [pytest.mark.gpu, pytest.mark.large]
DELAY = 30_000_000  # cycles
COUNT = 1 << 12


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA")
    shmem.device_ctx()
    yield torch
    torch.cuda.synchronize()


@pytest.fixture
def cupy():
    return __import__("cupy")


@pytest.fixture(params=["torch", "cupy", "both"])
def streams(request, torch, cupy):
    """Gives those libraries a stream other than the default one."""

    @contextlib.contextmanager
    def enter():
        torch.cuda.synchronize()
        with contextlib.ExitStack() as scopes:
            if request.param != "cupy":
                scopes.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            if request.param != "torch":
                scopes.enter_context(cupy.cuda.Stream(non_blocking=True))
            yield

    return enter


def delay(torch, cupy, library):
    """Holds up that library's current stream."""
    pointer = cupy.cuda.get_current_stream().ptr
    stream = torch.cuda.ExternalStream(pointer) if pointer else torch.cuda.default_stream()
    with torch.cuda.stream(stream if library == "cupy" else torch.cuda.current_stream()):
        torch.cuda._sleep(DELAY)


def test_a_sum_of_tensors(torch, cupy, streams, me, n):
    g = torch.zeros(COUNT, device="cuda")
    for _ in range(2):  # The first round may wait for kernels to load, which would hide a fault.
        with streams():
            delay(torch, cupy, "torch" if me == 0 else "cupy")
            g.fill_(1)
            shmem.sum_reduce(g, g)
            assert (g * 1).tolist() == [n] * COUNT
            g.zero_()


def test_indices_that_are_late_tensors(torch, cupy, streams, right):
    """A table on the CPU leaves only the tensors within a tuple to choose the stream."""
    values = numpy.arange(12).reshape(3, 4)
    on_host, on_gpu = shmem.array(values), torch.from_dlpack(shmem.array(values, device="cuda"))
    index = torch.zeros(COUNT, dtype=torch.int64, device="cuda")
    for row in (1, 2):
        with streams():
            delay(torch, cupy, "torch")
            index.fill_(row)
            assert (shmem.get_at(on_gpu, index, right) * 1).tolist() == [values[row].tolist()] * COUNT
            delay(torch, cupy, "torch")
            index.fill_(row - 1)
            assert (shmem.get_at(on_host, (index, 2), right) == values[row - 1, 2]).all()


def test_pytorchs_graph_captures_an_access_by_index(torch, right):
    table = torch.from_dlpack(shmem.zeros((8, 5), "float32", device="cuda"))
    index, rows = torch.zeros(3, dtype=torch.int64, device="cuda"), torch.zeros((3, 5), device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        shmem.put_at(table, index, rows, right)
        got = shmem.get_at(table, index, right)
    for first in (1, 4):
        index.copy_(torch.arange(first, first + 3))
        rows.copy_(index[:, None].expand(3, 5))
        graph.replay()
        assert torch.equal(got, rows)


@pytest.mark.parametrize("reader", ["torch", "cupy"])
@pytest.mark.parametrize("writer", ["torch", "cupy"])
def test_either_library_writes_and_either_reads(torch, cupy, streams, me, n, writer, reader):
    a = shmem.zeros(COUNT, "float32", device="cuda")
    views = {"cupy": a, "torch": torch.from_dlpack(a)}
    for value in (1, 2):
        with streams():
            # One PE's source is late, and so is the result on the others.
            if me == 0:
                delay(torch, cupy, writer)
            views[writer][...] = value
            shmem.sum_reduce(a, a)
            assert (views[reader] * 1).tolist() == [value * n] * COUNT


def test_a_tensor_as_an_atomics_value(torch, cupy, streams, right):
    a, value = shmem.zeros(1, "int64", device="cuda"), torch.zeros(1, dtype=torch.int64, device="cuda")
    for number in (1, 2):
        with streams():
            delay(torch, cupy, "torch")
            value.fill_(number)
            shmem.atomic_set(a, value[0], right)
            shmem.barrier_all()
            assert a.get()[0] == number
            shmem.barrier_all()


def test_a_get_and_a_reused_source(torch, cupy, streams, left, me, right):
    a, source = shmem.zeros(COUNT, "float32", device="cuda"), torch.zeros(COUNT, device="cuda")
    for value in (1, 2):
        with streams():
            delay(torch, cupy, "cupy")
            source.fill_(me + value)
            shmem.put(a, source, right)
            source.fill_(-1)
            shmem.barrier_all()
            delay(torch, cupy, "cupy")
            shmem.get(source, a, me)
            assert (source * 1).tolist() == [left + value] * COUNT
            shmem.barrier_all()


def test_calls_with_no_operand_cover_pytorchs_work(torch, cupy, streams, me, right):
    a = shmem.zeros(COUNT, "float32", device="cuda")
    view, seen = torch.from_dlpack(a), numpy.empty(COUNT, "float32")
    for value in (1, 2):
        with streams():
            if me % 2:
                delay(torch, cupy, "torch")
            view.fill_(value)
            shmem.barrier_all()
            shmem.get(seen, a, right)
            assert (seen == value).all()
            shmem.barrier_all()


def test_a_kept_sharded_array_and_a_command_buffer(torch, cupy, streams, me, n):
    part, whole = torch.zeros(8, device="cuda"), torch.zeros(8 * n, device="cuda")
    x, commands = ops.from_local(part), shmem.CommandBuffer(device="cuda")
    commands.collective("fcollect", whole, part)
    commands.end()
    for value, gather in enumerate([lambda: x.gather(out=whole), commands.submit] * 2):
        with streams():
            if me == 0:
                delay(torch, cupy, "torch")
            part.fill_(value)
            gather()
            assert (whole * 1).tolist() == [value] * 8 * n


def test_a_dropped_operand_is_not_given_to_another_stream(torch, cupy, n):
    total, side = torch.zeros(COUNT, device="cuda"), torch.cuda.Stream()
    for _ in range(2):
        source = torch.ones(2 * COUNT, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            delay(torch, cupy, "torch")
            shmem.sum_reduce(total, source[::2])
        del source
        successor = torch.full((2 * COUNT,), 7.0, device="cuda")
        torch.cuda.synchronize()
        assert total.tolist() == [n] * COUNT and successor[0] == 7


def test_private_tensors_on_a_side_stream_leave_the_default_one_free(torch, n):
    g, gate = torch.ones(COUNT, device="cuda"), shmem.zeros(1, "int64", device="cuda")
    side, opened = torch.cuda.Stream(), torch.from_dlpack(gate)
    opened.fill_(0)
    shmem.barrier_all()
    shmem.wait_until(gate, "==", 1, stream=side)
    with torch.cuda.stream(side):
        shmem.sum_reduce(g, g)
    opened.fill_(1)
    side.synchronize()
    shmem.quiet()
    assert g[0] == n


def test_a_cupy_stream_can_end_the_default_streams_wait(torch, cupy, right):
    inbox, signal = shmem.zeros(1, "int64", device="cuda"), shmem.new_signal(device="cuda")
    shmem.wait_until(signal, "==", 1, stream=cupy.cuda.Stream.null)
    with cupy.cuda.Stream(non_blocking=True):
        shmem.device_ctx()
        shmem.put_signal(inbox, 5, right, signal, 1, shmem.SIGNAL_SET)
    assert inbox.get()[0] == 5


def test_two_side_streams_do_not_wait_for_each_other(torch, me, left, right):
    inbox, copy = (shmem.zeros(4, "int64", device="cuda") for _ in range(2))
    signal, (receiving, sending) = shmem.new_signal(device="cuda"), (torch.cuda.Stream() for _ in range(2))
    shmem.wait_until(signal, "==", 1, stream=receiving)
    with torch.cuda.stream(receiving):
        shmem.get(copy, inbox, me)
    with torch.cuda.stream(sending):
        shmem.put_signal(inbox, me + 1, right, signal, 1, shmem.SIGNAL_SET)
    assert host(copy).tolist() == [left + 1] * 4


def test_pytorch_captures_calls(torch, me, n, right):
    g, strided = torch.ones(COUNT, device="cuda"), torch.ones(COUNT, 2, device="cuda")[:, 0]
    rows, weight = torch.ones(4, 8, device="cuda"), torch.ones(8, 8, device="cuda")
    a, x, out = shmem.zeros(COUNT, "float32", device="cuda"), ops.from_local(rows), rows.repeat(n, 1)

    def step():
        shmem.sum_reduce(g, g)
        shmem.sum_reduce(strided, g * 2)
        shmem.put(a, strided, right)
        shmem.barrier_all(stream=torch.cuda.current_stream())
        rows.copy_(g[:8])
        ops.linear(x, weight).gather(out=out)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for value in (1, 2, 3):
        g.fill_(value)
        graph.replay()
        assert (g == value * n).all() and (out == 8 * value * n).all() and (a == 2 * value * n * n).all()
        shmem.barrier_all()
