"""A symmetric heap's blocks: which are in use, and when their addresses may be used again."""

import bisect
import contextlib
import weakref
from dataclasses import dataclass
from typing import Any

from . import _core
from ._allocator import Allocator, round_up
from ._chunks import Growth
from ._errors import SharedFailure

GRANULE = _core.WINDOW_ALIGNMENT
# Only all PEs together can allocate, so each heap starts with some memory for every team that there can be.
_TEAM_BYTES = 1 << 20
TEAMS_BYTES = _core.MAX_TEAMS * _TEAM_BYTES
_VOTE_BITS = 64
# A busy GPU puts reclaiming off to a later allocation: its kernels may be waiting for this one to end.
GPU_PATIENCE_NS = 20_000_000
# While no more than this part of the GPU lies free in the heap, it grows rather than split an array.
_IDLE_SHARE = 1 / 32


class Block:
    """The base of an array and all its views. Its owner keeps the memory mapped, after `finalize` too."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self._owner, self.address, self.size = owner, address, size

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": (self.address, False)}


@dataclass
class _Entry:
    size: int  # as asked for
    block: "weakref.ref[Block]"


class SymmetricHeap:
    def __init__(self, growth: Growth, runtime: _core.Runtime, start: int) -> None:
        self.memory = growth.heap
        self._growth, self._runtime, self._on_gpu = growth, runtime, growth.device is not None
        self._teams_start = start
        self.memory.add_array(start, TEAMS_BYTES)
        self._allocator = Allocator(start + TEAMS_BYTES)
        self._edges = [0, self.memory.bytes]  # of the chunks, counting those so far as one
        self._entries: dict[int, _Entry] = {}  # by offset, in the same order on every PE
        self._dropped: set[int] = set()  # offsets of which this PE has no view left

    def allocate(self, description: str, size: int, align: int) -> Block:
        """Collective. No PE may address the block before all have returned."""
        if self._runtime.agree(description, bool(self._dropped)):
            self._reclaim(description)
        footprint = max(size, 1)
        offset = self._place(footprint, align)
        self._allocator.take(offset, footprint)
        self.memory.add_array(offset, size)
        block = Block(self.memory, self.memory.base + offset, size)
        dropped = self._dropped
        self._entries[offset] = _Entry(size, weakref.ref(block, lambda _: dropped.add(offset)))
        return block

    def team_block(self, slot: int) -> Block:
        return Block(self.memory, self.memory.base + self._teams_start + slot * _TEAM_BYTES, _TEAM_BYTES)

    def size_at(self, offset: int) -> int | None:
        """Of the block that starts there, if one does."""
        entry = self._entries.get(offset)
        return entry.size if entry else None

    def chunk_at(self, offset: int) -> range:
        """The offsets of the GPU chunk that holds this one."""
        after = bisect.bisect_right(self._edges, offset)
        return range(self._edges[after - 1], self._edges[after])

    def _reclaim(self, description: str) -> None:
        """Takes back the blocks that every PE has dropped. Until then, a stale view can be recognised."""
        dropped = self._dropped.copy()
        self._runtime.quiet_host()
        if self._on_gpu and not self._runtime.gpu_idle(GPU_PATIENCE_NS):
            dropped.clear()
        offsets = list(self._entries)
        for first in range(0, len(offsets), _VOTE_BITS):
            batch = offsets[first : first + _VOTE_BITS]
            votes = self._runtime.agree(description, sum((o in dropped) << i for i, o in enumerate(batch)))
            for offset in (o for i, o in enumerate(batch) if votes >> i & 1):
                self._allocator.release(offset, max(self._entries.pop(offset).size, 1))
                self.memory.remove_array(offset)
                self._dropped.discard(offset)

    def _place(self, size: int, align: int) -> int:
        """Finds room, or makes it. Only what lies within one chunk of a GPU's heap can be exported."""
        if self._on_gpu:
            offset, have = self._allocator.find(size, align, self._edges), self.memory.bytes
            if offset < have or align == GRANULE:
                return self._cover(offset, size)
            if self._allocator.free_below(have) <= self.memory.stride * _IDLE_SHARE:
                with contextlib.suppress(SharedFailure):  # There may yet be room across chunks.
                    return self._cover(offset, size)
        return self._cover(self._allocator.find(size, align), size)

    def _cover(self, offset: int, asked: int) -> int:
        """Grows the heap to hold a block, and returns its offset."""
        end, have, limit = offset + asked, self.memory.bytes, self.memory.stride
        if end <= have:
            return offset
        if end > limit:
            raise SharedFailure(MemoryError(f"cannot allocate {asked} bytes: the heap's limit is {limit}"))
        # Growing by a sixteenth or more keeps the chunks, each with a key, few.
        exact, ample = (min(round_up(goal, GRANULE), limit) for goal in (end, have + have // 16))
        if ample > exact:
            with contextlib.suppress(SharedFailure):
                self._grow_to(ample)
                return offset
        try:
            self._grow_to(exact)
        except SharedFailure as failure:
            raise SharedFailure(
                type(failure.error)(f"cannot allocate {asked} bytes: {failure.error}")
            ) from None
        return offset

    def _grow_to(self, end: int) -> None:
        self._growth.add(self._runtime, end - self.memory.bytes)
        self._edges.append(end)
