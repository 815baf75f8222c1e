"""Runs fetches, either at once or while the caller computes."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pyshmem import _core
from pyshmem._api.teams import Team
from pyshmem._cuda.gpu import current_gpu
from pyshmem.ops._exchange.fetch import Fetch
from pyshmem.ops._exchange.plan import MAX_FETCHES, Request, plan_exchange
from pyshmem.ops._exchange.workspace import Finish, Workspace
from pyshmem.ops._exchange.workspace_cpu import HostWorkspace
from pyshmem.ops._layout import Shape
from pyshmem.ops._local.arrays import Array, device_of, empty

MIN_BULKY_BYTES = 4 << 20  # among all PEs


class PendingExchange(NamedTuple):
    """An exchange in flight. The team can start no other before `wait`, except in an `ExchangeSequence`."""

    finish: Finish
    results: list[Array]

    def wait(self, then: Callable[[list[Array]], None] | None = None) -> list[Array]:
        """On a GPU, ``then`` runs on the exchange's stream, so it too overlaps the caller's earlier work."""
        self.finish(functools.partial(then, self.results) if then else None)
        return self.results


class Exchange:
    """Fetches that travel together. A cached plan holds one, so that its programs are made only once.

    Its methods are collective, among PEs that have agreed on the call. They take this PE's part of each
    fetch's array, and return each one's result. A PE that needs just its part gets that part itself.
    """

    def __init__(self, *fetches: Fetch) -> None:
        assert 0 < len(fetches) <= MAX_FETCHES
        self.fetches = fetches
        self._programs = _Programs([self])

    def run(self, team: Team, *parts: Array, into: Sequence[Array] | None = None) -> list[Array]:
        return self._begin(team, parts, into, overlap=False).wait()

    def start(self, team: Team, *parts: Array, into: Sequence[Array] | None = None) -> PendingExchange:
        return self._begin(team, parts, into, overlap=True)

    def _begin(
        self, team: Team, parts: Sequence[Array], into: Sequence[Array] | None, overlap: bool
    ) -> PendingExchange:
        """On a shared GPU, a wide kernel that waited for a peer would hold the SMs that the peer needs.

        So there a bulky exchange overlaps nothing, and starts only when all members have come this far.
        """
        is_shared = not has_dedicated_processor(device_of(parts[0])) and current_gpu().direct
        if takes_turns := is_shared and self._travelling_bytes >= MIN_BULKY_BYTES:
            _core.agree_on_stream(team, "an exchange of a tensor operation")
        return self._programs.begin(0, team, parts, into, overlap and not takes_turns)

    @functools.cached_property
    def _travelling_bytes(self) -> int:
        return sum(
            math.prod(piece.shape) * fetch.itemsize
            for fetch in self.fetches
            for receiver in range(fetch.layout.n_pes)
            for owner, piece in fetch.pieces(receiver)
            if owner != receiver
        )


class ExchangeSequence:
    """Exchanges that read the same parts, and whose results the caller uses one after another."""

    def __init__(self, exchanges: Sequence[Exchange]) -> None:
        self.exchanges, self._programs = exchanges, _Programs(exchanges)

    def results(self, team: Team, *parts: Array) -> Iterator[list[Array]]:
        """Yields each exchange's results. The caller must take them all.

        On a GPU all start at once, and each sends the next one's first messages. So the transport stays busy
        however long the arithmetic takes, at the price of memory for all the results.
        """
        if device_of(parts[0]) == "cpu":
            return pipeline(team, ((exchange, parts) for exchange in self.exchanges))
        started = [
            self._programs.begin(i, team, parts, None, overlap=True) for i in range(len(self.exchanges))
        ]
        return (pending.wait() for pending in started)


class _Programs:
    """The programs of consecutive exchanges, and their results' shapes, cached by team and geometry."""

    def __init__(self, exchanges: Sequence[Exchange]) -> None:
        self._fetches = [exchange.fetches for exchange in exchanges]
        self._loaded: dict[Any, list[tuple[list[Shape | None], Any]]] = {}

    def begin(
        self, index: int, team: Team, parts: Sequence[Array], into: Sequence[Array] | None, overlap: bool
    ) -> PendingExchange:
        device = device_of(parts[0])
        space = workspace(team, device)
        key = (device, space.me, space.pes, space.geometry, into is None)
        if key not in self._loaded:
            self._loaded[key] = list(self._load(space, may_alias_parts=into is None))
        shapes, program = self._loaded[key][index]
        results = list(into or ()) or [
            part if shape is None else empty(shape, part.dtype, device, fetch.layout.channels_last)
            for part, shape, fetch in zip(parts, shapes, self._fetches[index], strict=True)
        ]
        finish = space.begin(program, [a for pair in zip(parts, results, strict=True) for a in pair], overlap)
        return PendingExchange(finish, results)

    def _load(self, space: Workspace, may_alias_parts: bool) -> Iterator[tuple[list[Shape | None], Any]]:
        requests = [
            Request(fetches, [may_alias_parts and fetch.needs_just_its_part(space.me) for fetch in fetches])
            for fetches in self._fetches
        ]
        for request, lanes in zip(requests, plan_exchange(requests, space.me, space.geometry), strict=True):
            shapes = [None if same else fetch.shape(space.me) for fetch, same in zip(*request, strict=True)]
            yield shapes, space.load(lanes)


def pipeline(team: Team, exchanges: Iterable[tuple[Exchange, Sequence[Array]]]) -> Iterator[list[Array]]:
    """Yields each exchange's results, with the next exchange already in flight.

    ``exchanges`` may be a generator that computes the parts. That work then overlaps the previous exchange.
    """
    pending: PendingExchange | None = None
    for exchange, parts in exchanges:
        arrived = pending.wait() if pending else None
        pending = exchange.start(team, *parts)
        if arrived:
            yield arrived
    if pending:
        yield pending.wait()


def has_dedicated_processor(device: str) -> bool:
    """Whether each PE has a processor of its own.

    If all share one GPU, neither balancing their work nor overlapping it with copies saves time.
    """
    return device == "cpu" or not current_gpu().shared


def workspace(team: Team, device: str) -> Workspace:
    """The team's workspace on ``device``. The first call allocates it, and is collective."""
    spaces = team._member().workspaces
    if device not in spaces:
        if device == "cpu":
            spaces[device] = HostWorkspace(team)
        else:
            from pyshmem.ops._exchange.workspace_gpu import DeviceWorkspace  # imports CuPy

            spaces[device] = DeviceWorkspace(team)
    space: Workspace = spaces[device]
    return space
