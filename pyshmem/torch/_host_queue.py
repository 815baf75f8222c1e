"""The order of a group's collectives on the CPU, and the thread that runs the asynchronous ones."""

import collections
import queue
import threading
from collections.abc import Callable

import torch

from pyshmem._runtime.backlog import Backlog
from pyshmem.torch._work import HostWork, Timeout


class HostQueue:
    """Runs collectives one at a time, in the order of their calls, on whichever thread holds the turn.

    A future's callback may make collectives and wait for them, as DDP's hooks do. Those run at once. They
    then come straight after the call that they follow on every rank, however far ahead its program is.
    """

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._pending: collections.deque[tuple[Callable[[], None], HostWork]] = collections.deque()
        self._pending_lock = threading.Lock()
        self._turn = threading.RLock()
        self._runner: int | None = None  # the thread that is running a pending call, or its callbacks
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends the worker.
        self._worker: threading.Thread | None = None

    def run(self, collective: Callable[[], object]) -> None:
        """Runs the collective on this thread, after the pending ones."""
        with self._turn:
            while self._pending and self._runner is None:
                self._run_next()
            collective()

    def drain(self) -> None:
        if self._pending:
            self.run(lambda: None)

    def submit(self, collective: Callable[[], None], results: list[torch.Tensor], slot: int) -> HostWork:
        """`slot` is the team's. The program's own calls on that team wait for this one."""
        work = HostWork(results, self._drive)
        if self._runner == threading.get_ident():
            collective()
            work.finish()
            return work
        with self._pending_lock:
            if self._worker is None:
                self._worker = threading.Thread(target=self._serve, name="pyshmem-collectives", daemon=True)
                self._worker.start()
            self._pending.append((collective, work))
            self._backlog.add(self.drain, frozenset([slot]), self._worker)
        self._wake.put(True)
        return work

    def close(self) -> None:
        self.drain()
        if worker := self._worker:
            self._worker = None
            self._wake.put(False)
            worker.join()

    def _serve(self) -> None:
        while self._wake.get():
            with self._turn:
                if self._pending:
                    self._run_next()

    def _drive(self, work: HostWork, timeout: Timeout) -> None:
        # Waiting for the turn could mean waiting for a later call, which may need this thread to go on.
        if not timeout and self._turn.acquire(blocking=False):
            try:
                while self._pending and self._runner is None and not work.is_completed():
                    self._run_next()
            finally:
                self._turn.release()

    def _run_next(self) -> None:
        collective, work = self._pending[0]
        self._runner = threading.get_ident()
        try:
            collective()
        except BaseException as error:
            work.finish(error)
            if not isinstance(error, Exception):
                raise
        else:
            work.finish()
        finally:
            self._runner = None
            with self._pending_lock:
                self._pending.popleft()
                if not self._pending:
                    self._backlog.discard(self.drain)
