"""Turn the rows that each PE needs into byte copies and messages.

All that one PE sends to another is packed into one message. The workspace has a slot for each peer, and a
message longer than its slot goes in several rounds.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from pyshmem.ops._layout import Interval, Layout, Shape, replaced

# For each PE, intervals of rows, which it receives end to end. Nobody supplies those outside the array.
Needs: TypeAlias = tuple[tuple[Interval, ...], ...]


class Box(NamedTuple):
    """A copy of ``height`` lines of ``width`` bytes between two buffers. ``exchange.cu`` has its twin."""

    target: int
    target_pitch: int
    source: int
    source_pitch: int
    height: int
    width: int


@dataclass(frozen=True, eq=False)
class Round:
    pack: list[Box]  # from this PE's part to the outbox
    sending: list[int]  # bytes, by peer
    receiving: list[int]
    unpack: list[Box]  # from the inbox to the result


@dataclass(frozen=True, eq=False)
class ExchangePlan:
    own: list[Box]  # from this PE's part straight to the result
    rounds: list[Round]  # equally many on every PE


def needed_shape(layout: Layout, intervals: tuple[Interval, ...]) -> Shape:
    return replaced(layout.shape, layout.axis, sum(stop - start for start, stop in intervals))


@lru_cache(maxsize=256)
def plan_exchange(layout: Layout, itemsize: int, needs: Needs, me: int, slot: int) -> ExchangePlan:
    """Plan PE ``me``'s share of an exchange through slots of ``slot`` bytes."""
    n = layout.n_pes
    messages = _messages(layout, itemsize, needs)
    own = messages.pop((me, me), [])
    longest = max(
        (sum(box.height * box.width for box in boxes) for (a, b), boxes in messages.items() if a != b),
        default=0,
    )
    rounds = [Round([], [0] * n, [0] * n, []) for _ in range(-(-longest // slot))]
    for peer in range(n):
        for index, offset, box in _cut(messages.get((me, peer), []), slot):
            rounds[index].pack.append(box._replace(target=peer * slot + offset, target_pitch=box.width))
            rounds[index].sending[peer] += box.height * box.width
        for index, offset, box in _cut(messages.get((peer, me), []), slot):
            rounds[index].unpack.append(box._replace(source=peer * slot + offset, source_pitch=box.width))
            rounds[index].receiving[peer] += box.height * box.width
    return ExchangePlan(own, rounds)


def _messages(layout: Layout, itemsize: int, needs: Needs) -> dict[tuple[int, int], list[Box]]:
    """For each (owner, receiver), the copies from the owner's part to the receiver's result."""
    shape, axis, bounds = layout
    height, row = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]) * itemsize
    messages: dict[tuple[int, int], list[Box]] = {}
    if height * row == 0:
        return messages
    for receiver, intervals in enumerate(needs):
        target_pitch = needed_shape(layout, intervals)[axis] * row
        placed = 0
        for start, stop in intervals:
            first = max(start, 0)
            while first < min(stop, shape[axis]):
                owner = bisect_right(bounds, first) - 1
                low, high = bounds[owner : owner + 2]
                last = min(stop, high)
                target, source = (placed + first - start) * row, (first - low) * row
                box = Box(target, target_pitch, source, (high - low) * row, height, (last - first) * row)
                messages.setdefault((owner, receiver), []).append(box)
                first = last
            placed += stop - start
    return messages


def _cut(message: list[Box], slot: int) -> Iterator[tuple[int, int, Box]]:
    """Cut a message wherever a slot is full. Yields the round, the offset in the slot and the piece."""
    position = 0
    for box in message:
        start = position
        while position < start + box.height * box.width:
            index, offset = divmod(position, slot)
            line, column = divmod(position - start, box.width)
            width = min(box.width - column, slot - offset)
            height = min(box.height - line, (slot - offset) // width) if width == box.width else 1
            target = box.target + line * box.target_pitch + column
            source = box.source + line * box.source_pitch + column
            yield index, offset, box._replace(target=target, source=source, height=height, width=width)
            position += height * width
