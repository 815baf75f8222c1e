"""The futures of calls on the CPU."""

import logging
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch

from pyshmem.torch._callback_threads import CallbackThreads, Task
from pyshmem.torch._eager import eager_overrides
from pyshmem.torch._turns import Turn, running_callback


class Schedule(Protocol):
    """What orders a call with the calls of its callbacks."""

    def reserve(self, needs: Turn | None) -> Turn: ...
    def release(self, reservation: Turn) -> None: ...
    def give_way(self, awaited: Turn | None) -> None: ...


@eager_overrides
class Future(torch.futures.Future):  # type: ignore[misc]
    """It tells its schedule when a callback is attached, and when one waits."""

    def __init__(self, threads: CallbackThreads, schedule: Schedule | None, turn: Turn | None) -> None:
        super().__init__()
        self._threads, self._schedule, self._turn = threads, schedule, turn
        self._lock, self.settled = threading.Lock(), threading.Event()
        self._callbacks: list[Task] = []
        super().add_done_callback(self._start_callbacks)  # ahead of those from C++, which may block

    def settle(self, value: Any, error: BaseException | None) -> None:
        """Completes the future. Callbacks that C++ has attached, as for `collect_all`, run on this thread."""
        if error:
            value = _Failure(error)
            self._set_unwrap_func(_Failure.throw)
        self.set_result(value)

    def wait(self) -> Any:
        if self._schedule:
            self._schedule.give_way(self._turn)
        self.settled.wait()  # Unlike PyTorch's wait, this one heeds Ctrl-C.
        return super().wait()

    def then(self, callback: Callable[["Future"], Any]) -> "Future":
        schedule = self._schedule
        reservation = schedule.reserve(self._turn) if schedule else None
        result = Future(self._threads, schedule, reservation)

        def run() -> None:
            value, error = None, None
            try:
                with running_callback(reservation):
                    value = callback(self)
            except BaseException as raised:
                # Without this frame, finalize sees that the program has not caught the error.
                error = raised.with_traceback(raised.__traceback__ and raised.__traceback__.tb_next)
            if schedule and reservation:
                schedule.release(reservation)
            result.settle(value, error)

        with self._lock:
            if not self.done():
                self._callbacks.append(run)
                return result
        run()
        return result

    def add_done_callback(self, callback: Callable[["Future"], None]) -> None:
        def logging_errors(future: Future) -> None:
            try:
                callback(future)
            except Exception:
                logging.getLogger("pyshmem.torch").exception("A future's callback failed")

        self.then(logging_errors)

    def _start_callbacks(self, _: object) -> None:
        with self._lock:
            callbacks, self._callbacks = self._callbacks, []
        self.settled.set()
        for callback in callbacks:
            self._threads.run(callback)


class _Failure:
    """The value of a future that has failed. Python cannot give a future an error that C++ would see.

    DDP's C++ instead casts a value to a tensor, with an error that shows it, or pickles it to find tensors.
    """

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __repr__(self) -> str:
        return f"{type(self._error).__name__}: {self._error}"

    def throw(self) -> NoReturn:
        if not isinstance(self._error, Exception):
            raise self._error
        raise RuntimeError(repr(self)) from self._error

    __reduce__ = throw
