"""Which keys a rank's queries see, as rectangles that need no mask, and squares that are causal."""

import sys
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pyshmem.ops._layout import Interval


class Tile(NamedTuple):
    """In positions of the whole sequence."""

    queries: Interval
    keys: Interval
    causal: bool  # Its query i sees its keys up to i.


class Visibility(NamedTuple):
    keys: int  # in all
    lead: int | None  # If the mask is causal, query i sees the keys up to i + lead.
    documents: tuple[int, ...]  # their bounds, if the sequence is packed

    def tiles(self, queries: Interval, keys: Interval) -> Iterator[Tile]:
        for own, seen in self._by_document(queries):
            for tile in self._tiles(own, common(seen, keys)):
                if tile.queries[0] < tile.queries[1] and tile.keys[0] < tile.keys[1]:
                    yield tile

    def span(self, queries: Interval) -> Interval:
        """The keys from the first that any of these queries sees to the last."""
        if queries[0] == queries[1]:
            return 0, 0
        start, stop = self._document_of(queries[0])[0], self._document_of(queries[1] - 1)[1]
        return (start, stop) if self.lead is None else common((start, stop), (0, queries[1] + self.lead))

    def seeing(self, keys: Interval) -> Interval:
        """An interval that holds all the queries that see any of these keys."""
        if keys[0] == keys[1]:
            return 0, 0
        ends = (
            (self._document_of(keys[0])[0], self._document_of(keys[1] - 1)[1])
            if self.documents
            else (0, sys.maxsize)
        )
        return ends if self.lead is None else common(ends, (keys[0] - self.lead, sys.maxsize))

    def _document_of(self, query: int) -> Interval:
        if not self.documents:
            return 0, self.keys
        after = bisect_right(self.documents, query)
        return self.documents[after - 1], self.documents[after]

    def _by_document(self, queries: Interval) -> Iterator[tuple[Interval, Interval]]:
        start, stop = queries
        while start < stop:
            seen = self._document_of(start)
            end = min(stop, seen[1]) if self.documents else stop
            yield (start, end), seen
            start = end

    def _tiles(self, queries: Interval, keys: Interval) -> list[Tile]:
        if self.lead is None:
            return [Tile(queries, keys, False)]
        first, last = (query + self.lead for query in queries)
        start, stop = diagonal = common(keys, (first, last))
        return [
            Tile(queries, common(keys, (0, first)), False),
            Tile((start - self.lead, stop - self.lead), diagonal, True),
            Tile((stop - self.lead, queries[1]), diagonal, False),
        ]


def common(one: Interval, other: Interval) -> Interval:
    start = max(one[0], other[0])
    return start, max(start, min(one[1], other[1]))


def key_spans(ranges: Tensor, keys: int) -> Tensor:
    """Two (start, count) pairs for each query, as int32 [start, stop) among the keys."""
    starts, counts = ranges.unflatten(1, (2, 2)).unbind(2)
    first = starts.clamp(0, keys)
    # In this order, nothing overflows.
    counts = (counts.clamp(min=0) + starts.clamp(max=0)).clamp(0, keys)
    return torch.stack([first, (first + counts).clamp(max=keys)], 2).int()
