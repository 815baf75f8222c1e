"""What start-up needs from a launcher: ranks, an allgather and a deadline."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, SupportsFloat, TypeVar

from pyshmem import _core
from pyshmem._base.errors import TransportError
from pyshmem._system import limits

T = TypeVar("T")

# Processes take a while to start, however short the timeout for their calls.
MIN_START_SECONDS = 10

# The other PEs raise these errors as they are, and any other as a RuntimeError.
_FORWARDED_ERRORS = {kind.__name__: kind for kind in (TransportError, MemoryError)}


class Bootstrap(ABC):
    """Out-of-band communication among the PEs of a job, during `init` only.

    An implementation supplies `_allgather` and `_deadline`. A job of one PE calls neither.
    """

    def __init__(self, me: int, n: int, launcher_rank: int) -> None:
        if n > _core.MAX_PES:
            raise ValueError(f"a job may have at most {_core.MAX_PES} PEs, not {n}")
        self.me, self.n = me, n
        self.launcher_rank = launcher_rank  # among all the launcher's processes, which may form several jobs

    @abstractmethod
    def _allgather(self, value: Any) -> list[Any]:
        """Collective. Returns every PE's value, by rank. It is made of plain values and records."""

    @abstractmethod
    def _deadline(
        self, timeout: SupportsFloat | None, at_least: float
    ) -> contextlib.AbstractContextManager[None]:
        """Implements `deadline`."""

    def deadline(
        self, timeout: SupportsFloat | None, at_least: float = MIN_START_SECONDS
    ) -> contextlib.AbstractContextManager[None]:
        """Ends the process if the steps within outlast the timeout, or wait for a PE that has exited."""
        return self._deadline(timeout, at_least) if self.n > 1 else contextlib.nullcontext()

    def allgather(self, value: T) -> list[T]:
        """Collective. Returns every PE's value, by rank."""
        return self.gather(lambda: value)

    def barrier(self) -> None:
        self.allgather(None)

    def gather(self, compute: Callable[[], T]) -> list[T]:
        """Collective. Returns every PE's result. If `compute` raises on any PE, this raises on all."""
        try:
            with limits.annotating_errors():
                mine = compute()
        except Exception as error:
            if self.n > 1:
                self._allgather((False, (type(error).__name__, str(error))))
            raise
        if self.n == 1:
            return [mine]
        outcomes = self._allgather((True, mine))
        for pe, (succeeded, outcome) in enumerate(outcomes):
            if not succeeded:
                name, text = outcome
                if kind := _FORWARDED_ERRORS.get(name):
                    raise kind(f"on PE {pe}: {text}")
                raise RuntimeError(f"PE {pe} could not start: {name}: {text}")
        return [outcome for _, outcome in outcomes]

    def run(self, compute: Callable[[], T]) -> T:
        """As `gather`, but returns only this PE's result, which is not sent and so need not be picklable."""
        own: list[T] = []
        self.gather(lambda: own.append(compute()))
        return own[0]
