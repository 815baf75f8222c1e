"""The slots of teams' scratch memory, and how a new team's members agree on one that all have free."""

import gc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pyshmem import _core
from pyshmem._memory.drop_tracker import set_bits
from pyshmem._runtime.job import JobLocal, current_job, failing_job_on_error

_WORD = 64  # A vote is one word, with a bit for each slot.
_ALL = 2**_WORD - 1
_PREFERRED_SLOTS = 8  # Dropped teams are looked for once these are taken, since they have the most memory.


@dataclass(frozen=True)
class Membership:
    """What a PE holds of a team that it is in."""

    pes: tuple[int, ...]  # of the job, by rank
    rank: int
    slot: int
    handle: _core.TeamHandle
    # For pyshmem.ops: a workspace for each device, the calls that have run, and the weights compared.
    workspaces: dict[str, Any] = field(default_factory=dict)
    calls: dict[str, Any] = field(default_factory=dict)
    replicas: dict[str, None] = field(default_factory=dict)

    @classmethod
    def join(cls, pes: Sequence[int], slot: int) -> "Membership":
        return cls(tuple(pes), pes.index(current_job().me), slot, _core.TeamHandle(pes, slot))

    def destroy(self) -> None:
        job = current_job()
        if not job.runtime.reported:
            job.backlog.wait(self.slot)
        while self.workspaces and not job.runtime.reported:
            self.workspaces.popitem()[1].close()
        _made.get().pop(self.slot, None)
        self.handle.destroy()
        job.free_count += 1

    def retire(self, count: Any) -> None:
        """Ends this PE's use of the team, and waits for no other. Every member must do so, or none.

        `count` is a symmetric word that holds 0, in which each member learns how many have. Once all have, it
        frees the slot by itself, so a vote of any PEs can.
        """
        job = current_job()
        if self.handle.captured:  # A graph may still use it.
            return
        job.backlog.wait(self.slot)
        self.handle.finish()
        for workspace in self.workspaces.values():
            workspace.close()
        with job.lock:
            del _made.get()[self.slot]
            _retired.get()[self.slot] = self, count
        job.runtime.quiet_host()
        for pe in self.pes:
            _core.atomic_inc(count, pe)
        job.runtime.quiet_host()  # A member that votes with this PE later will have heard.


# By slot, the teams that this PE has made and has not destroyed, each with the program's object for it.
_made: "JobLocal[dict[int, tuple[weakref.ref[Any], Membership]]]" = JobLocal(lambda _: {})
# By slot, the teams that this PE has retired from, each with its count.
_retired: "JobLocal[dict[int, tuple[Membership, Any]]]" = JobLocal(lambda _: {})


def _free_retired() -> None:
    job, retired = current_job(), _retired.get()
    for slot, (member, count) in retired.copy().items():
        size = len(member.pes)
        if _core.atomic_compare_swap(count, size, 0, job.me) == size:  # Only one thread succeeds.
            del retired[slot]
            member.workspaces.clear()
            member.handle.destroy(collective=False)
            job.free_count += 1


@dataclass(frozen=True)
class SlotVote:
    """A collective call that makes teams. All its `voters` make the same calls of this."""

    description: str
    voters: Sequence[int]
    agree: Callable[[int], int]  # returns the AND of the voters' words

    def join(self, owner: object, pes: Sequence[int]) -> Membership | None:
        """Returns None if this PE is not among `pes`. The team can be reclaimed once `owner` is dropped."""
        job = current_job()
        joins = job.me in pes
        while True:  # A thread that makes another team may take the slot first.
            slot = self._choose(len(pes) if joins else 0)
            with job.lock:
                is_free = _core.free_team_slots(slot - slot % _WORD) >> slot % _WORD & 1
                member = Membership.join(pes, slot) if joins and is_free else None
            if self.agree(member is not None or not joins):
                if member:
                    _made.get()[slot] = weakref.ref(owner), member
                return member
            if member:
                member.handle.abandon()

    def _choose(self, size: int) -> int:
        """Returns the first slot that is free on every PE that joins a team. `size` is 0 on the others."""
        slot = self._first_free(size)
        if slot is None or slot >= _PREFERRED_SLOTS:
            self._reclaim()
            slot = self._first_free(size)
        if slot is None:
            gc.collect()
            self._reclaim()
            slot = self._first_free(size)
        if slot is None:
            raise MemoryError(
                f"a PE can be in at most {_core.MAX_TEAMS} teams at once, and only the first "
                f"{_core.FIRST_SMALL_SLOT} may have over {_core.MAX_SMALL_SLOT_MEMBERS} PEs; destroy some"
            )
        return slot

    def _first_free(self, size: int) -> int | None:
        for first in range(0, _core.MAX_TEAMS, _WORD):
            fits = first < _core.FIRST_SMALL_SLOT or size <= _core.MAX_SMALL_SLOT_MEMBERS
            if slots := self.agree(_ALL if not size else _core.free_team_slots(first) if fits else 0):
                return first + (slots & -slots).bit_length() - 1
        return None

    def _reclaim(self) -> None:
        """Destroys the teams that all their PEs have retired from or, among the voters, have dropped."""
        job, made, voters = current_job(), _made.get(), set(self.voters)
        _free_retired()
        with job.lock:
            dropped = {
                slot: member
                for slot, (owner, member) in made.copy().items()
                if owner() is None and not member.handle.captured and voters.issuperset(member.pes)
            }
            words = [_core.free_team_slots(first) for first in range(0, _core.MAX_TEAMS, _WORD)]
        for slot in dropped:
            words[slot // _WORD] |= 1 << slot % _WORD
        # A word needs a vote only if some voter has dropped a team in it.
        untouched = self.agree(_ALL & ~sum({1 << slot // _WORD for slot in dropped}))
        for index in set_bits(_ALL & ~untouched):
            for bit in set_bits(self.agree(words[index])):
                slot = index * _WORD + bit
                with job.lock:  # A thread that makes another team may have come first.
                    claimed = slot in made and made[slot][1] is dropped.get(slot) and made.pop(slot)
                if claimed:
                    with failing_job_on_error(self.description):
                        dropped[slot].destroy()
