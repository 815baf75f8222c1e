"""Host calls on GPU arrays follow CuPy's current stream."""

import numpy
import pytest
from numpy.testing import assert_array_equal

import pyshmem as shmem
from tests.spmd.helpers import kernel

pytestmark = pytest.mark.gpu
SLOW = 40_000_000  # cycles


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def stream(cupy):
    return cupy.cuda.Stream(non_blocking=True)


def slow_fill(array, value, cycles=SLOW):
    kernel("calls.cu", "slow_fill")((1,), (256,), (array, array.size, value, cycles))


def test_a_put_follows_a_slow_kernel_on_its_stream(cupy, stream, me, left, right):
    a, source = shmem.zeros(10_000, "int64", device="cuda"), cupy.zeros(10_000, "int64")
    shmem.quiet()
    with stream:
        slow_fill(source, me + 1)
        shmem.put(a, source, right)
    shmem.barrier_all()
    assert_array_equal(a.get(), left + 1)


def test_calls_return_while_their_stream_is_held(cupy, stream, me, left, right):
    a, local = shmem.zeros(100, "int64", device="cuda"), cupy.full(100, me + 1, "int64")
    go, signal = shmem.new_signal(device="cuda"), shmem.new_signal(device="cuda")
    shmem.wait_until(go, ">=", 1, stream=stream)
    with stream:
        shmem.put_signal(a, local, right, signal, 1, shmem.SIGNAL_ADD)
        shmem.fence()
        shmem.atomic_add(a[:1], 10, right)
        shmem.get(local, a, right)
    shmem.quiet(stream=stream)
    assert not stream.done
    go.set(numpy.ones(1, "uint64"))
    shmem.barrier_all()
    assert list(a.get()[:2]) == [left + 11, left + 1] and list(local.get()[:2]) == [me + 11, me + 1]


def test_a_fence_orders_the_two_heaps_and_other_streams(cupy, stream, me, left, right):
    a, source = shmem.zeros(1000, "int64", device="cuda"), cupy.zeros(1000, "int64")
    flags = [shmem.zeros(1, "int64"), shmem.zeros(1, "int64", device="cuda")]
    for value, flag in enumerate(flags, 1):
        with stream:
            slow_fill(source, value)
            shmem.put(a, source, right)
        shmem.fence()
        shmem.put(flag, 1, right)
        shmem.wait_until(flag, "==", 1)
        assert_array_equal(a.get(), value)
        shmem.barrier_all()


def test_stream_barriers(cupy, stream, me, n):
    words, seen = shmem.zeros(2, "int64", device="cuda"), cupy.zeros(100, "int64")
    shmem.quiet()
    with stream:
        for i in range(100):
            shmem.put(words[i % 2 : i % 2 + 1], i + 1, (me + i) % n)
            shmem.barrier_all(stream=stream)
            shmem.get(seen[i : i + 1], words[i % 2 : i % 2 + 1], me)
    shmem.quiet()
    assert_array_equal(seen.get(), numpy.arange(1, 101))


def test_a_graph_replays(cupy, stream, me, n, right):
    inbox, token = shmem.zeros(3000, "int64", device="cuda"), cupy.full(3000, me, "int64")
    count = shmem.new_signal(device="cuda")
    shmem.quiet()
    with stream:
        stream.begin_capture()
        shmem.put_signal(inbox, token, right, count, 1, shmem.SIGNAL_ADD)
        shmem.barrier_all(stream=stream)
        shmem.get(token, inbox, me)
        shmem.barrier_all(stream=stream)
        with pytest.raises(RuntimeError, match="graph"):
            shmem.quiet()
        graph = stream.end_capture()
        for _ in range(31):
            graph.launch()
        assert shmem.signal_fetch(count) == 31
        assert_array_equal(token.get(), (me - 31) % n)


def test_a_stream_quiet_holds_up_no_other_stream(cupy, stream, me, left, right):
    a, go = shmem.zeros(1, "int64", device="cuda"), shmem.new_signal(device="cuda")
    on_cpu = shmem.zeros(1, "int64")
    shmem.wait_until(go, ">=", 1, stream=stream)
    with stream:
        shmem.put(a, me + 1, right)
    shmem.quiet(stream=stream)
    shmem.put(on_cpu, me + 1, right)
    shmem.atomic_set(go, 1, right)
    shmem.barrier_all()
    assert a.get()[0] == on_cpu[0] == left + 1


def test_a_graph_keeps_its_temporaries(cupy, stream, me):
    a = shmem.array(numpy.arange(1000), device="cuda")
    with stream:
        shmem.put(a[1:], a[:-1], me)
        stream.begin_capture()
        shmem.put(a[1:], a[:-1], me)
        with pytest.raises(RuntimeError, match="host array"):
            shmem.put(a, numpy.arange(1000), me)
        graph = stream.end_capture()
        others = [cupy.zeros(999, "int64") for _ in range(4)]
        graph.launch()
        graph.launch()
        assert_array_equal(a.get(), numpy.maximum(numpy.arange(1000) - 3, 0))
        assert not any(other.get().any() for other in others)


@pytest.mark.gpu
def test_a_graph_keeps_a_teams_collectives_on_two_streams_in_order(me, n):
    import cupy

    sources = [cupy.full(70_000, me + step, "int64") for step in range(6)]
    targets, streams = [*map(cupy.zeros_like, sources)], [cupy.cuda.Stream(non_blocking=True) for _ in "ab"]
    shmem.sum_reduce(targets[0], sources[0])
    shmem.barrier_all()
    streams[0].begin_capture()
    streams[1].wait_event(streams[0].record())
    for step, operands in enumerate(zip(targets, sources, strict=True)):
        with streams[step % 2]:
            shmem.sum_reduce(*operands)
    streams[0].wait_event(streams[1].record())
    graph = streams[0].end_capture()
    for _ in range(5):
        graph.launch(streams[0])
    streams[0].synchronize()
    assert [set(each.tolist()) for each in targets] == [{sum(range(s, s + n))} for s in range(6)]
