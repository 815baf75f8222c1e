"""Runs a group's collectives on the CPU, in their order. A thread of its own runs the asynchronous ones."""

import functools
import queue
import threading
import time
from collections.abc import Callable

import torch

from pyshmem import _core
from pyshmem._runtime.backlog import Backlog
from pyshmem.torch._callback_threads import CallbackThreads
from pyshmem.torch._futures import Future
from pyshmem.torch._turns import Order, Turn, in_callback
from pyshmem.torch._work import HostWork, Timeout

_PATIENCE_SECONDS, _POLL_SECONDS = 1, 2e-3  # for a callback that holds up calls


class _Collective(HostWork):
    def __init__(self, results: list[torch.Tensor], owner: "HostQueue", turn: Turn) -> None:
        super().__init__(results, owner.threads)
        self._owner, self._turn = owner, turn

    def _drive(self, timeout: Timeout) -> None:
        self._owner.drive(self._turn, timeout)

    def _new_future(self) -> Future:
        return Future(self._threads, self._owner, self._turn)


class HostQueue:
    """Runs collectives one at a time, on whichever thread is free to."""

    def __init__(self, backlog: Backlog, threads: CallbackThreads, slot: int) -> None:
        self.slot = slot  # the team's. The program's own calls on that team wait for the pending ones.
        self._backlog, self.threads = backlog, threads
        self._order, self._order_lock = Order(), threading.Lock()
        self._running = threading.Lock()
        self._runner: int | None = None  # the thread that is in a collective
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()  # False ends the worker.
        self._worker: threading.Thread | None = None

    def run(self, collective: Callable[[], object]) -> None:
        """Runs the collective after the pending ones, and waits for it."""
        if self._runner == threading.get_ident():  # The core drains the queue within each collective.
            collective()
            return
        with self._running:
            if self._order.is_clear():
                return self._run(collective)
        self.submit(collective, []).wait()

    def drain(self) -> None:
        """Waits for what a new call would follow."""
        if self._order.turns:
            self.run(lambda: None)

    def submit(self, collective: Callable[[], object], results: list[torch.Tensor]) -> HostWork:
        turn = Turn()
        work = _Collective(results, self, turn)
        turn.call = functools.partial(self._take_turn, turn, collective, work)
        with self._order_lock:
            if self._worker is None:
                self._worker = threading.Thread(target=self._serve, name="pyshmem-collectives", daemon=True)
                self._worker.start()
            self._add(turn)
        self._wake.put(True)
        return work

    def drive(self, turn: Turn, timeout: Timeout) -> None:
        self.give_way(turn)
        # Waiting for the lock could mean waiting for a later call, which may need this thread to go on.
        if not timeout and self._running.acquire(blocking=False):
            try:
                while turn.order and self._run_first():
                    pass
            finally:
                self._running.release()

    def close(self) -> None:
        try:
            self.drain()
        finally:
            if worker := self._worker:
                self._worker = None
                self._wake.put(False)
                worker.join()

    # ---- For futures

    def reserve(self, needs: Turn | None) -> Turn:
        self.give_way(needs)
        with self._order_lock:
            self._add(reservation := Turn(needs=needs))
        return reservation

    def release(self, reservation: Turn) -> None:
        self._remove(reservation)
        if self._order.turns:
            self._wake.put(True)

    def give_way(self, awaited: Turn | None) -> None:
        if in_callback():
            with self._order_lock:
                if self._order.give_way(awaited):
                    self._wake.put(True)

    # ---- Running

    def _serve(self) -> None:
        while True:
            try:
                if not self._wake.get(timeout=_PATIENCE_SECONDS if self._order.turns else None):
                    return
            except queue.Empty:
                self._await_callback()
            while self._order.turns:
                with self._running:
                    if not self._run_first():
                        break

    def _await_callback(self) -> None:
        """Makes the calls behind a slow callback subject to the timeout, and to the job's failure."""
        if (first := self._order.first()) and not first.call and self._calls():

            def has_moved() -> bool:
                time.sleep(_POLL_SECONDS)
                return self._order.first() is not first or not self._worker

            try:
                _core.poll("a collective", has_moved, False, "the callback of an earlier call's future")
            except Exception as error:
                with self._running:
                    for call in self._calls():
                        call(error)

    def _calls(self) -> list[Callable[[BaseException | None], None]]:
        with self._order_lock:
            return [turn.call for turn in self._order.turns if turn.call]

    def _run_first(self) -> bool:
        """Returns False if no call is ready."""
        if not ((turn := self._order.first()) and (call := turn.call)):
            return False
        call(None)
        return True

    def _take_turn(
        self, turn: Turn, collective: Callable[[], object], work: HostWork, error: BaseException | None
    ) -> None:
        try:
            if not error:
                self._run(collective)
        except BaseException as raised:
            error = raised
            if not isinstance(raised, Exception):
                raise
        finally:
            self._remove(turn)
            work.finish(error)

    def _run(self, collective: Callable[[], object]) -> None:
        self._runner = threading.get_ident()
        try:
            collective()
        finally:
            self._runner = None

    def _add(self, turn: Turn) -> None:
        self._order.add(turn)
        if worker := self._worker:
            self._backlog.add(self.drain, frozenset([self.slot]), worker)

    def _remove(self, turn: Turn) -> None:
        with self._order_lock:
            self._order.remove(turn)
            if not self._order.turns:
                self._backlog.discard(self.drain)
