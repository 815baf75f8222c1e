"""Contexts: streams of calls that are ordered and completed apart from each other."""

from typing import Any, Self

from . import _core
from ._teams import TEAM_WORLD, Team, require_team


class Ctx:
    """A context with queue pairs of its own. Pass it as `ctx=`; PE numbers are then ranks in its team.

    Making and destroying one involves no other PE.
    """

    def __init__(self, team: Team | None = None) -> None:
        self.team = TEAM_WORLD if team is None else require_team(team)
        self._handle = _core.ContextHandle(self.team._handle)

    def fence(self) -> None:
        """Makes this context's earlier puts and atomics reach each PE before its later ones."""
        _core.fence(self)

    def quiet(self, *, stream: Any = None) -> None:
        """Completes this context's calls."""
        _core.quiet(self, stream=stream)

    def destroy(self) -> None:
        """Completes this context's calls and frees its queue pairs. Does nothing the second time."""
        self._handle.destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()
