"""How the jobs under one MPS divide a GPU's SMs among their kernels that wait.

A block that waits for a late PE holds an SM. If such blocks held them all, no late PE could run.

The record is a lock for each SM, on a byte of the MPS's folder. All its clients see that folder, even from
containers, and a lock ends with its process.
"""

import fcntl
import os
import struct
import weakref

_FLOCK = struct.Struct("hhqqi4x")
_BYTES_PER_GPU = 1 << 16
# The first job has the most, for speed. Each later one takes little of the rest, so that many fit.
_FIRST_PART, _LATER_PART = 3 / 4, 1 / 4


def mps_folder() -> str:
    return os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps"


class Reservation:
    """The SMs of one job that has `pes` PEs on one GPU. They are free again once this is dropped."""

    def __init__(self, folder: str, uuid: str, sms: int, pes: int) -> None:
        self._folder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, _release, self._folder, os.getpid())
        start = int(uuid[-10:], 16) * _BYTES_PER_GPU
        waiting = max(pes - 1, 1)  # Their SMs matter only while another PE of this GPU is late.
        fcntl.flock(self._folder, fcntl.LOCK_EX)  # A folder's bytes take only shared locks.
        try:
            free = [byte for byte in range(start, start + sms) if self._is_free(byte)]
            part = _FIRST_PART if start in free else _LATER_PART
            each = max(min(int(len(free) * part) // waiting, sms // pes), 1)
            self.sms_per_pe = each if each * waiting < len(free) or len(free) == sms else 0
            for byte in free[: self.sms_per_pe * waiting]:
                _lock(self._folder, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, byte, 1)
        finally:
            fcntl.flock(self._folder, fcntl.LOCK_UN)

    def _is_free(self, byte: int) -> bool:
        return _lock(self._folder, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, byte, 1) == fcntl.F_UNLCK


def _lock(file: int, command: int, kind: int, start: int, length: int) -> int:
    answer = fcntl.fcntl(file, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
    return int(_FLOCK.unpack(answer)[0])


def _release(file: int, owner: int) -> None:
    """Forked children share the locks, so closing the file would not be enough."""
    if os.getpid() == owner:
        _lock(file, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)
    os.close(file)
