"""Locks that span the job. Making and deleting one are collective."""

from typing import TypeAlias

import pyshmem
from pyshmem.compat._errors import OperandError, OperandTypeError

__all__ = ["Lock", "LockHandle", "clear_lock", "del_lock", "new_lock", "set_lock", "test_lock"]

LockHandle: TypeAlias = pyshmem.Lock


def new_lock() -> LockHandle:
    """A lock that no PE holds."""
    return pyshmem.Lock()


def del_lock(lock: LockHandle) -> None:
    """Frees a lock."""
    _checked(lock).destroy()


def set_lock(lock: LockHandle) -> None:
    """Takes the lock, after the PEs that asked earlier."""
    _checked(lock).acquire()


def test_lock(lock: LockHandle) -> bool:
    """Takes the lock if it is free. As in C, returns False on success, and True if it was held."""
    return not _checked(lock).acquire(blocking=False)


def clear_lock(lock: LockHandle) -> None:
    """Completes the default context's pending work, then gives the lock up."""
    _checked(lock).release()


class Lock:
    """A lock that spans the job, and that `with` acquires and releases. Making one is collective."""

    def __init__(self) -> None:
        self._handle: LockHandle | None = new_lock()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception: object) -> None:
        self._live().__exit__(*exception)

    def acquire(self, blocking: bool = True) -> bool:
        """Takes the lock, waiting for it if `blocking`, and returns whether it did."""
        return self._live().acquire(blocking)

    def release(self) -> None:
        """Gives the lock up, once the default context's pending work is complete."""
        self._live().release()

    def destroy(self) -> None:
        """Frees the lock, unless that has been done."""
        if self._handle is not None:
            self._handle.destroy()
        self._handle = None

    def _live(self) -> LockHandle:
        if self._handle is None:
            raise OperandError("the lock has been destroyed")
        return self._handle


def _checked(lock: LockHandle) -> LockHandle:
    if not isinstance(lock, LockHandle):
        raise OperandTypeError(f"the lock must come from new_lock, not be a {type(lock).__name__}")
    return lock
