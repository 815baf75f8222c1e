"""Tagged sends and receives of CUDA tensors, in stream order. kernels/torch/messages.cu has the protocol.

Posting a message and waiting for it are each a kernel on the current stream, and only the second waits for
the peer. So no stream holds up another, and a pending message blocks neither `torch.cuda.synchronize` nor the
loading of a kernel. Between the two, a thread of ours launches short kernels that move messages along.
"""

import itertools
import threading
import time
from typing import Any

import numpy
import torch

import pyshmem as shmem
from pyshmem import _core
from pyshmem._base import jit
from pyshmem._base.streams import ForeignStream
from pyshmem._cuda.gpu import by_value, ctx_argument
from pyshmem._runtime.job import Job
from pyshmem.torch._eager import eager_overrides
from pyshmem.torch._gpu_queue import block_until, is_capturing
from pyshmem.torch._messages import Envelope, Route, describe_mismatch
from pyshmem.torch._operands import Operands
from pyshmem.torch._work import Timeout, Work

# As in messages.cu.
_LANES, _THREADS, _SLOTS = 8, 256, 2
_LANE_BYTES, _LINK_BYTES = 20 << 10, 9 << 10
_POST, _WAIT, _HELP = range(3)
_FINISHED = int.from_bytes(b"\1" * _LANES)

# The slots for all PEs share this much, unless that would make them too small.
_TOTAL_BYTES, _MIN_SLOT_BYTES, _MAX_SLOT_BYTES = 32 << 20, 4 << 10, 256 << 10
_FLAGS = 1 << 16  # the most messages that can be pending, counting those that the GPU has not reached
_BUSY_PAUSE_SECONDS, _IDLE_PAUSE_SECONDS = 3e-4, 0.1
_RELAXED_CAPTURE = 2  # from cuda.h


@eager_overrides
class _Message(Work):
    def __init__(
        self, owner: "GpuMessages", results: list[torch.Tensor], operands: Operands, number: int, route: Route
    ) -> None:
        super().__init__(results)
        self._owner, self._operands, self._number, self._route = owner, operands, number, route
        self._posted = torch.cuda.current_stream(owner.device).record_event()
        self._arrived: torch.cuda.Event | None = None

    def wait(self, timeout: Timeout = None) -> bool:
        block_until(lambda: self._owner.has_finished(self._number), timeout)
        stream = torch.cuda.current_stream(self._owner.device)
        stream.wait_event(self._arrived or self._posted)
        if not self._arrived:
            self._owner.enqueue_wait(self._number, stream)
            self._operands.store()
            self._operands.record_stream(stream)
            self._arrived = stream.record_event()
        return True

    def is_completed(self) -> bool:
        return self._owner.has_finished(self._number) and self.wait()  # A temporary has yet to be copied.

    def get_future(self) -> torch.futures.Future:
        self.wait()
        return super().get_future()

    def _source_rank(self) -> int | None:
        return self._route.rank

    source_rank = _source_rank


class GpuMessages:
    def __init__(self, job: Job, device: torch.device) -> None:
        """Collective."""
        import cupy

        self.device, self._job, self._cuda = device, job, cupy.cuda
        share = _TOTAL_BYTES // (job.n * _LANES * _SLOTS) // _MIN_SLOT_BYTES * _MIN_SLOT_BYTES
        slot_bytes = min(max(share, _MIN_SLOT_BYTES), _MAX_SLOT_BYTES)
        with torch.cuda.device(device), cupy.cuda.Device(device.index):
            self._kernel = jit.load("torch/messages.cu", "messages")
            _ = self._kernel.kernel  # This loads it. Later, that could wait for a kernel that waits for us.
            # The kernels write these in host memory: a flag for each message, and the first disagreement.
            self._pinned = torch.zeros(_FLAGS + 8, dtype=torch.int64, device="cpu", pin_memory=True)
            self._memory = [
                shmem.zeros((_LANES, _LANE_BYTES), "uint8", device="cuda"),
                shmem.zeros((job.n, _LANES, _LINK_BYTES), "uint8", device="cuda"),
                shmem.empty((job.n + 1, _LANES, _SLOTS, slot_bytes), "uint8", device="cuda"),
            ]
            self._help_stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
        self._flags, self._mismatch = numpy.split(self._pinned.numpy(), [_FLAGS])
        addresses = [array.data.ptr for array in self._memory]
        self._ctx = ctx_argument()
        self._mailboxes = _struct(*addresses, slot_bytes, self._mismatch.ctypes.data)
        self._numbers = itertools.count(1)
        # By number, each pending message's tensors, until a stream has taken over keeping their memory.
        self._pending: dict[int, Operands | None] = {}
        self._flags_in_use: set[int] = set()
        self._streams: dict[
            tuple[int, bool], torch.cuda.Stream
        ] = {}  # of the latest post, by peer and direction
        self._lock = threading.Lock()
        self._wake, self._closed = threading.Event(), False
        self._thread: threading.Thread | None = None

    def send(self, tensors: list[torch.Tensor], route: Route) -> Work:
        operands = Operands((), tensors, self.device)
        operands.load()
        return _Message(self, tensors, operands, self._post(operands, route), route)

    def receive(self, tensors: list[torch.Tensor], route: Route) -> Work:
        operands = Operands(tensors, (), self.device)
        return _Message(self, tensors, operands, self._post(operands, route), route)

    def enqueue_wait(self, number: int, stream: torch.cuda.Stream) -> None:
        self._job.runtime.check()
        self._launch(stream.cuda_stream, _WAIT, _struct(number, 0, 0, 0, 0, 0, 0, 0))
        with self._lock:
            if number in self._pending:
                self._pending[number] = None

    def has_finished(self, number: int) -> bool:
        self._job.runtime.check()
        return number not in self._pending or self._flags[number % _FLAGS] == _FINISHED

    def close(self) -> None:
        """The kernels must be done before their memory is dropped."""
        if self._thread:
            torch.cuda.synchronize(self.device)
            self._closed = True
            self._wake.set()
            self._thread.join()
            self._help_stream.synchronize()

    def _post(self, operands: Operands, route: Route) -> int:
        """Returns the message's number."""
        self._job.runtime.check()
        (tensor,), (pe,) = operands.outputs or operands.inputs, route.peers
        stream, is_send = torch.cuda.current_stream(self.device), not operands.outputs
        # Posts that overlapped could enter the lanes in different orders, and have their parts mixed.
        previous, self._streams[pe, is_send] = self._streams.get((pe, is_send), stream), stream
        if previous != stream and is_capturing(previous) == is_capturing(stream):
            stream.wait_stream(previous)
        number, flag = next(self._numbers), 0
        with self._lock:
            if not is_capturing(stream):
                while number % _FLAGS in self._flags_in_use:
                    number = next(self._numbers)
                self._flags[number % _FLAGS] = 0
                flag = self._flags.ctypes.data + number % _FLAGS * self._flags.itemsize
                self._pending[number] = operands
                self._flags_in_use.add(number % _FLAGS)
            if not self._thread:
                self._thread = threading.Thread(target=self._serve, name="pyshmem-gpu-messages", daemon=True)
                self._thread.start()
        self._launch(
            stream.cuda_stream,
            _POST,
            _struct(number, *Envelope.of(tensor, route), tensor.data_ptr(), flag, pe, is_send),
        )
        self._wake.set()
        return number

    def _launch(self, stream: int, action: int, message: Any) -> None:
        cuda = self._cuda
        with (
            cuda.Device(self.device.index),
            cuda.Stream.from_external(ForeignStream(stream)) if stream else cuda.Stream.null,
        ):
            self._kernel((_LANES,), (_THREADS,), (self._ctx, self._mailboxes, numpy.int32(action), message))

    def _serve(self) -> None:
        self._cuda.Device(self.device.index).use()
        _core.exchange_capture_mode(
            _RELAXED_CAPTURE
        )  # Otherwise a query would spoil another thread's capture.
        nothing = _struct(0, 0, 0, 0, 0, 0, 0, 0)
        while not self._closed:
            self._wake.wait(_IDLE_PAUSE_SECONDS)  # A replayed graph may find a disagreement too.
            self._wake.clear()
            self._report_mismatch()
            while self._forget_finished() and not (self._closed or self._job.runtime.reported):
                if self._help_stream.done:
                    self._launch(self._help_stream.ptr, _HELP, nothing)
                time.sleep(_BUSY_PAUSE_SECONDS)
                self._report_mismatch()

    def _forget_finished(self) -> bool:
        """Returns whether any message is still pending."""
        with self._lock:
            for number in [n for n in self._pending if self._flags[n % _FLAGS] == _FINISHED]:
                del self._pending[number]
                self._flags_in_use.remove(number % _FLAGS)
            return bool(self._pending)

    def _report_mismatch(self) -> None:
        if self._mismatch[0]:
            _, pe, *words = self._mismatch.tolist()
            why = describe_mismatch(self._job.me, Envelope(*words[:3]), pe, Envelope(*words[3:]))
            self._job.runtime.fail_with_mismatch(why)


def _struct(*words: int) -> numpy.void:
    return by_value(numpy.array(words, numpy.uint64).tobytes())
