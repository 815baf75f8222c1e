"""Teams: subsets of the PEs that make collective calls together."""

import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Self, SupportsIndex, overload

import numpy

from pyshmem import _core
from pyshmem._api import query
from pyshmem._api.team_slots import Membership, SlotVote
from pyshmem._base.observers import observed
from pyshmem._base.operands import Array
from pyshmem._base.types import HostArray
from pyshmem._runtime.job import JobLocal, checking_arguments, current_job

if TYPE_CHECKING:
    from pyshmem._api.contexts import Ctx

_rendezvous_lock = JobLocal(lambda _: threading.Lock())  # A PE has one ballot for each other PE.
_serial_numbers = itertools.count()
teams_by_key: "weakref.WeakValueDictionary[str, Team]" = weakref.WeakValueDictionary()


class Team:
    """A team, as one PE sees it. It is false on PEs outside it, and once it has been destroyed.

    Teams come from `Team.of`, or from splitting TEAM_WORLD or another team. One that all its PEs have dropped
    is destroyed when they next need its place.
    """

    def __init__(self, *, _name: str = "") -> None:
        self._name = _name  # of a predefined team
        self._membership: Membership | None = None
        # torch.compile takes a string for a constant, but no object.
        self._key = f"team {next(_serial_numbers)}"
        teams_by_key[self._key] = self

    def __bool__(self) -> bool:
        return self._membership is not None and self._membership.handle.alive

    def __repr__(self) -> str:
        return self._name or (
            f"<Team of PEs {list(self._member().pes)}>" if self else "<Team without this PE>"
        )

    def my_pe(self) -> int:
        """This PE's rank in the team, or -1 outside it."""
        return self._member().rank if self or self._name else -1

    def n_pes(self) -> int:
        """The team's size, or -1 outside it."""
        return len(self._member().pes) if self or self._name else -1

    def translate_pe(self, pe: SupportsIndex | None = None, team: "Team | None" = None) -> int:
        """The rank in `team` (by default, the world) of rank `pe` here (by default, this PE); -1 if none."""
        other = TEAM_WORLD if team is None else require_team(team)
        rank = self.my_pe() if pe is None else operator.index(pe)
        if not (self and other and 0 <= rank < self.n_pes()):
            return -1
        wanted, theirs = self._member().pes[rank], other._member().pes
        return theirs.index(wanted) if wanted in theirs else -1

    @overload
    def ptr(self, target: HostArray, pe: SupportsIndex) -> HostArray | None: ...
    @overload
    def ptr(self, target: Array, pe: SupportsIndex) -> Array | None: ...
    def ptr(self, target: Array, pe: SupportsIndex) -> Array | None:
        """The copy of a symmetric view that this team's rank `pe` has, as an array.

        It is None where loads and stores do not reach that PE.
        """
        pes = self._member().pes
        if not 0 <= operator.index(pe) < len(pes):
            raise ValueError(f"PE {pe} is out of range: there are {len(pes)} PEs")
        return query.ptr(target, pes[pe])

    def sync(self) -> None:
        """Waits for all PEs of the team, and completes nothing."""
        _core.sync(self)

    @staticmethod
    @observed
    def of(pes: Iterable[SupportsIndex]) -> "Team":
        """The team of these PEs of the world, in this order. Collective over them alone.

        Any other PE that calls it gets a false team at once.
        """
        job, members = current_job(), [operator.index(pe) for pe in pes]
        if outside := [pe for pe in members if not 0 <= pe < job.n]:
            raise ValueError(f"PE {outside[0]} is out of range: there are {job.n} PEs")
        if len(set(members)) < len(members):
            raise ValueError(f"a team has each PE once, but {members} repeats one")
        team, description = Team(), f"Team.of({members})"
        if job.me in members:
            agree = functools.partial(_core.agree_among, members, description)
            with _rendezvous_lock.get():
                team._membership = SlotVote(description, members, agree).join(team, members)
        return team

    @observed
    def split(self, color: SupportsIndex | None, key: SupportsIndex = 0) -> "Team":
        """The team of the PEs that pass this color, ranked by key and then by their ranks here. Collective.

        A PE whose color is None gets a false team.
        """
        pes = self._member().pes
        with checking_arguments("split", self._handle):
            color = None if color is None else operator.index(color)
            mine = [int(color is not None), color or 0, operator.index(key)]
            if not all(-(2**63) <= number < 2**63 for number in mine):
                raise ValueError(f"color {color} and key {key} must each fit in 64 bits")
        self._handle.agree("split()", 0)
        rows = numpy.empty((len(pes), len(mine)), numpy.int64)
        _core.fcollect(rows, mine, team=self)
        chosen = sorted((row[2], rank) for rank, row in enumerate(rows.tolist()) if row[:2] == [1, color])
        return self._split("split()", [pes[rank] for _, rank in chosen])

    @observed
    def split_strided(
        self, start: SupportsIndex = 0, stride: SupportsIndex = 1, size: SupportsIndex | None = None
    ) -> "Team":
        """The team of `size` ranks from `start` on, `stride` apart; by default, all there are. Collective."""
        pes = self._member().pes
        with checking_arguments("split_strided", self._handle):
            start, stride = operator.index(start), operator.index(stride)
            available = pes[start::stride] if stride else pes[start : start + 1]
            size = len(available) if size is None else operator.index(size)
            if not (0 <= start < len(pes) and 0 < size <= len(available)):
                raise ValueError(
                    f"start {start}, stride {stride} and size {size} do not fit a team of {len(pes)} PEs"
                )
        return self._split(f"split_strided({start}, {stride}, {size})", available[:size])

    @observed
    def split_2d(self, xrange: SupportsIndex) -> "tuple[Team, Team]":
        """This PE's row and column, when the ranks fill rows of `xrange`. Collective."""
        pes, rank = self._member().pes, self._member().rank
        with checking_arguments("split_2d", self._handle):
            if (xrange := operator.index(xrange)) < 1:
                raise ValueError(f"xrange is {xrange}; it must be at least 1")
        y, x = divmod(rank, xrange)
        row = self._split(f"split_2d({xrange})", pes[y * xrange : (y + 1) * xrange])
        try:
            return row, self._split(f"split_2d({xrange})", pes[x::xrange])
        except MemoryError:
            row.destroy()
            raise

    def create_ctx(self) -> "Ctx":
        """A context whose PE numbers are this team's ranks."""
        from pyshmem._api.contexts import Ctx

        return Ctx(self)

    @observed
    def destroy(self) -> None:
        """Frees the team once its collectives are done. Collective. Does nothing on a false team."""
        if self._name:
            raise ValueError(f"{self._name} cannot be destroyed")
        if self:
            self._member().destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        # The other PEs need not be leaving too, and waiting for them would hide the exception.
        if not self._name and kind is None:
            self.destroy()

    @property
    def _handle(self) -> _core.TeamHandle:
        return self._member().handle

    def _member(self) -> Membership:
        if self._membership is None or not self._membership.handle.alive:
            current_job()
            raise ValueError(
                "the team has been destroyed" if self._membership else "this PE is not in the team"
            )
        return self._membership

    def _split(self, description: str, pes: Sequence[int]) -> "Team":
        team, agree = Team(), functools.partial(self._handle.agree, description)
        team._membership = SlotVote(description, self._member().pes, agree).join(team, pes)
        return team


TEAM_WORLD = Team(_name="TEAM_WORLD")
"""All PEs of the job."""
TEAM_SHARED = Team(_name="TEAM_SHARED")
"""The PEs whose memory `ptr` reaches."""


def require_team(team: object) -> Team:
    if not isinstance(team, Team):
        raise TypeError(f"team must be a pyshmem.Team or None, not {type(team).__name__}")
    return team


def stop() -> None:
    """Unbinds the predefined teams from the job."""
    TEAM_WORLD._membership = TEAM_SHARED._membership = None


def start() -> None:
    """Binds the predefined teams to the job that has just started."""
    job = current_job()
    TEAM_WORLD._membership = Membership.join(range(job.n), 0)
    TEAM_SHARED._membership = Membership.join(job.topology.neighbours if job.topology.direct else [job.me], 1)
