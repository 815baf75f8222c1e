"""Carries out fetches, at once or while the caller computes."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pyshmem import _gpu
from pyshmem._teams import Team
from pyshmem.ops._exchange_plan import MOST_FETCHES, plan_exchange
from pyshmem.ops._fetch import Fetch
from pyshmem.ops._local import Array, device_of, empty
from pyshmem.ops._workspace import Finish, Workspace
from pyshmem.ops._workspace_cpu import HostWorkspace


class Arrival(NamedTuple):
    """An exchange that is under way. The team can make no other before `wait`."""

    finish: Finish
    results: list[Array]

    def wait(self, then: Callable[[list[Array]], None] | None = None) -> list[Array]:
        """On a GPU, what ``then`` does with the results overlaps too with the caller's work so far."""
        self.finish(functools.partial(then, self.results) if then else None)
        return self.results


class Exchange:
    """Fetches that travel together. A cached plan holds one, so that its programs are made only once.

    Its methods are collective, among PEs that have agreed on the call. They take this PE's part of each
    fetch's array, and return each one's result. A PE that needs just its part gets that part itself.
    """

    def __init__(self, *fetches: Fetch) -> None:
        assert 0 < len(fetches) <= MOST_FETCHES
        self.fetches = fetches
        self._prepared: dict[Any, tuple[list[tuple[int, ...] | None], Any]] = {}

    def run(self, team: Team, *parts: Array, into: Sequence[Array] | None = None) -> list[Array]:
        return self._begin(team, parts, into, overlap=False).wait()

    def start(self, team: Team, *parts: Array) -> Arrival:
        return self._begin(team, parts, None, overlap=True)

    def _begin(
        self, team: Team, parts: Sequence[Array], into: Sequence[Array] | None, overlap: bool
    ) -> Arrival:
        device = device_of(parts[0])
        space = workspace(team, device)
        key = (device, space.me, space.geometry, into is None)
        if key not in self._prepared:
            in_place = [into is None and fetch.needs_just_its_part(space.me) for fetch in self.fetches]
            shapes = [
                None if same else f.shape(space.me) for f, same in zip(self.fetches, in_place, strict=True)
            ]
            self._prepared[key] = (
                shapes,
                space.load(plan_exchange(self.fetches, in_place, space.me, space.geometry)),
            )
        shapes, program = self._prepared[key]
        results = list(into or ()) or [
            part if shape is None else empty(shape, part.dtype, device, fetch.layout.channels_last)
            for part, shape, fetch in zip(parts, shapes, self.fetches, strict=True)
        ]
        finish = space.begin(program, [a for pair in zip(parts, results, strict=True) for a in pair], overlap)
        return Arrival(finish, results)


def pipeline(team: Team, stages: Iterable[tuple[Exchange, Sequence[Array]]]) -> Iterator[list[Array]]:
    """Yields each stage's results, with the next stage's already on their way.

    ``stages`` may compute each one's parts as it is asked for them, which the stage before then overlaps.
    """
    pending: Arrival | None = None
    for exchange, parts in stages:
        arrived = pending.wait() if pending else None
        pending = exchange.start(team, *parts)
        if arrived:
            yield arrived
    if pending:
        yield pending.wait()


def apart(device: str) -> bool:
    """Whether the PEs have processors of their own.

    A GPU that all share is as busy whichever of them gives it the work, and whenever.
    """
    return device == "cpu" or not _gpu.current().shared


def workspace(team: Team, device: str) -> Workspace:
    """The first call for a team and a device is collective."""
    spaces = team._member().workspaces
    if device not in spaces:
        if device == "cpu":
            spaces[device] = HostWorkspace(team)
        else:
            from pyshmem.ops._workspace_gpu import DeviceWorkspace  # imports CuPy

            spaces[device] = DeviceWorkspace(team)
    space: Workspace = spaces[device]
    return space
