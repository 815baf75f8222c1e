"""Events on a GPU's streams become host times. The GPU is a model, with a clock of its own that drifts."""

import contextlib
from types import SimpleNamespace

import numpy
import pytest

from pyshmem._trace import streams

LATENCY, US = 5_000, 1000
ON_GPU = (SimpleNamespace(device="cuda"),)


class Gpu:
    """As much of `cupy.cuda` as is used. It has no call that waits."""

    def __init__(self, drift):
        self.now, self.busy_until, self.capturing, self.times, self.dropped = 10**15, 0, False, {}, 0
        self._drift, self.runtime, self.CUDARuntimeError = drift, self, OSError

    def Device(self, ordinal):
        return contextlib.nullcontext()

    def Stream(self, non_blocking):
        return SimpleNamespace(ptr=2)

    def get_current_stream(self, ordinal):
        return SimpleNamespace(ptr=1)

    def streamIsCapturing(self, stream):
        return self.capturing

    def Event(gpu):
        class Event:
            ptr = property(lambda self: self)

            @property
            def done(self):
                assert not gpu.capturing
                return self.at <= gpu.now

        return Event()

    def eventRecord(self, event, stream):
        assert not self.capturing
        event.at = max(self.now + LATENCY, self.busy_until * (stream == 1))

    def get_elapsed_time(self, start, end):
        assert start.done and end.done
        return float(numpy.float32((end.at - start.at) * (1 + self._drift) / 1e6))

    def work(self, ns):
        begin = max(self.now + LATENCY, self.busy_until)
        self.busy_until = begin + ns
        return begin, self.busy_until

    # The journal.

    def add_stream_time(self, call, track, begin, end):
        self.times[call] = begin, end

    def drop(self):
        self.dropped += 1


@pytest.fixture(params=[-3e-5, 3e-5])
def gpu(request, monkeypatch):
    gpu = Gpu(request.param)
    monkeypatch.setattr(streams, "time", SimpleNamespace(monotonic_ns=lambda: gpu.now))
    gpu.streams = streams.Streams(gpu, 0, gpu, len)
    return gpu


def test_times_hold_for_an_hour_on_a_stream_that_is_never_idle(gpu):
    truth = {}
    for call in range(1, 4000):
        gpu.work(1_500_000_000 if call == 1 else 899_000_000)
        with gpu.streams.timing(call, "thread", ON_GPU, {}):
            truth[call] = gpu.work(1_000_000)
        gpu.now += 900_000_000
    gpu.now = gpu.busy_until
    gpu.streams.finish()
    assert gpu.times.keys() == truth.keys() and not gpu.dropped
    assert numpy.abs(numpy.array([*gpu.times.values()]) - [*truth.values()]).max() < 300 * US


def test_a_capture_and_a_call_on_the_cpu_get_no_events(gpu):
    gpu.work(10**9)
    for call, args, gpu.capturing in ((1, ON_GPU, False), (2, ON_GPU, True), (3, (numpy.ones(1), 0), False)):
        with gpu.streams.timing(call, "thread", args, {}):
            pass
    gpu.now = gpu.busy_until
    gpu.streams.finish()
    assert list(gpu.times) == [1]


def test_a_stuck_stream_holds_a_bounded_number_of_events(gpu):
    gpu.work(10**12)
    for call in range(1, 5001):
        with gpu.streams.timing(call, "thread", ON_GPU, {}):
            pass
    assert gpu.dropped == 5000 - 4096
    gpu.streams.finish()
    assert gpu.dropped == 5000 and not gpu.times
