"""Adds a chunk of memory to a heap, on all PEs or on none."""

import collections
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from . import _core, _host
from ._errors import SharedFailure, TransportError
from ._mesh import Mesh

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]

_REFUSALS = (MemoryError, TransportError, RuntimeError)


@dataclass(frozen=True)
class Growth:
    """Each step is collective. If any PE fails, all raise SharedFailure, and the heap is as it was."""

    heap: _core.Heap
    device: _core.Device | None
    mesh: Mesh
    gather: Gather  # every PE's JSON value

    def add(self, runtime: _core.Runtime, size: int, *, sparse: bool = False) -> None:
        """Host memory that is `sparse` is taken only as it is touched."""
        self.map(size, sparse=sparse)
        self.publish(runtime, size, sparse=sparse)

    def map(self, size: int, *, sparse: bool) -> None:
        """Creates this PE's chunk, and attaches its neighbours'."""
        created: list[int] = []
        try:
            if not sparse and self.device is None:
                # All ask before any takes, so that one PE's share is not counted against another's.
                require_ram(size, self.gather(_host.available_memory()))
            self._all(lambda: created.append(self.heap.create(size, sparse)))
            self._all(lambda: self._attach(size, created[0]))
        except SharedFailure:
            self.heap.discard(size)
            raise
        finally:
            for fd in created:
                os.close(fd)

    def publish(self, runtime: _core.Runtime, size: int, *, sparse: bool) -> None:
        """Registers the chunk with the network, and tells every PE its keys."""
        try:
            cards = self._all(
                lambda: runtime.enroll(self.heap, size, sparse, secrets.randbits(32), self.device)
            )
        except SharedFailure:
            runtime.withdraw()
            self.heap.discard(size)
            raise
        runtime.commit(self.heap, size, [tuple(card) for card in cards])

    def _attach(self, size: int, own: int) -> None:
        refusal = None
        for pe, fd in self.mesh.exchange(own):
            try:
                if self.heap.maps(pe):
                    self.heap.attach(pe, size, fd)
            except _REFUSALS as error:
                refusal = error  # The exchange must go on.
        if refusal:
            raise refusal

    def _all(self, step: Callable[[], T]) -> list[T]:
        try:
            mine: list[Any] = [None, step()]
        except _REFUSALS as error:
            mine = [[isinstance(error, kind) for kind in _REFUSALS].index(True), str(error)]
        outcomes = self.gather(mine)
        for pe, (kind, outcome) in enumerate(outcomes):
            if kind is not None:
                raise SharedFailure(_REFUSALS[kind](f"on PE {pe}: {outcome}"))
        return [outcome for _, outcome in outcomes]


def require_ram(size: int, pools: list[dict[str, int]]) -> None:
    """`pools` holds every PE's `available_memory`, so all come to the same end."""
    sharers = collections.Counter(name for theirs in pools for name in theirs)
    for pe, theirs in enumerate(pools):
        for name, available in theirs.items():
            if size * sharers[name] > available:
                raise SharedFailure(
                    MemoryError(
                        f"the {name.split()[0]} of PE {pe} has {available} bytes available, and its "
                        f"{sharers[name]} PEs need {size} more each"
                    )
                )
