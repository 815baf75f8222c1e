"""The memory and the kernel of kernels/torch/messages.cu."""

import enum
import struct

import numpy
import torch

import pyshmem as shmem
from pyshmem import _core
from pyshmem._base import jit
from pyshmem._runtime.job import Job
from pyshmem.torch._messages import Envelope, describe_mismatch

# As in messages.cu.
ENTRIES = 1 << 15  # in a lane's table, of which one is never used
_LANES, _THREADS, _SLOTS = 8, 256, 2
_LANE_BYTES, _LINK_BYTES, _STATUS_WORDS = 2340 << 10, 4352, 11
_CALL = struct.Struct("5Q2i5Q")
FINISHED = int.from_bytes(b"\1" * _LANES)  # a message's flag, once all lanes are done with it

TOO_MANY = f"a rank can have {ENTRIES - 1:,} CUDA messages under way, counting the receives that name it"

# The slots for all PEs share this much, unless that would make them too small.
_TOTAL_BYTES, _MIN_SLOT_BYTES, _MAX_SLOT_BYTES = 32 << 20, 4 << 10, 256 << 10


class Action(enum.IntEnum):
    SEND = 0
    RECEIVE = 1
    WITHDRAW = 2
    MARK = 3
    WAIT = 4
    HELP = 5
    ATTEND = 6


class Mailboxes:
    def __init__(self, job: Job) -> None:
        """Collective. The job's GPU must be the current one."""
        self._job = job
        share = _TOTAL_BYTES // (job.n * _LANES * _SLOTS) // _MIN_SLOT_BYTES * _MIN_SLOT_BYTES
        slot_bytes = min(max(share, _MIN_SLOT_BYTES), _MAX_SLOT_BYTES)
        # This loads it. Later, that could wait for a kernel that waits for us.
        self._kernel = jit.load("torch/messages.cu", "messages").kernel.ptr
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
        attend, mark = (_CALL.pack(*self._boxes, action, *[0] * 6) for action in (Action.ATTEND, Action.MARK))
        _core.start_attending(self._kernel, _THREADS, attend, mark, self._status[-1:].ctypes.data)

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
        _core.launch_for_messages(self._kernel, stream, _LANES, _THREADS, call, number)

    def are_busy(self) -> bool:
        """Whether the kernels hold any message. It fails the job for what they have found."""
        busy, overflowed, mismatched, pe, *words, _ = self._status.tolist()
        if overflowed:
            self._job.runtime.fail_in_kernel(f"PE {self._job.me} has too many messages: {TOO_MANY}")
        if mismatched:
            why = describe_mismatch(self._job.me, Envelope(*words[:3]), pe, Envelope(*words[3:]))
            self._job.runtime.fail_with_mismatch(why)
        return bool(busy)
