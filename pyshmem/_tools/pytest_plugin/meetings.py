"""Where the PEs wait for each other. Meetings go through the launcher, so they work without a healthy job."""

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any, SupportsIndex

import pytest

from pyshmem._base import launcher
from pyshmem._base.errors import PeerError
from pyshmem._bootstrap import Bootstrap, join
from pyshmem._runtime.job import running_job

_INIT, _STEP, _END = range(3)


class Meetings:
    """A PE that is further on than another sends that one an exception, and waits for it to catch up."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    def before_init(self, n_pes: SupportsIndex | None) -> None:
        """Raises unless all PEs are calling init, which nothing could interrupt later."""
        if os.getpid() != self._pid or n_pes not in (None, launcher.size()):
            return
        for pe, (kind, _) in enumerate(self._exchange(_INIT, None)):
            if kind != _INIT:
                raise PeerError(f"PE {pe} finished its part of the test while others called init")

    def after_step(self, value: Any) -> list[Any]:
        """Returns every PE's value. Ends this PE's run if another's has ended."""
        while True:
            arrivals = self._exchange(_STEP, value)
            for pe, (kind, theirs) in enumerate(arrivals):
                if kind == _END:
                    status, reason = theirs
                    pytest.exit(f"PE {pe} stopped testing: {reason}", status)
            if all(kind == _STEP for kind, _ in arrivals):
                return [theirs for _, theirs in arrivals]

    def at_end(self, status: int, reason: str) -> int:
        """Returns the run's exit status."""
        while True:
            arrivals = self._exchange(_END, (status, reason))
            if all(kind == _END for kind, _ in arrivals):
                return max(int(theirs) for _, (theirs, _) in arrivals)

    def _exchange(self, kind: int, value: Any) -> list[tuple[int, Any]]:
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi and mpi.Is_finalized():  # A fixture of the session may end MPI.
            return [(kind, value)]
        job = running_job()
        with _ignoring_alarms(), contextlib.ExitStack() as resume:
            if job:
                job.runtime.set_paused(True)
                resume.callback(job.runtime.set_paused, False)
            return self._bootstrap.allgather((kind, value))

    @functools.cached_property
    def _bootstrap(self) -> Bootstrap:
        bootstrap = join(None, lambda rank: None)
        if launcher.variables() == launcher.TORCHRUN:
            return bootstrap
        # The tests' own MPI calls must never match ours.
        return join(None, lambda rank: None, launcher.mpi_world().Dup())


@contextlib.contextmanager
def _ignoring_alarms() -> Iterator[None]:
    """pytest-timeout should stop the PE that is slow, and not one that waits for it."""
    handler = signal.getsignal(signal.SIGALRM)
    with contextlib.ExitStack() as restore:
        if callable(handler):
            signal.signal(signal.SIGALRM, lambda *_: None)
            restore.callback(signal.signal, signal.SIGALRM, handler)
        yield
