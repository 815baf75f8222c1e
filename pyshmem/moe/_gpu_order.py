"""The order of dispatchers' kernels on a PE's GPU.

A kernel may take all of the PE's share of the GPU, and waits for its peers. Two that ran at once could start
in different orders on two PEs, and hold each other up. The world's collectives are as large, and never give
their SMs up. So the kernels take turns with those and with each other, whatever their streams and teams.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy

from pyshmem import _core
from pyshmem._api.teams import TEAM_WORLD
from pyshmem._base.streams import only_stream
from pyshmem._runtime.job import JobLocal, current_job

Launch = Callable[[], None]


class Background(NamedTuple):
    """Kernels that are not on their caller's stream."""

    caller: Any
    done: Any
    in_use: object  # An allocator would give this memory to the caller's next kernel.


class KernelOrder:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The priority puts these kernels ahead of the arithmetic that they overlap.
        self._background = cupy.cuda.Stream(non_blocking=True, priority=-1)
        self._unfinished: list[Background] = []

    def launch(self, launches: Sequence[Launch]) -> None:
        """Launches on the current stream."""
        with self._lock:
            _launch_in_turn(launches)

    def launch_in_background(self, launches: Sequence[Launch], in_use: object) -> Background:
        caller, stream = cupy.cuda.get_current_stream(), self._background
        with self._lock:
            stream.wait_event(_record(caller))
            with only_stream(stream):
                _launch_in_turn(launches)
            work = Background(caller, _record(stream), in_use)
            if not _is_captured(caller):  # The program may never finish it.
                self._unfinished = [*(other for other in self._unfinished if not other.done.done), work]
                current_job().backlog.add(self._drain, frozenset(), threading.Thread())
        return work

    def finish(self, work: Background) -> None:
        current = cupy.cuda.get_current_stream()
        for stream in {current.ptr: current, work.caller.ptr: work.caller}.values():
            stream.wait_event(work.done)
        with self._lock:
            self._unfinished = [other for other in self._unfinished if other is not work]
            if not self._unfinished:
                current_job().backlog.discard(self._drain)

    def _drain(self) -> None:
        """Memory that is freed, or a job that ends, must first be done with."""
        with self._background:
            current_job().runtime.synchronize("a dispatcher's pending call")


def _launch_in_turn(launches: Sequence[Launch]) -> None:
    _core.follow_team(TEAM_WORLD)
    for launch in launches:
        _core.launch_attended(cupy.cuda.get_current_stream().ptr, launch)


def _record(stream: Any) -> Any:
    return stream.record(cupy.cuda.Event(disable_timing=True))


def _is_captured(stream: Any) -> bool:
    return bool(stream.ptr and stream.is_capturing())


kernel_order = JobLocal(lambda _: KernelOrder())
