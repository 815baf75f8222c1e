"""The deadline of `init`, whose steps block in libraries that cannot be interrupted."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import SupportsFloat

from pyshmem import _core
from pyshmem._base import launcher, settings


@contextlib.contextmanager
def watching(
    timeout: SupportsFloat | None,
    at_least: float,
    rank: int,
    awaited: Sequence[int],
    *,
    whole_launch: bool = False,
) -> Iterator[None]:
    """Ends the process if the steps within outlast the timeout, or if an awaited process has exited.

    `rank` and `awaited` are the launcher's ranks. With `whole_launch`, all its processes are awaited.
    """
    names, (timeout_ns, default) = launcher.variables(), settings.start_timeout(timeout)
    watch = _core.StartWatch(
        launcher.process(),
        names.rank if names else "PMIX_RANK",
        rank,
        list(awaited),
        int(os.environ.get(names.local_size, 0)) if names and whole_launch else 0,
        timeout_ns and max(timeout_ns, int(at_least * 1e9)),
        default,
    )
    try:
        yield
    finally:
        watch.stop()


def watching_launch(
    timeout: SupportsFloat | None, at_least: float
) -> contextlib.AbstractContextManager[None]:
    """Bounds steps that need every process of the launcher."""
    return watching(
        timeout, at_least, int(launcher.rank() or 0), range(launcher.size() or 1), whole_launch=True
    )
