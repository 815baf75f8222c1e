"""What a dispatcher asks of a device."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from pyshmem._api.teams import Team
from pyshmem._base.operands import Array
from pyshmem.moe._geometry import Shape
from pyshmem.moe._rows import DType, Part, Results, Rows, parts_of

T = TypeVar("T")

_PADDING_BYTES = 64  # Each of two parts starts on a multiple of 32.


class Routing(NamedTuple):
    """Where one dispatch sent this PE's tokens, and where the others' arrived."""

    tokens: int
    rows: int | None  # of the batch, if the host knows
    label: str  # tells it from other dispatches' in a call's description, if the host does that
    details: Any  # the device's


class Dispatched(NamedTuple):
    routing: Routing
    offsets: Rows
    targets: list[Rows]


class Exchange(ABC):
    """A dispatcher's symmetric memory, and the calls through it, which run as the work of a `start`."""

    device: int  # a GPU's ordinal, or HOST

    def __init__(self, shape: Shape, team: Team, memory: Array, number: int) -> None:
        self.shape, self.team, self.member = shape, team, team._member()
        self.memory: Array | None = memory
        self._name = f"on dispatcher {number}"

    def check_usable(self) -> None:
        if self.team._member() is not self.member:
            raise ValueError("the dispatcher belongs to a job that has ended")
        if self.memory is None:
            raise ValueError("the dispatcher has been destroyed")

    @abstractmethod
    def checking(self, call: str) -> contextlib.AbstractContextManager[None]:
        """Spans all that a call does before `start`, so that no member waits for one that refuses it."""

    @abstractmethod
    def start(self, call: str, operands: str, work: Callable[[], T], wait: bool) -> Callable[[], T]:
        """Returns what finishes the call. All members must give the same `call` and `operands`."""

    @abstractmethod
    def expert_dtype(self, given: DType) -> DType:
        """The dtype in which `dispatch` takes expert numbers."""

    @abstractmethod
    def weight_dtype(self, rows: DType) -> DType:
        """The dtype of the weights of such rows."""

    @abstractmethod
    def dispatch(self, experts: Array, sources: Sequence[Rows], results: Results, clears: bool) -> Dispatched:
        """With `clears`, spare rows become zeros."""

    @abstractmethod
    def scatter(self, routing: Routing, source: Rows, weights: Array, target: Rows) -> None:
        """Repeats a dispatch with other tokens, and weights the rows. Spare ones become zeros."""

    @abstractmethod
    def gather(
        self, routing: Routing, source: Rows, weights: Array | None, target: Rows, kept: Rows | None
    ) -> None:
        """Sums the rows for each token. `kept` gets the row of each choice."""

    @abstractmethod
    def dots(self, routing: Routing, kept: Rows, source: Rows, target: Rows) -> None:
        """Multiplies each choice's row of `kept` by its token's row of `source`."""

    def _dispatch_passes(self, sources: Sequence[Rows], targets: Sequence[Rows]) -> list[list[Part]]:
        """Tokens and their scales travel together if a slot has room for that."""
        room = self.shape.token_bytes - self.shape.token_head_bytes
        parts = [part for pair in zip(sources, targets, strict=True) for part in parts_of(*pair, room)]
        together = len(parts) == 2 and parts[0].nbytes + parts[1].nbytes + _PADDING_BYTES <= room
        return [parts] if together else [[part] for part in parts]

    def _combine_passes(self, source: Rows, target: Rows, kept: Rows | None) -> list[tuple[Part, int, int]]:
        """Each has a part, and the address and pitch of the same columns of `kept`."""
        return [
            (part, kept.address + part.source - source.address, kept.pitch) if kept else (part, 0, 0)
            for part in parts_of(source, target, self.shape.row_bytes)
        ]
