"""A team's symmetric memory for exchanges, and the protocol by which messages pass through it.

For each peer and lane, a PE has two inbox slots, and two outbox slots for peers that stores do not reach. To
send its kth message there, it waits until the peer has freed message k - 2, fills the slot and signals. The
peer waits for that, empties the slot and signals back. Each flag has one writer and counts messages, so none
is ever reset, and a replayed graph still counts.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy

from pyshmem import _core
from pyshmem._api.arrays import empty, team_memory
from pyshmem._api.teams import TEAM_WORLD, Team
from pyshmem._base.types import Device
from pyshmem.ops._exchange.plan import DEPTH, Geometry, Step
from pyshmem.ops._local.arrays import Array

ARRIVED, FREED, SENT, RECEIVED = range(4)  # As in exchange.cu. The peer writes the first two.

# Completes an exchange. The callback, if any, runs once the results have arrived.
Finish: TypeAlias = Callable[[Callable[[], None] | None], None]

_WORLD_BYTES = 128 << 20
_MIN_SLOT_BYTES = 32 << 10  # A smaller one would spend more time on signals than on bytes.


class DeviceMemory(NamedTuple):
    """In place of a dense GPU array, which takes far longer to make. A result must then be one too."""

    address: int
    owner: object


class Workspace(ABC):
    """It is allocated once, collectively, and never moves."""

    def __init__(self, team: Team, device: Device, limit: Geometry) -> None:
        self.me, self.pes = team.my_pe(), team._member().pes
        n = len(self.pes)
        slots = 2 * n * DEPTH  # of a lane
        if n == 1:  # A lone PE only copies, and needs no symmetric memory.
            self.geometry = limit
            return
        if team is TEAM_WORLD:
            size = min(max(_WORLD_BYTES, slots * _MIN_SLOT_BYTES), slots * limit.lanes * limit.slot)
            memory: Array = empty(size + _flag_bytes(n, limit.lanes), numpy.uint8, device=device)
        else:
            memory = team_memory(team, device)  # Only the world can allocate.
        lanes = min(max(memory.size // (slots * _MIN_SLOT_BYTES), 1), limit.lanes)
        start = _flag_bytes(n, lanes)
        self.geometry = Geometry(
            lanes, min((memory.size - start) // (slots * lanes) // 128 * 128, limit.slot)
        )
        shape = (2, n, lanes, DEPTH, self.geometry.slot)
        self.flags = memory[: 4 * n * lanes * 8].view(numpy.uint64).reshape(4, n, lanes)
        self.inbox, self.outbox = memory[start : start + math.prod(shape)].reshape(shape)
        self.flags.fill(0)
        _core.quiet()
        team.sync()

    @abstractmethod
    def load(self, lanes: list[list[Step]]) -> Any:
        """Returns the program for `begin`."""

    @abstractmethod
    def begin(self, program: Any, arrays: Sequence[Array], overlap: bool) -> Finish:
        """Start the program. ``overlap`` says that the caller has work to do before it calls `Finish`."""

    def close(self) -> None:
        """The last signals must land before another team takes this memory."""
        _core.quiet()


def _flag_bytes(n: int, lanes: int) -> int:
    return -(-4 * n * lanes * 8 // 256) * 256
