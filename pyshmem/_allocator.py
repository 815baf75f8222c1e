"""Hands out offsets in a heap. PEs that make the same calls get the same offsets."""

import bisect
from collections.abc import Sequence


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Allocator:
    """First fit, over addresses that have no end: the heap grows to cover what is taken."""

    def __init__(self, start: int) -> None:
        self._holes: list[tuple[int, int]] = []  # sorted, and never adjacent to each other or to the top
        self._top = start

    def find(self, size: int, align: int, edges: Sequence[int] = ()) -> int:
        """Where `size` bytes would go, if they may lie across none of the sorted `edges`."""

        def first_from(start: int) -> int:
            start = round_up(start, align)
            for edge in edges[bisect.bisect_right(edges, start) :]:
                if start + size <= edge:
                    break
                start = max(start, round_up(edge, align))
            return start

        for start, end in self._holes:
            if end - start >= size and (offset := first_from(start)) + size <= end:
                return offset
        return first_from(self._top)

    def free_below(self, end: int) -> int:
        """How many bytes are not taken, up to an `end` that no block passes."""
        return end - self._top + sum(b - a for a, b in self._holes)

    def take(self, offset: int, size: int) -> None:
        """Takes what `find` has offered."""
        if offset >= self._top:
            i, start, end = len(self._holes), self._top, offset + size
            self._top = end
        else:
            i = bisect.bisect_right(self._holes, offset, key=lambda hole: hole[0]) - 1
            start, end = self._holes.pop(i)
        self._holes[i:i] = [(a, b) for a, b in ((start, offset), (offset + size, end)) if a < b]

    def release(self, offset: int, size: int) -> None:
        start, end = offset, offset + size
        i = bisect.bisect_left(self._holes, (start, end))
        if i < len(self._holes) and self._holes[i][0] == end:
            end = self._holes.pop(i)[1]
        if i and self._holes[i - 1][1] == start:
            i -= 1
            start = self._holes.pop(i)[0]
        if end == self._top:
            self._top = start
        else:
            self._holes.insert(i, (start, end))
