"""Flags by which command buffers wait for each other, or for the host."""

import threading
from typing import Any

import numpy

from pyshmem import _core


class Event:
    """A flag of one PE. It starts unset, and stays set until it is reset.

    Command buffers on either device set, reset and wait for it, and so may the host.
    """

    __module__ = "pyshmem"

    def __init__(self) -> None:
        self._word: numpy.ndarray[Any, Any] = numpy.zeros(1, numpy.uint32)
        self._pinned, self._lock = False, threading.Lock()

    def set(self) -> None:
        """Sets the event now, which releases all that wait for it."""
        self._store(1)

    def reset(self) -> None:
        """Unsets the event now, so that later waits block."""
        self._store(0)

    def is_set(self) -> bool:
        """Whether the event is set now."""
        return bool(self._word[0])

    def wait(self) -> None:
        """Blocks until it is set, for as long as the job's timeout allows."""
        _core.poll("a wait for an event", self.is_set, False)

    def _store(self, value: int) -> None:
        with self._lock:
            self._word[0] = value

    def _address(self) -> int:
        """Returns the address for kernels. The flag moves to pinned memory at its first use on the GPU."""
        import cupyx

        with self._lock:
            if not self._pinned:
                word = cupyx.empty_pinned(1, numpy.uint32)
                word[...] = self._word
                self._word, self._pinned = word, True
        return int(self._word.ctypes.data)
