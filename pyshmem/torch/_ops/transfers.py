"""Moves rows of split tensors to the ranks that want them, and their gradients back to their owners.

Both directions are an exchange of pyshmem.ops, between outboxes that are packed with the split axis first. So
ranks need not agree on strides, and an owner adds what returns in a fixed order.
"""

import contextlib
import enum
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import pyshmem as shmem
from pyshmem._base.tensors import view_of
from pyshmem.ops._cache import plan_cache
from pyshmem.ops._exchange.exchange import Exchange
from pyshmem.ops._exchange.fetch import fetch_rows
from pyshmem.ops._exchange.workspace import DeviceMemory
from pyshmem.ops._halo.operation import wrapped
from pyshmem.ops._layout import Interval, Layout
from pyshmem.ops._local.arrays import Array
from pyshmem.torch._ops.split import bounds_of

Intervals = tuple[Interval, ...]


class Source(enum.Enum):
    OWN = enum.auto()
    FETCHED = enum.auto()
    OUTSIDE = enum.auto()


class Segment(NamedTuple):
    """Consecutive rows of those that a rank wants."""

    at: int  # among those
    length: int
    source: Source
    start: int  # in its own part, or among the rows that it fetches


class Route(NamedTuple):
    """One direction. The outboxes' rows are numbered as if joined, and each rank reads some intervals."""

    bounds: tuple[int, ...]
    reads: tuple[Intervals, ...]


class Transfer(NamedTuple):
    route: Route
    outbox: Tensor
    inbox: Tensor


class RowPlan:
    """Each rank wants an interval of rows, which may reach past the ends or, if `periodic`, wrap round."""

    def __init__(self, sizes: tuple[int, ...], wanted: Intervals, periodic: bool, rank: int) -> None:
        self._rank, bounds = rank, bounds_of(sizes)
        pieces = [list(_pieces(bounds, interval, periodic)) for interval in wanted]
        foreign = [
            [(o, rows) for o, rows in mine if o not in (None, reader)] for reader, mine in enumerate(pieces)
        ]
        self.segments = _segments(pieces[rank], rank)
        self.length, self.fetched = _length([wanted[rank]]), _length([rows for _, rows in foreign[rank]])

        # By owner: each piece of its rows that another rank wants, and where the gradient of that lies.
        lent: list[list[tuple[Interval, Interval]]] = [[] for _ in sizes]
        place = 0
        for owner, (start, stop) in (piece for mine in foreign for piece in mine):
            lent[owner].append(((start, stop), (place, place := place + stop - start)))
        self._lent = [rows for rows, _ in lent[rank]]
        self._backward = Route(
            bounds_of([_length([rows for _, rows in mine]) for mine in foreign]),
            tuple(tuple(place for _, place in mine) for mine in lent),
        )

        packed = [_union([rows for rows, _ in mine]) for mine in lent]
        self._packed, starts = packed[rank], bounds_of([_length(rows) for rows in packed])
        reads = (tuple(_within(packed[o], rows, starts[o]) for o, rows in mine) for mine in foreign)
        self._forward = Route(starts, tuple(reads))

    def fetch(self, x: Tensor, dim: int) -> tuple[Transfer, Tensor]:
        """Returns the transfer, and the tensor that holds the fetched rows once it has run."""
        rows = x.movedim(dim, 0)
        slices = [rows[start:stop] for start, stop in self._packed] or [rows[:0]]
        outbox = (torch.cat(slices) if len(slices) > 1 else slices[0]).contiguous()
        inbox = x.new_empty(self.fetched, *rows.shape[1:])
        return Transfer(self._forward, outbox, inbox), inbox.movedim(0, dim)

    def send_back(self, gradient: Tensor, dim: int) -> Transfer:
        """`gradient` is that of the fetched rows. Follow the transfer with `add_returned`."""
        outbox = gradient.movedim(dim, 0).contiguous()
        return Transfer(self._backward, outbox, outbox.new_empty(_length(self._lent), *outbox.shape[1:]))

    def returned(self, transfer: Transfer, dim: int) -> Iterator[tuple[Interval, Tensor]]:
        """Yields each piece that has come back, with its place among this rank's rows."""
        inbox, lengths = transfer.inbox.movedim(0, dim), [stop - start for start, stop in self._lent]
        return zip(self._lent, [inbox] if len(lengths) == 1 else inbox.split(lengths, dim), strict=True)

    def add_returned(self, own_gradient: Tensor, dim: int, transfer: Transfer) -> None:
        for (start, stop), piece in self.returned(transfer, dim):
            own_gradient.narrow(dim, start, stop - start).add_(piece)

    @property
    def sums_many(self) -> bool:
        """Whether some row gets gradients from several other ranks."""
        return _length(self._lent) > _length(self._packed)

    def between(self, start: int, stop: int) -> Iterator[Segment]:
        """The segments within these of the wanted rows, with `at` counted from `start`."""
        for at, length, source, first in self.segments:
            low, high = max(at, start), min(at + length, stop)
            if low < high:
                yield Segment(low - start, high - low, source, first + low - at)


plan_rows = plan_cache(RowPlan)


@contextlib.contextmanager
def exchanging(
    team: shmem.Team,
    exchange: Exchange | None,
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    overlap: bool,
) -> Iterator[None]:
    """An exchange between dense tensors, which is complete when the block ends. Collective.

    With `overlap` it runs during the block, which must not communicate, and otherwise before it.
    """
    parts, into = [*map(_as_part, sources)], [*map(_as_part, targets)]
    if exchange and overlap:
        pending = exchange.start(team, *parts, into=into)
        yield
        pending.wait()
    else:
        if exchange:
            exchange.run(team, *parts, into=into)
        yield


def moving(
    team: shmem.Team, *transfers: Transfer, overlap: bool = True
) -> contextlib.AbstractContextManager[None]:
    """The transfers run as in `exchanging`."""
    active = [t for t in transfers if t.route.bounds[-1] and _row_bytes(t.outbox)]
    exchange = _exchange(tuple((t.route, _row_bytes(t.outbox)) for t in active)) if active else None
    return exchanging(team, exchange, [t.outbox for t in active], [t.inbox for t in active], overlap)


def move(team: shmem.Team, *transfers: Transfer) -> None:
    with moving(team, *transfers, overlap=False):
        pass


@plan_cache
def _exchange(routes: tuple[tuple[Route, int], ...]) -> Exchange:
    return Exchange(
        *(fetch_rows(Layout((bounds[-1], width), 0, bounds), 1, reads) for (bounds, reads), width in routes)
    )


def _row_bytes(rows: Tensor) -> int:
    return int(math.prod(rows.shape[1:]) * rows.itemsize)


def _as_part(dense: Tensor) -> Array | DeviceMemory:
    if dense.is_cuda:
        return DeviceMemory(dense.data_ptr(), dense)
    # A tensor that is empty, or has one element, may have strides that no view accepts.
    flat = dense.as_strided((dense.numel(),), (1,)) if dense.numel() else dense.new_empty(0)
    return view_of(flat.view(torch.uint8))


def _pieces(
    bounds: tuple[int, ...], wanted: Interval, periodic: bool
) -> Iterator[tuple[int | None, Interval]]:
    """Yields each piece's owner, or None outside the tensor, and its rows among that owner's."""
    total = bounds[-1]
    for start, stop in wrapped(*wanted, total) if periodic and wanted[0] < wanted[1] else [wanted]:
        while start < stop:
            owner = bisect_right(bounds, start) - 1 if 0 <= start < total else None
            origin, limit = (0, 0 if start < 0 else stop) if owner is None else bounds[owner : owner + 2]
            end = min(stop, limit)
            yield owner, (start - origin, end - origin)
            start = end


def _segments(pieces: Sequence[tuple[int | None, Interval]], rank: int) -> list[Segment]:
    segments, at, fetched = [], 0, 0
    for owner, (start, stop) in pieces:
        source = Source.OUTSIDE if owner is None else Source.OWN if owner == rank else Source.FETCHED
        segments.append(Segment(at, stop - start, source, fetched if source is Source.FETCHED else start))
        at += stop - start
        fetched += (stop - start) * (source is Source.FETCHED)
    return segments


def _length(intervals: Sequence[Interval]) -> int:
    return sum(stop - start for start, stop in intervals)


def _union(intervals: Sequence[Interval]) -> list[Interval]:
    joined: list[Interval] = []
    for start, stop in sorted(intervals):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def _within(packed: Sequence[Interval], rows: Interval, origin: int) -> Interval:
    """Where `rows` lie in an outbox that starts at `origin` and holds the `packed` rows."""
    start = origin + sum(min(stop, rows[0]) - first for first, stop in packed if first <= rows[0])
    return start, start + rows[1] - rows[0]
