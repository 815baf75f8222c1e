"""Replays all PEs' records with vector clocks, and finds the accesses that nothing orders.

A call does not end when it is made, so an access notes the events at which it is known to be over: a quiet
by its own PE, or any PE's observation of a write ordered behind it. It precedes whatever follows one.
"""

import collections
import heapq
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pyshmem._check import records
from pyshmem._check.records import Access, Condition, Record, region_from
from pyshmem._check.regions import Region, RegionMap
from pyshmem._check.writes import Channel, History, Issued, Write, writes_seen

_MAX_RACES = 100

Place = tuple[int, int]  # a PE and an array


class Race(NamedTuple):
    first: Issued
    second: Issued


@dataclass(slots=True)
class _Context:
    pending: dict[int, list[Issued]] = field(default_factory=dict)  # by the call's target PE
    channels: dict[int, Channel] = field(default_factory=lambda: collections.defaultdict(Channel))


def find_races(logs: list[list[Record]]) -> list[Race]:
    """Returns one race for each pair of source lines. Each log must be sorted by stamp."""
    return _Replay(logs).run()


class _Replay:
    def __init__(self, logs: list[list[Record]]) -> None:
        self._left = [collections.deque(log) for log in logs]
        self._clocks = [[0] * len(logs) for _ in logs]
        self._contexts: list[dict[int, _Context]] = [collections.defaultdict(_Context) for _ in logs]
        self._arrivals: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)  # waiting, by team
        self._histories: dict[Place, RegionMap[dict[int, History]]] = collections.defaultdict(RegionMap)
        # By PE and mode, then by region and site: a loop's latest access stands for its earlier ones.
        self._accesses: dict[Place, dict[tuple[int, int], RegionMap[dict[str, Issued]]]] = {}
        # By sender and number: its clock, and the default context's puts that a fence put ahead.
        self._messages: dict[tuple[int, int], tuple[tuple[int, ...], Channel, int]] = {}
        self._remaining = _count_accesses(logs)
        self._races: dict[frozenset[str], Race] = {}

    def run(self) -> list[Race]:
        ready = sorted((log[0][0], pe) for pe, log in enumerate(self._left) if log)
        while ready and len(self._races) < _MAX_RACES:
            me = heapq.heappop(ready)[1]
            stamp, kind, *fields = self._left[me].popleft()
            self._clocks[me][me] += 1
            runnable = [me]
            if kind == records.ISSUE:
                self._issue(me, *fields)
            elif kind == records.LOCAL:
                self._local(me, *fields)
            elif kind == records.OBSERVE:
                pe, array, region, condition = fields
                if self._has_unreplayed_write(stamp, (pe, array)):
                    break
                self._observe(me, (pe, array), region_from(region), condition and Condition(*condition))
            elif kind == records.FENCE:
                for channel in self._contexts[me][fields[0]].channels.values():
                    channel.fenced = len(channel.sent)
            elif kind == records.QUIET:
                self._quiet(me, *fields)
            elif kind == records.SEND:
                channel = self._contexts[me][0].channels[fields[0]]
                self._messages[me, fields[1]] = tuple(self._clocks[me]), channel, channel.fenced
            elif kind == records.RECEIVE:
                if not self._receive(me, stamp, *fields):
                    break
            else:
                runnable = self._sync_team(me, *fields)
            for pe in runnable:
                if self._left[pe]:
                    heapq.heappush(ready, (self._left[pe][0][0], pe))
        return list(self._races.values())

    def _issue(self, me: int, site: str, context: int, target: int, accesses: list[Any]) -> None:
        clock, state = self._clocks[me], self._contexts[me][context]
        channel = state.channels[target]
        start = len(channel.sent)
        for mode, ends, pe, array, region, *known in accesses:
            issued = Issued(me, site, Access(mode, ends, pe, array, region_from(region), *known))
            self._compare(issued, clock)
            if mode in records.WRITING:
                announced = channel.sent[start:] if mode == records.SIGNAL else []
                fenced = channel.fenced if pe == target and ends == records.ON_DELIVERY else 0
                self._publish(Write(issued, tuple(clock), channel, fenced, announced))
            if ends == records.ON_RETURN:
                issued.ended[me] = clock[me]
                if mode == records.FETCH:  # It has been applied, and so has what a fence put before it.
                    channel.deliver(channel.fenced, me, clock[me])
            else:
                state.pending.setdefault(target, []).append(issued)
            if ends == records.ON_DELIVERY:
                channel.sent.append(issued)

    def _local(self, me: int, site: str, accesses: list[Access]) -> None:
        clock = self._clocks[me]
        for access in accesses:
            self._compare(Issued(me, site, access, {me: clock[me]}), clock)

    def _compare(self, new: Issued, clock: list[int]) -> None:
        mode, _, pe, array, region, *_ = new.access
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
                    elif self._precedes_remaining(old):
                        del latest[old.site]
                if not latest:
                    theirs.remove(other)
        maps.setdefault((new.by, mode), RegionMap()).setdefault(region, {})[new.site] = new
        remaining = self._remaining[pe, array]
        remaining[new.by] -= 1
        if not remaining[new.by]:
            del remaining[new.by]

    def _precedes_remaining(self, old: Issued) -> bool:
        """Whether `old` precedes all remaining accesses. Keeping such ones would take quadratic time."""
        remaining = self._remaining[old.access.pe, old.access.array]
        return all(pe == old.by or old.precedes(self._clocks[pe]) for pe in remaining)

    def _publish(self, write: Write) -> None:
        _, _, pe, array, region, *_ = write.issued.access
        history = self._histories[pe, array].setdefault(region, {}).setdefault(write.issued.by, History())
        history.append(write)

    def _observe(self, me: int, place: Place, watched: Region, condition: Condition | None) -> None:
        found = [
            (region, history)
            for region, histories in self._histories[place].near(watched)
            if region.overlaps(watched)
            for history in histories.values()
        ]
        if any(region != watched for region, _ in found):
            condition = None
        histories = [history for _, history in found]
        firsts = [history.seen.get((me, watched), 0) for history in histories]
        ends = writes_seen(histories, firsts, condition, self._clocks[me])
        for history, first, end in zip(histories, firsts, ends, strict=True):
            for write in history.writes[first:end]:
                self._acquire(me, write, watched.nbytes)
            history.seen[me, watched] = end

    def _acquire(self, me: int, write: Write, nbytes: int) -> None:
        clock = self._clocks[me]
        clock[:] = map(max, clock, write.clock)
        write.channel.deliver(write.fenced, me, clock[me])
        for issued in write.announced:
            issued.ended.setdefault(me, clock[me])
        # One element of a put says nothing of the others.
        write.seen_bytes[me] = write.seen_bytes.get(me, 0) + nbytes
        if write.seen_bytes[me] >= write.issued.access.region.nbytes:
            write.issued.ended.setdefault(me, clock[me])

    def _receive(self, me: int, stamp: int, pe: int, number: int) -> bool:
        """Returns False if the replay holds the sender at a sync, as in `_has_unreplayed_write`."""
        if (pe, number) not in self._messages:  # Usually it was sent before the last barrier.
            earlier = itertools.takewhile(lambda record: record[0] <= stamp, self._left[pe])
            return not any(record[1] == records.SEND and record[3] == number for record in earlier)
        clock, (theirs, channel, fenced) = self._clocks[me], self._messages.pop((pe, number))
        clock[:] = map(max, clock, theirs)
        channel.deliver(fenced, me, clock[me])
        return True

    def _quiet(self, me: int, context: int | None, pes: list[int] | None = None) -> None:
        contexts = self._contexts[me]
        for state in contexts.values() if context is None else [contexts[context]]:
            for pe in list(state.pending) if pes is None else pes:
                for issued in state.pending.pop(pe, ()):
                    issued.ended.setdefault(me, self._clocks[me][me])

    def _sync_team(self, me: int, pes: list[int]) -> list[int]:
        """Returns the PEs that may go on."""
        team = tuple(pes)
        self._arrivals[team].append(me)
        if len(self._arrivals[team]) < len(team):
            return []
        joined = [max(times) for times in zip(*(self._clocks[pe] for pe in team), strict=True)]
        for pe in team:
            self._clocks[pe][:] = joined
        return self._arrivals.pop(team)

    def _has_unreplayed_write(self, stamp: int, place: Place) -> bool:
        """Whether a PE that the replay holds at a sync had written to `place` by `stamp`.

        A collective on a stream lets its caller run ahead. What was seen is then in doubt, as is all after.
        """
        for pe in (pe for waiting in self._arrivals.values() for pe in waiting):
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
    """Counts the accesses to each place, by the PE that makes them."""
    counts: dict[Place, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for by, log in enumerate(logs):
        for record in log:
            for _, _, pe, array, *_ in record[-1] if record[1] in (records.ISSUE, records.LOCAL) else ():
                counts[pe, array][by] += 1
    return counts
