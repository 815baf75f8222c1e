"""PYSHMEM_CHECK for host calls: finds missing synchronisation. See docs/checking.md.

`rules` says what each call does. `buffers` finds one PE's mistakes as they happen. `log` keeps the records
that the PEs exchange at barriers, and `replay` finds the races among those.
"""

from .. import _job, _observers
from .checker import Checker
from .observer import Observer
from .report import site_of


def start(job: _job.Job) -> None:
    """Collective."""
    checker = job.cache[Checker] = Checker(job)
    _observers.add(Observer(checker))


def finish(job: _job.Job) -> Exception | None:
    """Collective: completes all calls, and returns what has been found and not raised yet."""
    checker: Checker = job.cache[Checker]

    site = site_of("finalize")

    def meet() -> None:
        job.quiet_all()
        job.runtime.leave(for_good=False)

    with checker.unobserved():
        checker.barrier(site, meet)
    return checker.verdict()
