"""One PE's state of checking, and the steps of which the rules are made."""

import collections
import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy

from pyshmem import _core, _trace
from pyshmem._base.errors import RaceError
from pyshmem._check import records, report
from pyshmem._check.arrays import Arrays
from pyshmem._check.buffers import Buffers
from pyshmem._check.log import SPAN_NAME, Log
from pyshmem._check.records import Access, Condition, Record
from pyshmem._check.regions import Area, Region
from pyshmem._check.replay import Race, find_races
from pyshmem._runtime.job import Job, failing_job_on_error

T = TypeVar("T")
_MAX_FETCHING = 1 << 16  # words, for each context


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call = ""  # the outermost
        self.unobserved = False  # within a call whose rule accounts for those that it makes
        self.findings: dict[str, None] = {}  # in order, without repeats

    def found(self, pe: int, what: str, first: str, second: str) -> None:
        self.findings[report.describe_misuse(pe, what, first, second)] = None


class Checker:
    def __init__(self, job: Job) -> None:
        self.job, self.thread, self.lock = job, _Thread(), threading.RLock()
        self.arrays, self.log = Arrays(), Log(job)
        # A method of our own would make a cycle, which would keep the job's memory past finalize.
        self.buffers = Buffers(functools.partial(self.thread.found, job.me))
        self.begun = self.ended = 0  # calls, of all threads
        self._contexts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)
        self._dropped: list[int] = []  # contexts
        self._peer_views: list[weakref.ref[Any]] = []
        self._kernel_uses = 0
        self._fetching: dict[int, set[tuple[int, int, Area]]] = {}  # by context: PEs, arrays and words

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        with self.lock:
            self.begun += 1
        self.thread.unobserved = True
        try:
            yield
        finally:
            self.thread.unobserved = False
            with self.lock:
                self.ended += 1

    def take_error(self) -> RaceError | None:
        """Returns an error for what this thread has found since the last call, if anything."""
        findings, self.thread.findings = list(self.thread.findings), {}
        return RaceError(report.summary(findings)) if findings else None

    def context(self, ctx: Any) -> int:
        if ctx is None:
            return 0
        with self.lock:
            if ctx not in self._contexts:
                self._contexts[ctx] = next(self._numbers)
                weakref.finalize(ctx, self._dropped.append, self._contexts[ctx])
            return self._contexts[ctx]

    def complete_dropped_contexts(self) -> None:
        """Records a quiet for each dropped context, which the library completes without a public call."""
        with self.lock:
            while self._dropped:
                context, stamp = self._dropped.pop(), self.log.stamp()
                self.quiet(report.site_of(self.thread.call), context, lambda: None, blocking=False)
                self.log.add((stamp, records.QUIET, context))

    def accesses(
        self,
        mode: int,
        ends: int,
        pe: int,
        regions: Iterable[Region],
        value: int | None = None,
        increment: int | None = None,
    ) -> list[Access]:
        """Returns the accesses to those regions that are symmetric; no other PE can reach the rest."""
        places = filter(None, map(self.arrays.locate, regions))
        return [Access(mode, ends, pe, *place, value, increment) for place in places]

    def observations(self, pe: int, regions: Iterable[Region], condition: Condition | None) -> list[Record]:
        stamp = self.log.stamp()
        return [(stamp, records.OBSERVE, pe, *at, condition) for at in map(self.arrays.locate, regions) if at]

    def observe_at_quiet(self, context: int, observations: list[Record]) -> None:
        """Defers the observations to the quiet, since an _nbi fetch may see any write before that."""
        with self.lock:
            words = self._fetching.setdefault(context, set())
            if len(words) < _MAX_FETCHING:
                words.update(observation[2:5] for observation in observations)
            else:
                self.log.suspend_race_detection()

    def note(self, noted: list[Record], polling: bool) -> None:
        with self.lock:
            # Another thread's call could rely on the earlier observation.
            alone = self.begun == self.ended + 1
            if not (polling and alone and self.log.merge_repeats(noted)):
                for record in noted:
                    self.log.add(record, polling)

    def note_local(
        self, stamp: int, site: str, areas: Iterable[Area], writing: bool, polling: bool = False
    ) -> None:
        """Records that this PE read or wrote its own memory, after it took `stamp`."""
        with self.lock:
            for found in filter(None, map(self.arrays.locate, areas)):
                self.log.local.add(stamp, site, *found, writing, polling)

    def note_operands(self, entered: int, site: str, read: list[Region], written: list[Region]) -> None:
        """A collective may read before the other PEs arrive, and read and write after they have left."""
        with self.lock:
            self.note_local(entered, site, read, writing=False)
            self.log.local.forget_repeats()
            self.note_local(self.log.latest, site, read, writing=False)
            self.note_local(self.log.latest, site, written, writing=True)

    def note_flags(self, regions: Iterable[Region]) -> None:
        """Records that this PE polls these words of its own."""
        with self.lock:
            for found in filter(None, map(self.arrays.locate, regions)):
                self.log.local.add_flags(*found)

    def touch(self, site: str, regions: Iterable[Region], writing: bool) -> None:
        with self.lock:
            for region in regions if self.buffers else ():
                self.buffers.touch(site, region, writing)

    def quiet(
        self,
        site: str,
        context: int | None,
        call: Callable[[], T],
        blocking: bool = True,
        pes: set[int] | None = None,
    ) -> T:
        """Runs `call`, which completes a context's calls or all contexts', to `pes` or to every PE."""
        with self.lock:
            compare = self.buffers.complete(site, context, blocking, pes)
            contexts = list(self._fetching) if context is None else [context]
            words = [word for number in contexts for word in self._fetching.pop(number, ())]
            if context is not None and pes is not None:
                self._fetching[context] = {word for word in words if word[0] not in pes}
                words = [word for word in words if word[0] in pes]
        result = call()
        if words:
            stamp = self.log.stamp()
            self.note([(stamp, records.OBSERVE, *word, None) for word in words], polling=False)
        compare()
        return result

    def sync(self, pes: Sequence[int], call: Callable[[], T]) -> T:
        stamp = self.log.stamp()
        result = self._run_collective(call)
        self.log.add((stamp, records.SYNC, list(pes)))
        return result

    def barrier(self, site: str, call: Callable[[], T]) -> T:
        """Runs `call`, which completes all work and synchronises all PEs, and then looks for races."""
        result = self._run_collective(lambda: self.quiet(site, None, call))
        with _trace.span(SPAN_NAME), failing_job_on_error("the exchange for PYSHMEM_CHECK"):
            self._suspend_if_untracked()
            with self.lock:
                exchange = self.log.drain()
            logs = exchange()
            found = self._gather_races(find_races(logs)) if logs else []
        self.thread.findings.update(dict.fromkeys(found))
        return result

    def track_peer_view(self, owner: Any) -> None:
        """Suspends race detection while `owner` lives, since PEs can then synchronise without a call."""
        self.log.suspend_race_detection(1)
        with self.lock:
            self._peer_views = [
                *(view for view in self._peer_views if view() is not None),
                weakref.ref(owner),
            ]

    def _gather_races(self, races: list[Race]) -> list[str]:
        """Collective. Describes all PEs' races, one for each pair of lines. Local ones differ by PE."""
        mine = {
            "\n".join(sorted(side.site for side in race)): report.describe_race(
                race, self.arrays.origin(race.first.access.array)
            )
            for race in races
        }
        count = numpy.array([len(mine)])
        _core.sum_reduce(count, count)
        return sorted(collections.ChainMap(*self.job.gather(mine)).values()) if count[0] else []

    def _suspend_if_untracked(self) -> None:
        if any(view() is not None for view in self._peer_views) or self.job.queue_pairs:
            self.log.suspend_race_detection()
        if (uses := self.job.runtime.checked_uses()) != self._kernel_uses:
            self._kernel_uses = uses
            self.log.suspend_race_detection()

    def _run_collective(self, call: Callable[[], T]) -> T:
        """Runs `call`. Another thread's call meanwhile has no order with it, and suspends race detection."""
        ended = self.ended
        result = call()
        if self.begun != ended + 1:
            self.log.suspend_race_detection()
        return result
