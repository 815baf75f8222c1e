"""The handles that a process group's calls return."""

import datetime
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

Timeout = datetime.timedelta | None  # PyTorch passes zero for no limit.
Drive = Callable[[Any, Timeout], None]  # takes a HostWork


def timed_out(timeout: Timeout) -> Exception:
    """The error of a `wait` with a timeout of its own. The call goes on, and so does the job."""
    error: Exception = dist.DistBackendError(
        f"the call was not complete after {timeout}; it is still pending"
    )
    return error


class Work(dist.Work):  # type: ignore[misc]
    """A call that is complete or, on the GPU, that the current stream already follows."""

    def __init__(self, results: list[torch.Tensor]) -> None:
        dist.Work.__init__(self)
        self._results = results

    def wait(self, timeout: Timeout = None) -> bool:
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return None

    def result(self) -> list[torch.Tensor]:
        return self._results

    def get_future(self) -> torch.futures.Future:
        """A future that knows its devices makes the streams that wait for it follow the current one."""
        future = torch.futures.Future(devices=list({t.device for t in self._results if t.is_cuda}))
        future.set_result(self._results)
        return future


class HostWork(Work):
    """A call on the CPU, which some thread will `finish`."""

    _future_lock = threading.Lock()

    def __init__(self, results: list[torch.Tensor], drive: Drive) -> None:
        """`drive` lets a thread that waits do the work itself, which spares it a switch of threads."""
        super().__init__(results)
        self._drive = drive
        self._finished = threading.Event()
        self._error: BaseException | None = None
        self._futures: list[torch.futures.Future] = []

    def finish(self, error: BaseException | None = None) -> None:
        with self._future_lock:
            self._error = error
            self._finished.set()
            futures, self._futures = self._futures, []
        for future in futures:
            future.set_result(None)

    def wait(self, timeout: Timeout = None) -> bool:
        if not self._finished.is_set():
            self._drive(self, timeout)
            if not self._finished.wait(timeout.total_seconds() if timeout else None):
                raise timed_out(timeout)
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._finished.is_set()

    def exception(self) -> BaseException | None:
        return self._error

    def get_future(self) -> torch.futures.Future:
        # C++ callers such as DDP would take `set_exception`'s error for a result. They do see a callback's.
        finished = torch.futures.Future()
        future = finished.then(self._outcome)
        with self._future_lock:
            if not self._finished.is_set():
                self._futures.append(finished)
                return future
        finished.set_result(None)
        return future

    def _outcome(self, _: object) -> list[torch.Tensor]:
        self.wait()
        return self._results
