"""The workspace in GPU memory: the same rounds, run by the kernels of ``exchange.cu`` in stream order."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import cupy
import numpy

import pyshmem as shmem
from pyshmem import _gpu, _kernels
from pyshmem.ops._exchange_plan import Box, ExchangePlan
from pyshmem.ops._local import Array, to_device
from pyshmem.ops._workspace import Workspace

_INVITE, _SEND, _RECEIVE = 1, 2, 4  # `Step` in exchange.cu
_THREADS = 512
_BYTES_PER_BLOCK = 32 << 10
_MAX_BLOCKS = 1024


class _Copy(NamedTuple):
    grid: tuple[int, int]
    boxes: Array


class _Round(NamedTuple):
    pack: _Copy
    sending: Array
    receiving: Array
    unpack: _Copy


class DeviceWorkspace(Workspace):
    def __init__(self, slot: int) -> None:
        # Loading a module can wait for running kernels, so do it before any of ours is waiting.
        self._copy_boxes = _kernels.load("exchange.cu", "copy_boxes")
        self._swap_messages = _kernels.load("exchange.cu", "swap_messages")
        super().__init__(slot, "cuda")
        self._epochs = _table([0] * shmem.n_pes())
        self._idle = cupy.cuda.Event(disable_timing=True)
        self._uploaded: WeakKeyDictionary[ExchangePlan, tuple[_Copy, list[_Round]]] = WeakKeyDictionary()

    def run(self, plan: ExchangePlan, part: Array, result: Array) -> None:
        if plan not in self._uploaded:
            self._uploaded[plan] = _upload(plan)
        own, rounds = self._uploaded[plan]
        stream = cupy.cuda.get_current_stream()
        stream.wait_event(self._idle)  # the previous exchange may be on another stream
        if result is not part:
            self._copy(result, part, own)
        for round_ in rounds:
            self._copy(self.outbox, part, round_.pack)
            self._swap(round_, stream)
            self._copy(result, self.inbox, round_.unpack)
        self._idle.record(stream)

    def _copy(self, target: Array, source: Array, copy: _Copy) -> None:
        if count := len(copy.boxes):
            self._copy_boxes(copy.grid, (_THREADS,), (target, source, copy.boxes, numpy.int64(count)))

    def _swap(self, round_: _Round, stream: Any) -> None:
        gpu = _gpu.current()
        grid = (min(shmem.n_pes(), gpu.sm_share),)  # these blocks wait, so all must be resident
        workspace = (
            self.inbox,
            self.outbox,
            numpy.int64(self.slot),
            self.invited,
            self.arrived,
            self._epochs,
        )
        arguments = (shmem.device_ctx(), *workspace, round_.sending, round_.receiving)

        def launch(steps: int) -> None:
            self._swap_messages(grid, (_THREADS,), (*arguments, numpy.int32(steps)))

        if not gpu.time_sliced:
            launch(_INVITE | _SEND | _RECEIVE)
            return
        # A kernel that spun would keep its peer off the GPU for a whole time slice. Let the stream wait.
        launch(_INVITE)
        shmem.barrier_all(stream=stream)
        launch(_SEND)
        shmem.barrier_all(stream=stream)
        launch(_RECEIVE)


def _upload(plan: ExchangePlan) -> tuple[_Copy, list[_Round]]:
    return _upload_copy(plan.own), [
        _Round(_upload_copy(r.pack), _table(r.sending), _table(r.receiving), _upload_copy(r.unpack))
        for r in plan.rounds
    ]


def _upload_copy(boxes: list[Box]) -> _Copy:
    largest = max((box.height * box.width for box in boxes), default=0)
    grid = (min(-(-largest // _BYTES_PER_BLOCK), _MAX_BLOCKS), min(len(boxes), _MAX_BLOCKS))
    return _Copy(grid, _table(boxes))


def _table(values: list[int] | list[Box]) -> Array:
    return to_device(numpy.array(values, numpy.int64), "cuda")
