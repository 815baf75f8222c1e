"""When one PE's program ends badly: says so first, and takes the whole job with it."""

import atexit
import contextlib
import os
import signal
import time
from collections.abc import Callable

from . import _bootstrap, _core, _exits, _job

# How long a failing PE gives the others: to exit too, and then to report before the launcher kills them.
_GRACE_SECONDS = 1.0
_FATAL = ("SEGV", "BUS", "FPE", "ILL", "ABRT", "TERM", "HUP", "INT", "QUIT", "XCPU")

_pid: int | None = None  # of the PE, once it has peers to think of
_starting: int | None = None  # its rank, from the start of init until the job runs
_open = False  # from the end of init until finalize starts to take the job apart
_status = 0  # that the program exits with


def starting(rank: int) -> None:
    """From now on, other processes may be waiting for this one."""
    global _pid, _starting
    _starting = rank
    if _pid is None:
        _pid = os.getpid()
        _exits.on_exception(end, dismissed)
        _exits.on_thread_exception(_end_from_thread)
        _exits.on_exit_status(_exit)
        os.register_at_fork(after_in_child=_leave_child)
        atexit.register(_spare_mpi)


def started() -> None:
    global _starting, _open
    _starting, _open = None, True
    if _pid is not None:
        numbers = [signal.Signals[f"SIG{name}"] for name in _FATAL]
        _core.hold_signals([n for n in numbers if signal.getsignal(n) in (signal.SIG_DFL, None)])


def stopping() -> None:
    global _open
    _open = False
    _core.release_signals()


def dismissed() -> bool:
    """Whether a PE has called global_exit(0), which makes the others' errors no news."""
    return _core.life_limited() == 0


def end(cause: str, status: int) -> None:
    """Ends the job, with whatever failure came first."""
    if _pid != os.getpid():
        return
    if job := _job.running():
        job.runtime.end(f"PE {job.me} {cause}", status)
    elif _starting is not None:
        with contextlib.suppress(OSError):
            os.write(2, f"pyshmem: PE {_starting} {cause}\n".encode())
        _core.limit_life(status)


def await_peers(job: _job.Job) -> None:
    # Whether other hosts' PEs have reported is not known here.
    _within_grace(lambda: not any(job.cast.hosts) and job.runtime.all_closed)


def _end_from_thread(cause: str, status: int) -> None:
    """Finalize itself makes the calls of daemon threads raise."""
    if _open:
        end(cause, status)


def _exit(cause: str, status: int) -> None:
    """If all PEs are exiting, as after a usage error, they can still finalize."""
    global _status
    _status = status
    job = _job.running()
    if job and job.pid == os.getpid():
        runtime = job.runtime
        runtime.announce(f"PE {job.me} {cause}")
        runtime.exiting()
        with contextlib.suppress(KeyboardInterrupt):
            if _within_grace(lambda: runtime.all_exiting):
                return
    end(cause, status)


def _within_grace(holds: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _GRACE_SECONDS
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds()


def _leave_child() -> None:
    """A child that kept the sockets would hide its parent's death."""
    if job := _job.running():
        job.mesh.close()
        job.relay.close()


def _spare_mpi() -> None:
    """MPI's finalize waits for all PEs: in vain in a child, and in a job that is ending."""
    if _pid != os.getpid():
        uncaught = _exits.uncaught()
        _core.exit_before_mpi(_exits.explain(uncaught)[1] if uncaught else _status)
    elif (status := _core.life_limited()) is not None:
        _bootstrap.abort_at_exit(status)
