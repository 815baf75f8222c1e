"""What both kinds of import share: the checks on their origin, and a release that waits for the GPU."""

import operator
import os
import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex

from pyshmem._cuda.gpu import current_gpu
from pyshmem._memory.heap import GPU_IDLE_WAIT_NS
from pyshmem._runtime.job import Job, JobLocal, current_job, running_job


def device_uuid() -> bytes:
    """The 16 bytes that identify this PE's GPU. Vulkan's `VkPhysicalDeviceIDProperties` has the same."""
    current_gpu()
    return current_job().runtime.gpu_uuid()


def integer(name: str, value: Any, low: int, high: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not low <= number <= high:
        raise ValueError(f"{name} is {number}; it must be from {low} to {high}")
    return number


def check_origin(fd: SupportsIndex, uuid: bytes | None) -> int:
    """Returns the descriptor as an int."""
    fd = integer("fd", fd, 0, 2**31 - 1)
    try:
        os.fstat(fd)  # before the GPU starts, which opens files and could take that number
    except OSError:
        raise ValueError(f"descriptor {fd} is not open") from None
    theirs = None if uuid is None else memoryview(uuid).tobytes()
    ours = device_uuid()
    if theirs is not None and theirs != ours:
        raise ValueError(f"descriptor {fd} is from device {theirs.hex()}, but this PE's GPU is {ours.hex()}")
    return fd


class Imports:
    """A job's imports. Garbage collection releases none, since that can block or break a capture."""

    def __init__(self, job: Job) -> None:
        self.runtime = job.runtime
        self.captured: set[object] = set()  # users that a graph may need for as long as the job runs
        self._releases: dict[weakref.ref[Any], Callable[[], object]] = {}

    @staticmethod
    def current() -> "Imports":
        return _imports.get()

    def hold(self, user: object, release: Callable[[], object]) -> None:
        """Keeps `release` for `release_unused` to call once `user` has gone."""
        self._releases[weakref.ref(user)] = release

    def release_unused(self) -> None:
        """Releases what has lost its user, unless the GPU is busy and so may yet touch it."""
        import cupy

        unused = [user for user in list(self._releases) if user() is None]
        if not unused or self.runtime.reported or cupy.cuda.get_current_stream().is_capturing():
            return
        if self.runtime.gpu_idle(GPU_IDLE_WAIT_NS):
            for user in unused:
                if release := self._releases.pop(user, None):
                    release()


_imports = JobLocal(Imports)


def release_unused() -> None:
    if (job := running_job()) and (imports := _imports.peek(job)):
        imports.release_unused()
