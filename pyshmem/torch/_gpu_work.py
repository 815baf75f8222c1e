"""Waiting for the backend's calls on the GPU."""

import functools
import time
from collections.abc import Callable

import torch

from pyshmem._runtime.job import current_job
from pyshmem.torch._eager import eager_overrides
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
        current_stream(self._stream.device_index).wait_event(self._done)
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


def current_stream(ordinal: int) -> torch.cuda.Stream:
    """PyTorch's own function takes as long as a launch."""
    return _stream(*torch._C._cuda_getCurrentStream(ordinal))


@functools.lru_cache(maxsize=256)
def _stream(number: int, ordinal: int, device_type: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=number, device_index=ordinal, device_type=device_type)


def is_capturing(stream: torch.cuda.Stream) -> bool:
    from cupy.cuda import runtime

    return bool(stream.cuda_stream and runtime.streamIsCapturing(stream.cuda_stream))
