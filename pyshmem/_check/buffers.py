"""The local operands of this PE's _nbi calls, which the program must leave alone until a quiet."""

import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy

from pyshmem import _core
from pyshmem._base.operands import Array, on_gpu
from pyshmem._check.regions import Area, Region, RegionMap
from pyshmem._check.snapshots import Snapshot, Snapshots

_CAPACITY = 1 << 16  # for each context
_MAX_HELD = 64 << 20  # bytes of NumPy's memory that operands keep alive


@dataclass(slots=True, eq=False)
class _PendingOperand:
    site: str
    region: Region
    owner: Callable[[], Array | None]  # None once the memory is gone, and its addresses may be another's
    pes: set[int]  # whose calls use it
    contents: int | Snapshot | None = None  # of a source: a checksum, or a copy from the GPU

    def changed_on_host(self) -> bool:
        held = self.owner()  # for as long as it is read
        return held is not None and isinstance(self.contents, int) and self.contents != _checksum(self.region)


@dataclass
class _Context:
    sources: RegionMap[_PendingOperand] = field(default_factory=RegionMap)
    results: RegionMap[_PendingOperand] = field(default_factory=RegionMap)
    pending: list[_PendingOperand] = field(default_factory=list)
    held: int = 0


class Buffers:
    """Passes each misuse to `report`, as a description and the two call sites."""

    def __init__(self, report: Callable[[str, str, str], None]) -> None:
        self._report = report
        self._contexts: dict[int, _Context] = {}
        self._held = 0
        self._results_span: tuple[int, int] | None = None  # from the lowest on the host to the highest
        self.snapshots: Snapshots | None = None

    def __bool__(self) -> bool:
        return bool(self._contexts)

    def touch(self, site: str, region: Region, writing: bool) -> None:
        """Checks another call's read or write of `region` against the pending operands."""
        self.touch_results(site, region, writing)
        for state in self._contexts.values() if writing else ():
            for pending in _overlapping(state.sources, region):
                pending.contents = None
                self._report("a source was overwritten before quiet", pending.site, site)

    def touch_results(self, site: str, area: Area, writing: bool) -> None:
        """Checks only pending results. That suffices for NumPy, since checksums reveal changed sources."""
        for state in self._contexts.values():
            for pending in _overlapping(state.results, area):
                verb = "overwritten" if writing else "used"
                self._report(f"a result was {verb} before quiet had completed it", pending.site, site)

    def add_pending(
        self, site: str, context: int, pe: int, array: Array, region: Region, is_result: bool
    ) -> None:
        state = self._contexts.get(context) or self._contexts.setdefault(context, _Context())
        if len(state.pending) == _CAPACITY:
            return
        new = _PendingOperand(site, region, lambda: array, {pe})
        operands = state.results if is_result else state.sources
        pending = operands.setdefault(region, new)
        if pending.owner() is None:
            operands.remove(region)
            pending = operands.setdefault(region, new)
        if pending is not new:
            pending.pes.add(pe)
            if pending.changed_on_host():
                self._changed(pending, site)
            return
        state.pending.append(new)
        self._hold(state, new, array)
        if is_result and not on_gpu(array):
            low, high = self._results_span or region[:2]
            self._watch_results((min(low, region.low), max(high, region.high)))
        elif not on_gpu(array):
            new.contents = _checksum(region)
        elif not is_result and self.snapshots:
            new.contents = self.snapshots.take(array, region)

    def complete(
        self, site: str, context: int | None, blocking: bool, pes: set[int] | None = None
    ) -> Callable[[], None]:
        """Call this before a quiet of one context or all, since afterwards peers may write to a source.

        Call the result once the quiet has returned.
        """
        copied: list[tuple[_PendingOperand, Snapshot]] = []
        for number in list(self._contexts) if context is None else self._contexts.keys() & {context}:
            for pending in self._take(number, pes):
                if pending.changed_on_host():
                    self._changed(pending, site)
                elif blocking and isinstance(pending.contents, Snapshot) and pending.contents.take_again():
                    copied.append((pending, pending.contents))
        if not self._contexts:
            self._watch_results(None)

        def compare() -> None:
            for pending, snapshot in copied:
                if snapshot.differs():
                    self._changed(pending, site)

        return compare

    def forget(self) -> None:
        self._contexts.clear()
        self._held = 0
        self._watch_results(None)

    def _take(self, context: int, pes: set[int] | None) -> list[_PendingOperand]:
        """Removes and returns the operands that only calls to `pes` use; with None, all."""
        state = self._contexts.pop(context)
        done = [pending for pending in state.pending if pes is None or pending.pes <= pes]
        if pes is None or len(done) == len(state.pending):
            self._held -= state.held
            return done
        self._contexts[context] = state
        for pending in state.pending:
            pending.pes -= pes
        for operands in (state.sources, state.results):
            for pending in done:
                if any(other is pending for _, other in operands.near(pending.region)):
                    operands.remove(pending.region)
        state.pending = [pending for pending in state.pending if pending.pes]
        return done

    def _watch_results(self, span: tuple[int, int] | None) -> None:
        self._results_span = span
        _core.watch_results(*span or (0, 0))

    def _hold(self, state: _Context, pending: _PendingOperand, array: Array) -> None:
        """Keeps the operand alive, but only up to a limit, or a loop's temporaries would pile up."""
        owner = array.base if isinstance(array.base, numpy.ndarray) else array
        if not (isinstance(owner, numpy.ndarray) and owner.flags.owndata):
            return
        if self._held + owner.nbytes > _MAX_HELD:
            pending.owner = weakref.ref(owner)
        else:
            self._held += owner.nbytes
            state.held += owner.nbytes

    def _changed(self, pending: _PendingOperand, site: str) -> None:
        pending.contents = None
        self._report("a source was changed before quiet, between these two calls", pending.site, site)


def _overlapping(operands: RegionMap[_PendingOperand], region: Area) -> Iterator[_PendingOperand]:
    for other, pending in list(operands.near(region)):
        if pending.owner() is None:
            operands.remove(other)
        elif other.overlaps(region):
            yield pending


def _checksum(region: Region) -> int:
    view: Any = region.view()
    return zlib.crc32(view.tobytes() if region.axes else view)
