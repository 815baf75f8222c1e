"""Tagged sends and receives of CPU tensors. The core moves them, and this keeps their tensors meanwhile."""

import functools
import itertools
import threading

import torch

import pyshmem as shmem
from pyshmem import _core
from pyshmem._failure.exit_hooks import CancelledError
from pyshmem._runtime.job import Job, running_job
from pyshmem.torch._callback_threads import CallbackThreads
from pyshmem.torch._eager import eager_overrides
from pyshmem.torch._futures import Future
from pyshmem.torch._messages import DESTROYED, Envelope, Route, describe_mismatch
from pyshmem.torch._operands import Operands, is_plain
from pyshmem.torch._work import Timeout, Work, timed_out

_Status = _core.MessageStatus
_OPEN, _COMPLETE = _Status.OPEN, _Status.COMPLETE

_numbers = itertools.count()


class PeerLeftError(RuntimeError):
    """It fails the job only if the message is waited for."""


@eager_overrides
class _Message(Work):
    """A send or a receive. Once it has ended in the core, the first thread to notice must `finish` it."""

    _operands: Operands | None = None  # unless the core can take the tensor as it is
    _error: Exception | None = None
    _future: Future | None = None
    _is_finished = False

    def __init__(
        self, owner: "HostMessages", tensors: list[torch.Tensor], route: Route, is_send: bool
    ) -> None:
        Work.__init__(self, tensors)
        tensor = tensors[0]
        if not is_plain(tensor):
            outputs, inputs = ((), tensors) if is_send else (tensors, ())
            self._operands = operands = Operands(outputs, inputs, tensor.device)
            (tensor,) = operands.outputs or operands.inputs
            if is_send:
                operands.load()
        self._owner, self._route, self._is_send, self._lock = owner, route, is_send, threading.Lock()
        self._storage = tensor.untyped_storage()  # The program may give the tensor another.
        self.number, self._envelope = next(_numbers), Envelope.of(tensor, route)
        self.core = _core.Message(is_send, self.number, tensor.data_ptr(), *self._envelope, route.peers)

    def finish(self) -> None:
        with self._lock:
            if self._is_finished:
                return
            try:
                if self.core.status is not _COMPLETE:
                    self._raise_cause()
                if self._operands:
                    self._operands.store()
                if self._owner.check and not self._is_send:
                    self._owner.check.note_receive(self._owner.job, self.core.peers[0], self.core.sent_number)
            except Exception as error:
                self._error = error.with_traceback(None)
            self._is_finished, future = True, self._future
        self._owner.pending.pop(self.number, None)
        if future:
            self._owner.threads.run(functools.partial(future.settle, self._results, self._error))

    def wait(self, timeout: Timeout = None) -> bool:
        if not self._is_finished:
            seconds = timeout.total_seconds() if timeout else None
            if not _core.wait_for_message(self._owner.core, self.core, seconds):
                raise timed_out(timeout)
            self.finish()
        if self._future:
            self._future.settled.wait()
        if self._error:
            if isinstance(self._error, PeerLeftError):
                self._owner.job.runtime.fail(str(self._error))
                self._owner.job.runtime.check()
            raise self._error
        return True

    def is_completed(self) -> bool:
        self._finish_if_ended()
        return self._future.settled.is_set() if self._future else self._is_finished

    def exception(self) -> BaseException | None:
        self._finish_if_ended()
        return self._error

    def get_future(self) -> torch.futures.Future:
        self._finish_if_ended()
        with self._lock:
            if not self._future:
                future = Future(self._owner.threads, None, None)
                if self._is_finished:
                    future.settle(self._results, self._error)
                else:
                    self._owner.core.watch(self.core)  # C++ can wait for a future unseen.
                self._future = future
        return self._future

    def _source_rank(self) -> int:
        self._finish_if_ended()
        return self._route.pes.index((self.core.peers if self._is_finished else self._route.peers)[0])

    source_rank = _source_rank

    def _finish_if_ended(self) -> None:
        if not self._is_finished and self.core.status is not _OPEN:
            self.finish()

    def _raise_cause(self) -> None:
        job, status = self._owner.job, self.core.status
        if status is _Status.CANCELLED:
            raise CancelledError(DESTROYED)
        if status is _Status.DESERTED:
            pe, name = next(pe for pe in self.core.peers if pe != job.me), "send" if self._is_send else "recv"
            raise PeerLeftError(f"PE {pe} left the job while PE {job.me} waited in {name}")
        if status is _Status.MISMATCHED:
            sender, sent = self.core.peers[0], Envelope(*self.core.sent)
            job.runtime.fail_with_mismatch(describe_mismatch(sender, sent, job.me, self._envelope))
        job.runtime.check()  # In the remaining cases, the job has failed.


class HostMessages:
    def __init__(self, job: Job, threads: CallbackThreads) -> None:
        """Collective."""
        self.job, self.threads = job, threads
        self._rings = shmem.zeros(_core.Messenger.ring_bytes(job.n), "uint8")
        self.core = _core.Messenger(self._rings)
        self.pending: dict[int, _Message] = {}  # by number. The core may be using their memory.
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self.check = None
        if job.settings.check:
            from pyshmem import _check

            self.check = _check

    def send(self, tensors: list[torch.Tensor], route: Route) -> Work:
        send = _Message(self, tensors, route, True)
        if self.check:
            self.check.note_send(self.job, route.peers[0], send.number)
        return self._post(send)

    def receive(self, tensors: list[torch.Tensor], route: Route) -> Work:
        return self._post(_Message(self, tensors, route, False))

    def close_group(self, group: int) -> None:
        """Ends the group's receives that have no message yet. Its sends go on, since a peer may want them."""
        if self.job is running_job():
            self.core.close_group(group)
            self._finish_ended()

    def close(self, *, failing: bool) -> None:
        self.core.stop()
        if self._thread:
            self._thread.join()
        self._finish_ended()
        self.pending.clear()  # What is left was never posted.
        # This PE may stay in the job. If it is failing, the others should hear of that instead.
        if not failing:
            self.core.announce_stop()

    def _post(self, message: _Message) -> _Message:
        self.pending[message.number] = message
        if _core.post_message(self.core, message.core):
            message.finish()
        elif not self._thread:
            with self._lock:
                if not self._thread:
                    thread = threading.Thread(target=self._serve, name="pyshmem-messages", daemon=True)
                    thread.start()
                    self._thread = thread
        return message

    def _finish_ended(self) -> None:
        for message in self.pending.copy().values():
            message.is_completed()

    def _serve(self) -> None:
        while numbers := self.core.serve():
            for number in numbers:
                if message := self.pending.get(number):
                    message.finish()
            del message  # It holds tensors.
