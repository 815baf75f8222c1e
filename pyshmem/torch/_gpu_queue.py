"""The streams on which a group's collectives run on the GPU."""

import time
from collections.abc import Callable

import torch

from pyshmem._runtime.job import current_job
from pyshmem.torch._eager import eager_overrides
from pyshmem.torch._operands import Operands
from pyshmem.torch._work import Timeout, Work, timed_out

_POLL_SECONDS = 1e-4


@eager_overrides
class GpuWork(Work):
    """A call on a stream of the backend's. Waiting makes the current stream follow it."""

    def __init__(self, results: list[torch.Tensor], stream: torch.cuda.Stream) -> None:
        super().__init__(results)
        self._stream, self._done = stream, stream.record_event()

    def wait(self, timeout: Timeout = None) -> bool:
        block_until(self.is_completed, timeout)
        torch.cuda.current_stream(self._stream.device).wait_event(self._done)
        return True

    def is_completed(self) -> bool:
        done: bool = self._done.query()
        current_job().runtime.check()  # A kernel that has failed is done too.
        return done

    def get_future(self) -> torch.futures.Future:
        with torch.cuda.stream(self._stream):
            return super().get_future()


def block_until(is_completed: Callable[[], bool], timeout: Timeout) -> None:
    """As with NCCL, a wait on the GPU blocks the host only if it has a timeout."""
    if timeout:
        deadline = time.monotonic() + timeout.total_seconds()
        while not is_completed():
            if time.monotonic() > deadline:
                raise timed_out(timeout)
            time.sleep(_POLL_SECONDS)


def is_capturing(stream: torch.cuda.Stream) -> bool:
    from cupy.cuda import runtime

    return bool(stream.cuda_stream and runtime.streamIsCapturing(stream.cuda_stream))


class GpuQueue:
    """Runs a synchronous call on the current stream, and an asynchronous one on the group's own."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._ordinal = device, device.index
        # With priority, a collective's blocks do not queue behind those of the computation that it overlaps.
        self._own = torch.cuda.Stream(device, priority=-1)
        self._last = torch.cuda.current_stream(device)  # the stream of the latest call
        self._last_pointer = self._last.cuda_stream

    def run(self, collective: Callable[[], None]) -> None:
        if torch._C._cuda_getCurrentRawStream(self._ordinal) != self._last_pointer:
            self._change_stream()
        collective()

    def submit(self, collective: Callable[[], None], operands: Operands, results: list[torch.Tensor]) -> Work:
        self._own.wait_stream(torch.cuda.current_stream(self.device))
        operands.record_stream(self._own)
        with torch.cuda.stream(self._own):
            self.run(collective)
        return GpuWork(results, self._own)

    def events(self) -> list[torch.cuda.Event]:
        """Returns events that follow the group's calls so far, and the current stream's work."""
        return [stream.record_event() for stream in {self._last, torch.cuda.current_stream(self.device)}]

    def close(self) -> None:
        self._last.synchronize()

    def _change_stream(self) -> None:
        """A team's kernels must not overlap. The core sees to that, except between the streams of a graph."""
        stream = torch.cuda.current_stream(self.device)
        if is_capturing(stream) and is_capturing(self._last):
            stream.wait_stream(self._last)
        self._last, self._last_pointer = stream, stream.cuda_stream
