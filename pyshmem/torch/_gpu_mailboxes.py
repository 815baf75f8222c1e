"""The memory and the kernels of kernels/torch/."""

import enum
import struct
from collections.abc import Sequence

import numpy
import torch

import pyshmem as shmem
from pyshmem import _core
from pyshmem._cuda.gpu import current_gpu, load_kernels
from pyshmem._runtime.job import Job, JobLocal
from pyshmem.torch._messages import Envelope, describe_mismatch

# As in those kernels.
ENTRIES = 1 << 15  # in a lane's table, of which one is never used
_LANES, _THREADS, _SLOTS, _MARKS = 8, 256, 2, 4096
_LANE_BYTES, _LINK_BYTES, _STATUS_WORDS, _BOXES_WORDS = 2340 << 10, 4352, 11, 5
_CALL = struct.Struct("5Q2i5Q")
_KERNELS = {"torch/messages.cu": ("messages",), "torch/attend.cu": ("attend", "mark")}
FINISHED = int.from_bytes(b"\1" * _LANES)  # a message's flag, once all lanes are done with it

TOO_MANY = f"a rank can have {ENTRIES - 1:,} CUDA messages under way, counting the receives that name it"

# The slots for all PEs share this much, unless that would make them too small.
_TOTAL_BYTES, _MIN_SLOT_BYTES, _MAX_SLOT_BYTES = 32 << 20, 4 << 10, 256 << 10


class Action(enum.IntEnum):
    SEND = 0
    RECEIVE = 1
    WITHDRAW = 2
    WAIT = 3
    HELP = 4


# An `Attendance`. Graphs refer to it, so it lasts as long as the job.
_attendance = JobLocal(lambda _: shmem.zeros(_BOXES_WORDS + 1 + _MARKS, "uint64", device="cuda"))


class Mailboxes:
    def __init__(self, job: Job) -> None:
        """Collective. The job's GPU must be the current one."""
        self._job = job
        share = _TOTAL_BYTES // (job.n * _LANES * _SLOTS) // _MIN_SLOT_BYTES * _MIN_SLOT_BYTES
        slot_bytes = min(max(share, _MIN_SLOT_BYTES), _MAX_SLOT_BYTES)
        # This loads them. Later, that could wait for a kernel that waits for us.
        self._kernel, attend, mark = load_kernels(current_gpu().ordinal, _KERNELS).values()
        self._waiting_blocks = min(_LANES, current_gpu().waiting_sms)
        # The kernels write these in host memory: a flag for each message, and their `Status`.
        self._pinned = torch.zeros(ENTRIES + _STATUS_WORDS, dtype=torch.int64, device="cpu", pin_memory=True)
        self.flags, self._status = numpy.split(self._pinned.numpy(), [ENTRIES])
        self._flags_address = self._pinned.data_ptr()
        self._memory = [
            shmem.zeros((_LANES, _LANE_BYTES), "uint8", device="cuda"),
            shmem.zeros((job.n, _LANES, _LINK_BYTES), "uint8", device="cuda"),
            shmem.empty((job.n + 1, _LANES, _SLOTS, slot_bytes), "uint8", device="cuda"),
        ]
        self._boxes = *(array.data.ptr for array in self._memory), slot_bytes, self._status.ctypes.data
        self._attendance = _attendance.get(job)
        self._show_attendants(self._boxes)
        marked, overlaps = self._status[-1:].ctypes.data, torch.cuda.get_device_capability() >= (9, 0)
        _core.start_attending(attend, mark, _THREADS + 32, self._attendance.data.ptr, marked, overlaps)

    def close(self, *, used: bool) -> None:
        """Once this returns, no graph uses their memory, and nor does any kernel launched so far."""
        if _core.stop_attending() or used:
            self._attendance.device.synchronize()
        self._show_attendants([0] * _BOXES_WORDS)

    def launch(
        self,
        stream: int,
        action: Action,
        pe: int = 0,
        number: int = 0,
        envelope: tuple[int, int, int] = (0, 0, 0),
        data: int = 0,
        *,
        has_flag: bool = False,
    ) -> None:
        flag = self._flags_address + number % ENTRIES * self.flags.itemsize if has_flag else 0
        call = _CALL.pack(*self._boxes, action, pe, *envelope, data, flag)
        blocks = self._waiting_blocks if action == Action.WAIT else _LANES
        _core.launch_for_messages(self._kernel, stream, blocks, _THREADS, call, number)

    def are_busy(self) -> bool:
        """Whether the kernels hold any message. It fails the job for what they have found."""
        busy, overflowed, mismatched, pe, *words, _ = self._status.tolist()
        if overflowed:
            self._job.runtime.fail_in_kernel(f"PE {self._job.me} has too many messages: {TOO_MANY}")
        if mismatched:
            why = describe_mismatch(self._job.me, Envelope(*words[:3]), pe, Envelope(*words[3:]))
            self._job.runtime.fail_with_mismatch(why)
        return bool(busy)

    def _show_attendants(self, boxes: Sequence[int]) -> None:
        import cupy

        with self._attendance.device:
            stream = cupy.cuda.Stream(non_blocking=True)
            self._attendance[:_BOXES_WORDS].set(numpy.array(boxes, numpy.uint64), stream)
            stream.synchronize()
