"""The streams on which a group's collectives run on the GPU."""

from collections.abc import Callable

import torch

from pyshmem.torch._gpu_work import GpuWork, current_stream, is_capturing
from pyshmem.torch._operands import Operands
from pyshmem.torch._work import Work


class GpuQueue:
    """Runs a synchronous call on the current stream, and an asynchronous one on the group's own."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._ordinal = device, device.index
        # With priority, a collective's blocks do not queue behind those of the computation that it overlaps.
        self._own = torch.cuda.Stream(device, priority=-1)
        self._last = current_stream(device.index)  # the stream of the latest call
        self._last_pointer = self._last.cuda_stream

    def run(self, collective: Callable[[], None]) -> None:
        if torch._C._cuda_getCurrentRawStream(self._ordinal) != self._last_pointer:
            self._change_stream()
        collective()

    def submit(self, collective: Callable[[], None], operands: Operands, results: list[torch.Tensor]) -> Work:
        caller = current_stream(self._ordinal)
        self._own.wait_stream(caller)
        operands.record_stream(self._own)
        with torch.cuda.device(self._ordinal):  # `torch.cuda.stream` would take as long as the collective.
            torch.cuda.set_stream(self._own)
            try:
                self.run(collective)
            finally:
                torch.cuda.set_stream(caller)
        return GpuWork(results, self._own)

    def event(self) -> torch.cuda.Event:
        """Returns one that follows the group's calls so far."""
        return self._last.record_event()

    def close(self) -> None:
        self._last.synchronize()

    def _change_stream(self) -> None:
        """A team's kernels must not overlap. The core sees to that, except between the streams of a graph."""
        stream = current_stream(self._ordinal)
        if is_capturing(stream) and is_capturing(self._last):
            stream.wait_stream(self._last)
        self._last, self._last_pointer = stream, stream.cuda_stream
