"""The handles that a process group's calls return."""

import datetime
import functools
import threading

import torch
import torch.distributed as dist

from pyshmem.torch._callback_threads import CallbackThreads
from pyshmem.torch._eager import eager_overrides
from pyshmem.torch._futures import Future

Timeout = datetime.timedelta | None  # PyTorch passes zero for no limit.


def timed_out(timeout: Timeout) -> Exception:
    """The error of a `wait` with a timeout of its own. The call goes on, and so does the job."""
    error: Exception = dist.DistBackendError(
        f"the call was not complete after {timeout}; it is still pending"
    )
    return error


@eager_overrides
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


@eager_overrides
class HostWork(Work):
    """A call on the CPU, which some thread will `finish`."""

    _future_lock = threading.Lock()

    def __init__(self, results: list[torch.Tensor], threads: CallbackThreads) -> None:
        super().__init__(results)
        self._threads = threads
        self._finished = threading.Event()
        self._error: BaseException | None = None
        self._future: Future | None = None

    def finish(self, error: BaseException | None = None) -> None:
        with self._future_lock:
            self._error, future = error, self._future
            self._finished.set()
        if future:
            self._threads.run(functools.partial(future.settle, self._results, error))

    def wait(self, timeout: Timeout = None) -> bool:
        if not self._finished.is_set():
            self._drive(timeout)
            if not self._finished.wait(timeout.total_seconds() if timeout else None):
                raise timed_out(timeout)
        if self._future:
            self._future.settled.wait()
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return (self._future.settled if self._future else self._finished).is_set()

    def exception(self) -> BaseException | None:
        return self._error

    def get_future(self) -> torch.futures.Future:
        with self._future_lock:
            if not self._future:
                future = self._new_future()
                if self._finished.is_set():
                    future.settle(self._results, self._error)
                self._future = future
        return self._future

    def _drive(self, timeout: Timeout) -> None:
        """Lets a thread that waits do the work itself, which spares it a switch of threads."""
        raise NotImplementedError

    def _new_future(self) -> Future:
        raise NotImplementedError
