"""Starting and ending, thread levels, and questions about the library and the job."""

import enum
import operator
from typing import SupportsIndex

import pyshmem
from pyshmem import finalize, global_exit, my_pe, n_pes, pe_accessible
from pyshmem.compat._errors import UnknownNameError
from pyshmem.compat._rc import rc, read_environment

__all__ = [
    "MAJOR_VERSION", "MINOR_VERSION", "THREAD", "THREAD_FUNNELED", "THREAD_MULTIPLE", "THREAD_SERIALIZED",
    "THREAD_SINGLE", "VENDOR_STRING", "finalize", "global_exit", "info_get_name", "info_get_version", "init",
    "init_thread", "my_pe", "n_pes", "pcontrol", "pe_accessible", "query_thread",
]  # fmt: skip

MAJOR_VERSION, MINOR_VERSION = 1, 5
VENDOR_STRING = "pyshmem"


class THREAD(enum.IntEnum):
    """How freely a program's threads call the library, from least to most."""

    SINGLE = 0
    FUNNELED = 1
    SERIALIZED = 2
    MULTIPLE = 3


THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED, THREAD_MULTIPLE = THREAD


def info_get_version() -> tuple[int, int]:
    """The version of OpenSHMEM that this library follows."""
    return MAJOR_VERSION, MINOR_VERSION


def info_get_name() -> str:
    """This library's name."""
    return VENDOR_STRING


def init() -> None:
    """Starts this PE, together with all others. Does nothing if it is running."""
    pyshmem.init()


def init_thread(requested: THREAD = THREAD_MULTIPLE) -> THREAD:
    """Starts this PE, and returns the thread level granted, which is never below `requested`."""
    THREAD(requested)
    init()
    return query_thread()


def query_thread() -> THREAD:
    """The thread level in force: pyshmem is always thread-safe."""
    return THREAD_MULTIPLE


def pcontrol(level: SupportsIndex = 1) -> None:
    """A hook for profilers that wrap this module. As OpenSHMEM specifies, the library itself ignores it."""
    operator.index(level)


def start_on_import() -> None:
    read_environment()
    if not rc.initialize:
        return
    if not rc.threads:
        init()
    elif (level := str(rc.thread_level).upper()) in THREAD.__members__:
        init_thread(THREAD[level])
    else:
        levels = ", ".join(THREAD.__members__).lower()
        raise UnknownNameError(f"rc.thread_level is {rc.thread_level!r}; it must be one of {levels}")
    if rc.finalize is None:
        rc.finalize = True
