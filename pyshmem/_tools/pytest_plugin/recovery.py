"""Releases the PEs that wait for one whose test has failed, and clears the way for a new job."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import pytest

from pyshmem._base import settings
from pyshmem._base.errors import Error
from pyshmem._lifecycle import finalize, global_exit
from pyshmem._runtime.job import running_job

_PATIENCE_SECONDS = 60


def fail_job(why: str) -> None:
    """Makes the calls of every PE raise PeerError, and also those that are waiting."""
    if job := running_job():
        job.runtime.fail(why)


def job_error(*, complete: bool = False) -> str | None:
    """Why the job has failed, if it has. Once that is known, finalize does not raise it."""
    try:
        if job := running_job():
            job.runtime.check()
            if complete:
                job.quiet_all()
    except Error as error:
        return f"{type(error).__name__}: {error}"
    return None


def tear_down(session: pytest.Session) -> None:
    """Ends the fixtures of every scope, since they may hold the job's arrays, and then the job."""
    job_error()
    try:
        session._setupstate.teardown_exact(None)  # pytest has no public call for this.
    finally:
        job_error()
        finalize()


@contextlib.contextmanager
def deadline(config: pytest.Config, failure: str) -> Iterator[None]:
    """Ends the run unless the others soon arrive. A failed job frees none that waits in another library."""
    timeout_ns, is_default = settings.start_timeout(None)
    seconds = _PATIENCE_SECONDS if is_default else timeout_ns / 1e9

    def end() -> None:
        capture: Any = config.pluginmanager.getplugin("capturemanager")
        if capture:
            capture.suspend_global_capture()
        late = f"pyshmem: {seconds:g} s later, other PEs are still in that test, and outside pyshmem's calls"
        os.write(2, f"\n{failure}\n{late}\n".encode(errors="replace"))
        sys.stdout.flush()
        global_exit(1)

    timer = threading.Timer(seconds, end)
    if seconds and not config.getoption("usepdb", False):
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()
