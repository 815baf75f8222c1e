"""Tagged sends and receives of CUDA tensors, in stream order. kernels/torch/progress.cuh has the protocol.

Posting a message and waiting for it are each a kernel on the current stream, and only the second waits for
the peer. So no stream holds up another, and a pending message blocks neither `torch.cuda.synchronize` nor the
loading of a kernel. Between the two, a thread of ours launches short kernels that move messages along.
The core adds one beside each launch that waits for a peer; csrc/rma/stream/attendant.h says why.
"""

import itertools
import threading
import time

import numpy
import torch

from pyshmem import _core
from pyshmem._base.streams import RELAXED_CAPTURE
from pyshmem._runtime.job import Job, running_job
from pyshmem.torch._eager import eager_overrides
from pyshmem.torch._gpu_mailboxes import ENTRIES, FINISHED, TOO_MANY, Action, Mailboxes
from pyshmem.torch._gpu_work import block_until, current_stream, is_capturing
from pyshmem.torch._messages import DESTROYED, Envelope, Route
from pyshmem.torch._operands import Operands
from pyshmem.torch._work import Timeout, Work

_BUSY_PAUSE_SECONDS, _IDLE_PAUSE_SECONDS = 3e-4, 0.1
_GRAPH_PAUSE_SECONDS = 2e-3  # Only the kernels know when a graph has posted a message.


@eager_overrides
class _Message(Work):
    def __init__(
        self, owner: "GpuMessages", results: list[torch.Tensor], operands: Operands, number: int, route: Route
    ) -> None:
        super().__init__(results)
        self.operands, self.number, self.route, self._owner = operands, number, route, owner
        self.stream = current_stream(owner.device.index)
        self.error: BaseException | None = None
        self.posted = torch.cuda.Event()
        self._arrived: torch.cuda.Event | None = None

    def wait(self, timeout: Timeout = None) -> bool:
        if self.error:
            raise self.error
        block_until(lambda: self._owner.has_finished(self.number), timeout)
        stream = current_stream(self._owner.device.index)
        if self._arrived or stream is not self.stream:
            stream.wait_event(self._arrived or self.posted)
        if not self._arrived:
            self._owner.enqueue_wait(self, stream)
            self.operands.store()
            self.operands.record_stream(stream)
            self._arrived = stream.record_event()
        return True

    def is_completed(self) -> bool:
        if self.error:
            return True
        return self._owner.has_finished(self.number) and self.wait()  # A temporary has yet to be copied.

    def exception(self) -> BaseException | None:
        return self.error

    def get_future(self) -> torch.futures.Future:
        self.wait()
        return super().get_future()

    def _source_rank(self) -> int | None:
        return self.route.rank

    source_rank = _source_rank


class GpuMessages:
    def __init__(self, job: Job, device: torch.device) -> None:
        """Collective."""
        import cupy

        self.device, self._job, self._cupy_device = device, job, cupy.cuda.Device(device.index)
        with torch.cuda.device(device), self._cupy_device:
            self._boxes = Mailboxes(job)
            self._help_stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
        self._numbers = itertools.count(1)
        self._pending: dict[int, int] = {}  # By flag, the number of each message that no graph holds.
        # By number, those of them whose memory no stream has taken over keeping.
        self._unawaited: dict[int, _Message] = {}
        # By peer and direction, the stream of the latest post.
        self._streams: dict[tuple[int, Action], torch.cuda.Stream] = {}
        self._lock, self._posting = threading.Lock(), threading.Lock()  # CUDA may block the second's holder.
        self._wake, self._closed = threading.Event(), False
        self._idle_pause = _IDLE_PAUSE_SECONDS
        self._thread: threading.Thread | None = None

    def send(self, tensors: list[torch.Tensor], route: Route) -> Work:
        operands = Operands((), tensors, self.device)
        operands.load()
        return self._post(Action.SEND, tensors, operands, route)

    def receive(self, tensors: list[torch.Tensor], route: Route) -> Work:
        return self._post(Action.RECEIVE, tensors, Operands(tensors, (), self.device), route)

    def enqueue_wait(self, message: _Message, stream: torch.cuda.Stream) -> None:
        self._job.runtime.check()
        self._boxes.launch(stream.cuda_stream, Action.WAIT, message.route.peers[0], message.number)
        with self._lock:
            if self._unawaited.pop(message.number, None):
                _core.release_message()

    def has_finished(self, number: int) -> bool:
        self._job.runtime.check()
        with self._lock:
            flag = number % ENTRIES
            return self._pending.get(flag) != number or self._boxes.flags[flag] == FINISHED

    def close_group(self, group: int) -> None:
        """Ends the group's receives that nothing waits for. Its sends go on, since a peer may want them."""
        self._forget_finished()
        with self._lock:
            receives = [m for m in self._unawaited.values() if m.route.group == group and m.operands.outputs]
        for receive in receives:
            receive.error = RuntimeError(DESTROYED)
            stream, (pe,) = receive.stream.cuda_stream, receive.route.peers
            self._boxes.launch(stream, Action.WITHDRAW, pe, receive.number)

    def close(self) -> None:
        """The kernels must be done before their memory is dropped."""
        self._boxes.close(used=self._thread is not None)
        if self._thread:
            self._closed = True
            self._wake.set()
            self._thread.join()
            self._help_stream.synchronize()

    def _post(self, action: Action, tensors: list[torch.Tensor], operands: Operands, route: Route) -> Work:
        self._job.runtime.check()
        (tensor,), (pe,) = operands.outputs or operands.inputs, route.peers
        with self._lock:
            message = _Message(self, tensors, operands, self._free_number(), route)
            stream, number, captured = message.stream, message.number, is_capturing(message.stream)
            if captured:
                self._idle_pause = _GRAPH_PAUSE_SECONDS
            else:
                self._pending[number % ENTRIES], self._unawaited[number] = number, message
                _core.hold_message()
            if not self._thread:
                self._thread = threading.Thread(target=self._serve, name="pyshmem-gpu-messages", daemon=True)
                self._thread.start()
        envelope, data = Envelope.of(tensor, route), tensor.data_ptr()
        # Posts that overlapped could enter the lanes in different orders, and have their parts mixed.
        with self._posting:
            previous, self._streams[pe, action] = self._streams.get((pe, action), stream), stream
            if previous is not stream and is_capturing(previous) == captured:
                stream.wait_stream(previous)
            self._boxes.launch(stream.cuda_stream, action, pe, number, envelope, data, has_flag=not captured)
        message.posted.record(stream)
        _core.attend_other_streams(stream.cuda_stream)
        if not self._wake.is_set():
            self._wake.set()
        return message

    def _free_number(self) -> int:
        """Returns a new number whose flag is not in use."""
        if len(self._pending) >= ENTRIES - 1:
            raise RuntimeError(TOO_MANY)
        return next(number for number in self._numbers if number % ENTRIES not in self._pending)

    def _serve(self) -> None:
        """It pauses first, since most messages are awaited at once, which takes the GIL."""
        self._cupy_device.use()
        _core.exchange_capture_mode(RELAXED_CAPTURE)  # Or a query would spoil another thread's capture.
        while not self._closed and self._job is running_job():
            self._wake.wait(self._idle_pause)
            time.sleep(_BUSY_PAUSE_SECONDS)
            self._wake.clear()
            self._forget_finished()
            if (self._boxes.are_busy() or self._pending) and not (self._closed or self._job.runtime.reported):
                self._wake.set()
                if self._help_stream.done:
                    self._boxes.launch(self._help_stream.ptr, Action.HELP)

    def _forget_finished(self) -> None:
        with self._lock:
            flags = numpy.fromiter(self._pending, int, len(self._pending))
            for flag in flags[self._boxes.flags[flags] == FINISHED].tolist():
                self._boxes.flags[flag] = 0
                if self._unawaited.pop(self._pending.pop(flag), None):
                    _core.release_message()
