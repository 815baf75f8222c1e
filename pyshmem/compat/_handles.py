"""Teams and contexts as handles: values that can be copied, compared and left invalid."""

import enum
import operator
from collections.abc import Mapping
from typing import Self, SupportsIndex, TypeAlias

import pyshmem
from pyshmem.compat._errors import HandleError, UnknownNameError

__all__ = [
    "CTX", "CTX_DEFAULT", "CTX_INVALID", "CTX_NOSTORE", "CTX_PRIVATE", "CTX_SERIALIZED", "TEAM_INVALID",
    "TEAM_SHARED", "TEAM_WORLD", "Ctx", "CtxHandle", "Team", "TeamHandle",
]  # fmt: skip


class _Default(enum.Enum):
    CONTEXT = "pyshmem has no object for its default context"


TeamHandle: TypeAlias = pyshmem.Team
CtxHandle: TypeAlias = pyshmem.Ctx | _Default


class CTX(enum.IntFlag):
    """Promises about the use of a context. They change nothing: every context is safe without them."""

    PRIVATE = 1
    SERIALIZED = 2
    NOSTORE = 4


CTX_PRIVATE, CTX_SERIALIZED, CTX_NOSTORE = CTX


class Team:
    """A handle on a team: a copy of another, a wrapper of a `pyshmem.Team`, or by default invalid (false)."""

    def __init__(self, team: "Team | TeamHandle | None" = None) -> None:
        if not isinstance(team, Team | TeamHandle | None):
            raise TypeError(f"a Team is made from a Team or its handle, not {type(team).__name__}")
        self.ob_team: TeamHandle | None = team.ob_team if isinstance(team, Team) else team
        self._config: dict[str, int] = team._config if isinstance(team, Team) else {"num_contexts": 0}

    def __eq__(self, other: object) -> bool:
        return self.ob_team is other.ob_team if isinstance(other, Team) else NotImplemented

    def __bool__(self) -> bool:
        return self.ob_team is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None:  # After an exception, the other PEs may never come to destroy it.
            self.destroy()

    def destroy(self) -> None:
        """Ends the team, collectively, and makes this handle invalid. Predefined teams live on."""
        if self is TEAM_WORLD or self is TEAM_SHARED:
            return
        if self.ob_team is not None and self not in (TEAM_WORLD, TEAM_SHARED):
            self.ob_team.destroy()
        self.ob_team = None

    def split_strided(
        self,
        start: SupportsIndex = 0,
        stride: SupportsIndex = 1,
        size: SupportsIndex | None = None,
        config: Mapping[str, SupportsIndex] | None = None,
        **kwargs: SupportsIndex,
    ) -> "Team":
        """The team of `size` PEs from `start` on, `stride` apart; invalid on the others. Collective.

        `config` and the keywords may give `num_contexts`, which is recorded but sets no limit.
        """
        settings = {"num_contexts": 0}
        for name, value in {**(config or {}), **kwargs}.items():
            if name.lower() not in settings:
                raise UnknownNameError(f"a team has no setting {name!r}, only 'num_contexts'")
            settings[name.lower()] = operator.index(value)
        try:
            team = Team(native_team(self).split_strided(start, stride, size) or None)
        except (ValueError, MemoryError) as error:
            raise HandleError(str(error)) from error
        team._config = settings
        return team

    def get_config(self) -> dict[str, int]:
        """The settings that the team was made with."""
        return dict(self._config)

    def my_pe(self) -> int:
        """This PE's number in the team."""
        return native_team(self).my_pe()

    def n_pes(self) -> int:
        """How many PEs the team has."""
        return native_team(self).n_pes()

    def translate_pe(self, pe: SupportsIndex | None = None, team: "Team | None" = None) -> int:
        """The number in `team` (the world) of this team's `pe` (the caller). RuntimeError if it has none."""
        pe = self.my_pe() if pe is None else pe
        if not 0 <= operator.index(pe) < self.n_pes():
            raise HandleError(f"PE {pe} is out of range for a team of {self.n_pes()}")
        translated = native_team(self).translate_pe(pe, native_team(team))
        if translated < 0:
            raise HandleError(f"PE {pe} of this team is not in the other")
        return translated

    def create_ctx(self, options: SupportsIndex = 0) -> "Ctx":
        """A context whose PE numbers are this team's."""
        return Ctx.create(options, self)

    def sync(self) -> None:
        """Waits for the team's other PEs, without completing pending work."""
        native_team(self).sync()


class Ctx:
    """A handle on a context: a copy of another, a wrapper of a `pyshmem.Ctx`, or by default invalid."""

    def __init__(self, ctx: "Ctx | CtxHandle | None" = None) -> None:
        if not isinstance(ctx, Ctx | CtxHandle | None):
            raise TypeError(f"a Ctx is made from a Ctx or its handle, not {type(ctx).__name__}")
        self.ob_ctx: CtxHandle | None = ctx.ob_ctx if isinstance(ctx, Ctx) else ctx
        self._team: Team = ctx._team if isinstance(ctx, Ctx) else Team(getattr(ctx, "team", TEAM_WORLD))

    def __eq__(self, other: object) -> bool:
        return self.ob_ctx is other.ob_ctx if isinstance(other, Ctx) else NotImplemented

    def __bool__(self) -> bool:
        return self.ob_ctx is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    @staticmethod
    def create(options: SupportsIndex = 0, team: Team | None = None) -> "Ctx":
        """A new context of `team` (the world). `options` combines members of CTX."""
        if operator.index(options) & ~sum(CTX):
            raise HandleError(f"options {options} is not a combination of the members of CTX")
        ctx = Ctx(native_team(team).create_ctx())
        ctx._team = Team(TEAM_WORLD if team is None else team)
        return ctx

    def destroy(self) -> None:
        """Completes the context's work, ends it, and makes this handle invalid. The default one lives on."""
        if self is CTX_DEFAULT:
            return
        if isinstance(self.ob_ctx, pyshmem.Ctx):
            self.ob_ctx.destroy()
        self.ob_ctx = None

    def get_team(self) -> Team:
        """The team that numbers this context's PEs."""
        native_ctx(self)
        return Team(self._team)

    def fence(self) -> None:
        """Orders this context's earlier updates of each PE before its later ones. Nothing, if invalid."""
        if self:
            pyshmem.fence(native_ctx(self))

    def quiet(self) -> None:
        """Completes this context's pending work. Nothing, if invalid."""
        if self:
            pyshmem.quiet(native_ctx(self))


TEAM_WORLD, TEAM_SHARED, TEAM_INVALID = Team(pyshmem.TEAM_WORLD), Team(pyshmem.TEAM_SHARED), Team()
CTX_DEFAULT, CTX_INVALID = Ctx(_Default.CONTEXT), Ctx()


def native_team(team: Team | None) -> pyshmem.Team:
    """The team behind a `team=` argument."""
    if team is None:
        return pyshmem.TEAM_WORLD
    if not team.ob_team:
        raise HandleError("the team is invalid: it has been destroyed, or this PE is not in it")
    return team.ob_team


def native_ctx(ctx: Ctx | None) -> pyshmem.Ctx | None:
    """The context behind a `ctx=` argument."""
    if ctx is None or ctx.ob_ctx is _Default.CONTEXT:
        return None
    if ctx.ob_ctx is None:
        raise HandleError("the context is invalid: it has been destroyed, or was never created")
    return ctx.ob_ctx
