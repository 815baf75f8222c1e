"""PYSHMEM_CHECK for host calls: finds missing synchronisation. See docs/checking.md.

`rules` says what each call does, and `numpy_rules` what each of NumPy's does. `buffers` finds a PE's
misuse of _nbi operands. `log` keeps the records that the PEs exchange at barriers, `local` those that a PE
keeps to itself, and `replay` finds the races among them.
"""

import os

from pyshmem import _core
from pyshmem._base import observers
from pyshmem._check import numpy_rules, records
from pyshmem._check.checker import Checker
from pyshmem._check.observer import NumpyObserver, Observer
from pyshmem._check.regions import Addresses, Scatter
from pyshmem._check.report import numpy_caller, site_of
from pyshmem._check.statements import in_loop_condition
from pyshmem._runtime.job import Job, JobLocal, running_job

_checker = JobLocal(Checker)

os.register_at_fork(after_in_child=_core.stop_watching_numpy)  # A child is not a PE.


def start(job: Job) -> None:
    """Collective."""
    checker = _checker.get(job)
    observers.add(Observer(checker))
    heap = job.heaps["cpu"].memory
    _core.watch_numpy(NumpyObserver(checker), numpy_rules.callables(), heap.base, heap.base + heap.stride)


def note_access(job: Job, call: str, starts: Addresses, itemsize: int, *, writing: bool) -> None:
    """Records that the program's current line loaded or stored these elements of this PE's memory."""
    checker, frame = _checker.get(job), numpy_caller()
    site, area = site_of(call, frame), Scatter.of(starts, starts + itemsize)
    with checker.lock:
        checker.note_local(checker.log.latest, site, [area], writing, in_loop_condition(frame))
        checker.buffers.touch_results(site, area, writing)


def note_send(job: Job, pe: int, number: int) -> None:
    """Records that this PE is about to post a message of the PyTorch backend."""
    _note_message(job, records.SEND, pe, number)


def note_receive(job: Job, pe: int, number: int) -> None:
    """Records that the message has arrived, which puts this PE behind what its sender did before."""
    _note_message(job, records.RECEIVE, pe, number)


def _note_message(job: Job, kind: int, pe: int, number: int) -> None:
    if job is running_job():
        checker = _checker.get(job)
        with checker.unobserved():
            checker.note([(checker.log.stamp(), kind, pe, number)], polling=False)


def finish(job: Job) -> Exception | None:
    """Collective: completes all calls, and returns what has been found and not raised yet."""
    checker = _checker.get(job)
    site = site_of("finalize")

    def sync() -> None:
        job.quiet_all()
        job.runtime.leave(for_good=False)

    with checker.unobserved():
        checker.barrier(site, sync)
    return checker.take_error()
