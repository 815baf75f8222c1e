"""A symmetric heap's blocks: which are in use, and when their addresses may be used again."""

import functools
import os
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyshmem import _core
from pyshmem._memory.chunk_pool import KEPT_BYTES, RETRY_NS, Chunk, ChunkPool
from pyshmem._memory.chunks import ChunkMapper
from pyshmem._memory.drop_tracker import DropTracker

GRANULE = _core.WINDOW_ALIGNMENT
# Only all PEs together can allocate, so each heap starts with some memory for every team that there can be.
_TEAM_BYTES, _SMALL_TEAM_BYTES = 1 << 20, 64 << 10


def _team_offset(slot: int) -> int:
    small = max(slot - _core.FIRST_SMALL_SLOT, 0)
    return (slot - small) * _TEAM_BYTES + small * _SMALL_TEAM_BYTES


TEAMS_BYTES = _team_offset(_core.MAX_TEAMS)
# A busy GPU puts reclaiming off to a later call: its kernels may be waiting for this one to end.
GPU_IDLE_WAIT_NS = 20_000_000
_WORTHWHILE, _NO_NEW_DROPS = 1, 2  # votes


class Block:
    """The base of an array and all its views. Its owner keeps the memory mapped, after `finalize` too."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self._owner, self.address, self.size = owner, address, size

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self.size,), "typestr": "|u1", "data": (self.address, False)}


@dataclass(slots=True)
class _Entry:
    offset: int
    size: int  # as asked for
    chunk: Chunk
    block: "weakref.ref[Block]"


def _call_if_alive(
    method: Callable[[], Callable[[int], None] | None],
    number: int,
    _: object,
    is_finalizing: Callable[[], bool] = sys.is_finalizing,  # By then, this module's names may be gone.
) -> None:
    if not is_finalizing() and (call := method()):
        call(number)


class SymmetricHeap:
    def __init__(self, mapper: ChunkMapper, runtime: _core.Runtime, start: int) -> None:
        self.memory, self._runtime, self._pid = mapper.heap, runtime, os.getpid()
        self._teams_start = start
        self.memory.add_array(start, TEAMS_BYTES)
        self._on_gpu = mapper.device is not None
        self._idle: Callable[[], bool] = (
            functools.partial(runtime.gpu_idle, GPU_IDLE_WAIT_NS) if self._on_gpu else lambda: True
        )
        self._pool = ChunkPool(mapper, runtime, self._idle)
        self._drops = DropTracker()
        self._entries: dict[int, _Entry] = {}  # by their numbers in the drop tracker
        self._numbers: dict[int, int] = {}  # by offset
        self._dropped_bytes = 0  # of the blocks of which this PE has no view left
        self._on_drop = weakref.WeakMethod(self._drop)  # A cycle would keep the job's memory past finalize.

    def allocate(self, description: str, size: int, align: int) -> Block:
        """Collective. No PE may address the block before all have returned."""
        self._reclaim(description, self._drops.any_dropped)
        chunk, offset = self._pool.take(description, max(size, 1), align)
        self.memory.add_array(offset, size)
        block = Block(self.memory, self.memory.base + offset, size)
        number = self._numbers[offset] = self._drops.add()
        watch = weakref.ref(block, functools.partial(_call_if_alive, self._on_drop, number))
        self._entries[number] = _Entry(offset, size, chunk, watch)
        return block

    def free(self, offset: int) -> None:
        """Marks a block with which all PEs have finished, although each may still have views of it."""
        self.memory.remove_array(offset)
        if not self._on_gpu:  # On the GPU, a kernel may outlast the last view.
            self._pool.retire(self._entries[self._numbers[offset]].chunk)

    def release_unused(self, description: str) -> None:
        """Collective. Gives large amounts of unused memory back to the system."""
        self._reclaim(description, self._dropped_bytes > KEPT_BYTES)
        self._pool.trim(description)
        if self._dropped_bytes > KEPT_BYTES:
            self._runtime.reclaim_from(time.monotonic_ns() + RETRY_NS)

    def team_block(self, slot: int) -> Block:
        start, end = _team_offset(slot), _team_offset(slot + 1)
        return Block(self.memory, self.memory.base + self._teams_start + start, end - start)

    def size_at(self, offset: int) -> int | None:
        """Returns the size of the block that starts at `offset`, if one does."""
        return self._entries[self._numbers[offset]].size if offset in self._numbers else None

    def chunk_at(self, offset: int) -> range:
        """Returns the range of offsets of the chunk that holds `offset`."""
        return self._pool.span_at(offset)

    def _drop(self, number: int) -> None:
        """Runs on any thread, at any time."""
        entry = self._entries[number]
        if entry.chunk.retired and os.getpid() == self._pid:  # A child shares its parent's registrations.
            self._pool.unmap(entry.chunk)
        self._dropped_bytes += entry.size
        self._drops.drop(number)
        if self._dropped_bytes > KEPT_BYTES:
            self._runtime.reclaim_from(0)

    def _reclaim(self, description: str, worthwhile: bool) -> None:
        """Takes back the blocks that every PE has dropped. Until then, a stale view can be recognised."""
        agree = functools.partial(self._runtime.agree, description)
        if agree(_WORTHWHILE * worthwhile | _NO_NEW_DROPS * (not self._drops.has_new_drops)) != _WORTHWHILE:
            return
        self._drops.snapshot()
        self._runtime.quiet_host()
        if self._on_gpu and not agree(self._idle()):
            return
        for number in self._drops.dropped_by_all(agree):
            entry = self._entries.pop(number)
            del self._numbers[entry.offset]
            self._dropped_bytes -= entry.size
            self.memory.remove_array(entry.offset)
            self._pool.release(entry.chunk, entry.offset, max(entry.size, 1))
