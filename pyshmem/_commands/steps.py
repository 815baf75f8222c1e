"""Gathers a command buffer's own commands into launches of the kernel in ``steps.cu``."""

import enum
import struct

import numpy

from .. import _gpu, _kernels

Action = enum.IntEnum("Action", "END FILL COPY POST SIGNAL WAIT QUIET BARRIER SET_EVENT AWAIT_EVENT", start=0)

SMALL_BYTES = 64 << 10  # One block moves this much in about the time between two launches.
_STEP, _MOST_STEPS = struct.Struct("IiQQQQII"), 16
_THREADS, _BLOCK_BYTES, _MOST_BLOCKS = 512, 32 << 10, 4096


class Steps:
    """Launches on the current stream. Whoever enqueues other work there calls `flush` first."""

    def __init__(self) -> None:
        self._kernel = _kernels.load("steps.cu", "steps")
        self._run: list[bytes] = []

    def add(
        self,
        action: Action,
        target: int = 0,
        *,
        source: int = 0,
        size: int = 0,
        value: int = 0,
        pe: int = 0,
        op: int = 0,
        word: int = 0,
    ) -> None:
        large = action != Action.POST and size > SMALL_BYTES
        if large or len(self._run) == _MOST_STEPS:
            self.flush()
        self._run.append(_STEP.pack(action, pe, target, source, size, value, op, word))
        if large:
            self.flush(min(-(-size // _BLOCK_BYTES), _MOST_BLOCKS))

    def flush(self, blocks: int = 1) -> None:
        if self._run:
            packed = b"".join(self._run).ljust(_MOST_STEPS * _STEP.size, b"\0")
            self._run.clear()
            self._kernel(
                (blocks,), (_THREADS,), (_gpu.device_ctx(), numpy.frombuffer(packed, f"V{len(packed)}"))
            )
