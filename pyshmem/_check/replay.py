"""Replays all PEs' records with vector clocks, and finds the accesses that nothing orders.

A call does not end when it is made, so an access notes the events at which it is known to be over: a quiet
by its own PE, or any PE's sight of a write that was ordered behind it. It precedes whatever follows one.
"""

import collections
import heapq
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import records
from .records import Access, Condition, Record, region_from
from .regions import Region, RegionMap

# In the order of Cmp.
_COMPARISONS: tuple[Any, ...] = (operator.eq, operator.ne, operator.gt, operator.ge, operator.lt, operator.le)
_MOST_RACES = 100

Place = tuple[int, int]  # a PE and an array


@dataclass(slots=True, eq=False)
class Issued:
    by: int
    site: str
    access: Access
    ended: dict[int, int] = field(default_factory=dict)  # by PE, the time from which it knew

    def precedes(self, clock: list[int]) -> bool:
        return any(clock[pe] >= time for pe, time in self.ended.items())


class Race(NamedTuple):
    first: Issued
    second: Issued


@dataclass(slots=True)
class _Channel:
    """The puts and atomics from one context to one PE."""

    sent: list[Issued] = field(default_factory=list)
    fenced: int = 0  # how many lie before the last fence
    known: dict[int, int] = field(default_factory=dict)  # by PE, how many it knows to have arrived

    def deliver(self, count: int, pe: int, time: int) -> None:
        """That PE learns that the first `count` have arrived."""
        known = self.known.get(pe, 0)
        for issued in self.sent[known:count]:
            issued.ended.setdefault(pe, time)
        self.known[pe] = max(known, count)


@dataclass(slots=True)
class _Write:
    """What a PE learns by seeing it."""

    issued: Issued
    clock: tuple[int, ...]
    channel: _Channel
    fenced: int
    announced: list[Issued]
    seen_bytes: dict[int, int] = field(default_factory=dict)  # by PE


@dataclass(slots=True)
class _History:
    """One PE's writes to one region."""

    writes: list[_Write] = field(default_factory=list)
    stores_only: bool = True  # of known values
    seen: dict[tuple[int, Region], int] = field(default_factory=dict)  # how many, by PE and what it watched


@dataclass(slots=True)
class _Context:
    pending: list[Issued] = field(default_factory=list)
    channels: dict[int, _Channel] = field(default_factory=lambda: collections.defaultdict(_Channel))


def find_races(logs: list[list[Record]]) -> list[Race]:
    """One for each pair of source lines. A log is in the order of its stamps."""
    return _Replay(logs).run()


class _Replay:
    def __init__(self, logs: list[list[Record]]) -> None:
        self._left = [collections.deque(log) for log in logs]
        self._clocks = [[0] * len(logs) for _ in logs]
        self._contexts: list[dict[int, _Context]] = [collections.defaultdict(_Context) for _ in logs]
        self._meetings: dict[range, list[int]] = collections.defaultdict(list)  # who is waiting, by team
        self._histories: dict[Place, RegionMap[dict[int, _History]]] = collections.defaultdict(RegionMap)
        # By PE and mode, then by region and site: a loop's latest access stands for its earlier ones.
        self._accesses: dict[Place, dict[tuple[int, int], RegionMap[dict[str, Issued]]]] = {}
        self._to_come = _count_accesses(logs)
        self._races: dict[frozenset[str], Race] = {}

    def run(self) -> list[Race]:
        ready = sorted((log[0][0], pe) for pe, log in enumerate(self._left) if log)
        while ready and len(self._races) < _MOST_RACES:
            me = heapq.heappop(ready)[1]
            stamp, kind, *fields = self._left[me].popleft()
            self._clocks[me][me] += 1
            going_on = [me]
            if kind == records.ISSUE:
                self._issue(me, *fields)
            elif kind == records.SEE:
                pe, array, region, condition = fields
                if self._held_back(stamp, (pe, array)):
                    break
                self._see(me, (pe, array), region_from(region), condition)
            elif kind == records.FENCE:
                for channel in self._contexts[me][fields[0]].channels.values():
                    channel.fenced = len(channel.sent)
            elif kind == records.QUIET:
                self._quiet(me, fields[0])
            else:
                going_on = self._meet(me, *fields)
            for pe in going_on:
                if self._left[pe]:
                    heapq.heappush(ready, (self._left[pe][0][0], pe))
        return list(self._races.values())

    def _issue(self, me: int, site: str, context: int, target: int, accesses: list[Any]) -> None:
        clock, state = self._clocks[me], self._contexts[me][context]
        channel = state.channels[target]
        start = len(channel.sent)
        for mode, ends, pe, array, region, value in accesses:
            issued = Issued(me, site, Access(mode, ends, pe, array, region_from(region), value))
            self._compare(issued, clock)
            if mode in records.WRITING:
                announced = channel.sent[start:] if mode == records.SIGNAL else []
                fenced = channel.fenced if pe == target and ends == records.ON_DELIVERY else 0
                self._publish(_Write(issued, tuple(clock), channel, fenced, announced))
            if ends == records.ON_RETURN:
                issued.ended[me] = clock[me]
                if mode == records.FETCH:  # It has been applied, and so has what a fence put before it.
                    channel.deliver(channel.fenced, me, clock[me])
            else:
                state.pending.append(issued)
            if ends == records.ON_DELIVERY:
                channel.sent.append(issued)

    def _compare(self, new: Issued, clock: list[int]) -> None:
        mode, _, pe, array, region, _ = new.access
        maps = self._accesses.setdefault((pe, array), {})
        for (by, their_mode), theirs in maps.items():
            if by == new.by or their_mode not in records.CONFLICTS[mode]:
                continue
            for other, latest in list(theirs.near(region)):
                for old in list(latest.values()):
                    if not old.precedes(clock):
                        sites = frozenset((old.site, new.site))
                        if sites not in self._races and other.overlaps(region):
                            self._races[sites] = Race(old, new)
                    elif self._settled(old):
                        del latest[old.site]
                if not latest:
                    theirs.remove(other)
        maps.setdefault((new.by, mode), RegionMap()).setdefault(region, {})[new.site] = new
        to_come = self._to_come[pe, array]
        to_come[new.by] -= 1
        if not to_come[new.by]:
            del to_come[new.by]

    def _settled(self, old: Issued) -> bool:
        """Whether it precedes all that is to come. Keeping such accesses would take quadratic time."""
        to_come = self._to_come[old.access.pe, old.access.array]
        return all(pe == old.by or old.precedes(self._clocks[pe]) for pe in to_come)

    def _publish(self, write: _Write) -> None:
        _, _, pe, array, region, value = write.issued.access
        history = self._histories[pe, array].setdefault(region, {}).setdefault(write.issued.by, _History())
        history.writes.append(write)
        history.stores_only &= value is not None

    def _see(self, me: int, place: Place, watched: Region, condition: Condition | None) -> None:
        """Takes every earlier write to have been seen, bar stores whose values show that they were not."""
        found = [
            (region, history)
            for region, histories in self._histories[place].near(watched)
            if region.overlaps(watched)
            for history in histories.values()
        ]
        if not all(history.stores_only and region == watched for region, history in found):
            condition = None
        for _, history in found:
            first, end = history.seen.get((me, watched), 0), len(history.writes)
            while condition and end > first and not _satisfies(history.writes[end - 1], condition):
                end -= 1
            for write in history.writes[first:end]:
                self._learn(me, write, watched.nbytes)
            history.seen[me, watched] = end

    def _learn(self, me: int, write: _Write, nbytes: int) -> None:
        clock = self._clocks[me]
        clock[:] = map(max, clock, write.clock)
        write.channel.deliver(write.fenced, me, clock[me])
        for issued in write.announced:
            issued.ended.setdefault(me, clock[me])
        # One element of a put says nothing of the others.
        write.seen_bytes[me] = write.seen_bytes.get(me, 0) + nbytes
        if write.seen_bytes[me] >= write.issued.access.region.nbytes:
            write.issued.ended.setdefault(me, clock[me])

    def _quiet(self, me: int, context: int | None) -> None:
        contexts = self._contexts[me]
        for state in contexts.values() if context is None else [contexts[context]]:
            for issued in state.pending:
                issued.ended.setdefault(me, self._clocks[me][me])
            state.pending.clear()

    def _meet(self, me: int, first: int, step: int, size: int) -> list[int]:
        """Returns the PEs that may go on."""
        team = range(first, first + step * size, step)
        self._meetings[team].append(me)
        if len(self._meetings[team]) < size:
            return []
        joined = [max(times) for times in zip(*(self._clocks[pe] for pe in team), strict=True)]
        for pe in team:
            self._clocks[pe][:] = joined
        return self._meetings.pop(team)

    def _held_back(self, stamp: int, place: Place) -> bool:
        """Whether a write there was made by then, by a PE that the replay still holds at a meeting.

        A collective on a stream lets its caller run ahead. What was seen is then in doubt, as is all after.
        """
        for pe in (pe for waiting in self._meetings.values() for pe in waiting):
            for record in self._left[pe]:
                if record[0] > stamp:
                    break
                accesses = record[-1] if record[1] == records.ISSUE else ()
                if any(
                    mode in records.WRITING and (to, array) == place for mode, _, to, array, *_ in accesses
                ):
                    return True
        return False


def _count_accesses(logs: list[list[Record]]) -> dict[Place, collections.Counter[int]]:
    """Each place's, by the PE that makes them."""
    counts: dict[Place, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for by, log in enumerate(logs):
        for record in log:
            for _, _, pe, array, *_ in record[-1] if record[1] == records.ISSUE else ():
                counts[pe, array][by] += 1
    return counts


def _satisfies(write: _Write, condition: Condition) -> bool:
    return bool(_COMPARISONS[condition[0]](write.issued.access.value, condition[1]))
