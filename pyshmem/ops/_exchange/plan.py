"""Turns fetches into one PE's program of copies, sends and receives.

All that one PE sends to another is packed into messages, which go round-robin over lanes that run in
parallel, like NCCL's channels. A lane has two slots for each peer, so a sender may be two messages ahead of
its receiver. ``workspace.py`` describes the protocol.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from pyshmem.ops._exchange.fetch import Fetch, Piece
from pyshmem.ops._layout import Shape, memory_order, replaced

SLOT = -1  # in place of an array's number
DEPTH = 2  # slots for each peer and lane
MAX_FETCHES = 9
_RANK = 3  # of a box: enough for regions that are cut along three axes
_ALIGNMENT = 16


class Side(NamedTuple):
    """The source or the target of a `Box`, in bytes."""

    array: int  # Fetch f reads array 2f and writes array 2f + 1.
    offset: int
    strides: Shape


class Box(NamedTuple):
    """A strided copy of lines of ``width`` bytes. ``exchange.cu`` has the same struct."""

    width: int
    lines: Shape
    source: Side
    target: Side


class Action(IntEnum):
    COPY = 0
    SEND = 1
    RECEIVE = 2


class Step(NamedTuple):
    action: Action
    peer: int
    size: int  # of the message
    boxes: list[Box]


class Geometry(NamedTuple):
    lanes: int
    slot: int  # bytes


class Request(NamedTuple):
    """The fetches of one exchange."""

    fetches: Sequence[Fetch]
    in_place: Sequence[bool]  # for each fetch, whether this PE's part is its result


Lanes: TypeAlias = list[list[Step]]
_Queues: TypeAlias = dict[tuple[Action, int], list[Step]]


def plan_exchange(requests: Sequence[Request], me: int, geometry: Geometry) -> list[Lanes]:
    """Each request's steps, by lane. All requests read the same parts, so later ones can send early."""
    n = requests[0].fetches[0].layout.n_pes
    queues = [_queues(request, me, geometry.slot) for request in requests]
    programs = [_program(queues, me, n, lane, geometry.lanes) for lane in range(geometry.lanes)]
    plans = [list(lanes) for lanes in zip(*programs, strict=True)]
    for lanes in plans:
        while lanes and not lanes[-1]:
            lanes.pop()
    return plans


def _queues(request: Request, me: int, slot: int) -> _Queues:
    queues: _Queues = defaultdict(list)
    for index, fetch in enumerate(request.fetches):
        for receiver in range(fetch.layout.n_pes):
            result = fetch.shape(receiver)
            for owner, piece in fetch.pieces(receiver):
                if me not in (owner, receiver) or (owner == receiver and request.in_place[index]):
                    continue
                action = Action.COPY if owner == receiver else Action.SEND if owner == me else Action.RECEIVE
                peer = owner + receiver - me
                for box in _boxes(fetch, index, piece, owner, result, slot):
                    _pack(queues[action, peer], action, peer, box, slot)
    return queues


def _program(queues: list[_Queues], me: int, n: int, lane: int, lanes: int) -> list[list[Step]]:
    """One lane's steps for each request.

    Sends that need no free slot come first. Then, in round h, each PE sends to PE me + h and receives from PE
    me - h. Sends stay as far ahead as the slots allow, across requests too, so the transport is never idle.
    """

    def lane_steps(action: Action, peer: int) -> list[list[Step]]:
        messages = [request.get((action, peer), []) for request in queues]
        earlier = itertools.accumulate(map(len, messages), initial=0)
        return [
            steps[(lane - count) % lanes :: lanes] for steps, count in zip(messages, earlier, strict=False)
        ]

    prologue: list[Step] = []
    program = lane_steps(Action.COPY, me)
    for hop in range(1, n):
        sends, receives = lane_steps(Action.SEND, (me + hop) % n), lane_steps(Action.RECEIVE, (me - hop) % n)
        unsent = itertools.chain(*sends)
        prologue += itertools.islice(unsent, DEPTH)
        for steps, own, arriving in zip(program, sends, receives, strict=True):
            pairs = itertools.zip_longest(arriving, itertools.islice(unsent, len(own)))
            steps.extend(step for pair in pairs for step in pair if step)
    return [prologue + program[0], *program[1:]]


def _pack(messages: list[Step], action: Action, peer: int, box: Box, slot: int) -> None:
    size = math.prod(box.lines) * box.width
    offset = -(-messages[-1].size // _ALIGNMENT) * _ALIGNMENT if messages else slot
    if offset + size > slot:
        messages.append(Step(action, peer, 0, []))
        offset = 0
    packed = Side(SLOT, offset, _strides(box.lines, box.width))
    source, target = (
        packed if action == Action.RECEIVE else box.source,
        packed if action == Action.SEND else box.target,
    )
    messages[-1].boxes.append(_merged(Box(box.width, box.lines, source, target)))
    messages[-1] = messages[-1]._replace(size=offset + size)


def _boxes(fetch: Fetch, index: int, piece: Piece, owner: int, result: Shape, slot: int) -> Iterator[Box]:
    """Cuts the piece into boxes that each fit a slot. The sender and the receiver cut it alike."""
    order = memory_order(len(piece.shape), fetch.layout.channels_last)
    shape = (*(piece.shape[axis] for axis in order), fetch.itemsize)
    ends = []
    for array, whole, corner in [
        (2 * index, fetch.layout.local_shape(owner), piece.source),
        (2 * index + 1, result, piece.target),
    ]:
        strides = _strides(tuple(whole[axis] for axis in order), fetch.itemsize)
        ends.append(Side(array, _dot([corner[axis] for axis in order], strides), (*strides, 1)))

    cut = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= slot)
    step = slot // math.prod(shape[cut + 1 :])
    for corner in itertools.product(*map(range, shape[:cut]), range(0, shape[cut], step)):
        *lines, width = replaced(shape, cut, min(step, shape[cut] - corner[cut]))[cut:]
        source, target = (
            Side(a, offset + _dot(corner, strides), strides[cut:-1]) for a, offset, strides in ends
        )
        yield Box(width, tuple(lines), source, target)


def _merged(box: Box) -> Box:
    """An equivalent box with exactly _RANK axes of lines, whose lines are as wide as possible."""
    axes = [(box.width, 1, 1)]  # from the innermost: the count, and the two strides
    for count, source, target in zip(
        box.lines[::-1], box.source.strides[::-1], box.target.strides[::-1], strict=True
    ):
        inner, inner_source, inner_target = axes[-1]
        if (source, target) == (inner * inner_source, inner * inner_target):
            axes[-1] = (inner * count, inner_source, inner_target)
        elif count > 1:
            axes.append((count, source, target))
    assert len(axes) <= 1 + _RANK
    lines, sources, targets = zip(*[(1, 0, 0)] * (1 + _RANK - len(axes)), *axes[:0:-1], strict=True)
    return Box(axes[0][0], lines, box.source._replace(strides=sources), box.target._replace(strides=targets))


def _strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


def _dot(corner: Sequence[int], strides: Shape) -> int:
    return sum(map(int.__mul__, corner, strides))
