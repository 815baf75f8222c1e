"""Adds a chunk of memory to a heap, on all PEs or on none, and removes one."""

import collections
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pyshmem import _core
from pyshmem._base.errors import TransportError
from pyshmem._bootstrap.mesh import Mesh
from pyshmem._system import host, limits

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]

_RECOVERABLE = (MemoryError, TransportError, RuntimeError)


class AllocationFailure(Exception):
    """Wraps an error that all PEs raise at the same step of growing a heap, so that the job can go on."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass(frozen=True)
class ChunkMapper:
    """Each step is collective. If any PE fails, all raise AllocationFailure, and the heap is as it was."""

    heap: _core.Heap
    device: _core.Device | None
    mesh: Mesh
    gather: Gather  # every PE's JSON value
    places: dict[int, _core.ChunkPlace] = field(default_factory=dict)  # of the chunks, by offset

    def add(
        self, runtime: _core.Runtime, size: int, *, sparse: bool = False, offset: int | None = None
    ) -> None:
        """By default, at the heap's end. Host memory that is `sparse` is taken only as it is touched."""
        self.map(size, sparse=sparse, offset=offset)
        try:
            self.publish(runtime, size, sparse=sparse, offset=offset)
        except AllocationFailure:
            self.heap.discard(self._place(size, offset))
            raise

    def map(self, size: int, *, sparse: bool, offset: int | None = None) -> None:
        """Creates this PE's chunk, and attaches its neighbours'."""
        place = self._place(size, offset)
        created: list[int] = []
        try:
            if not sparse and self.device is None:
                # All PEs measure before any allocates, so that no PE's share is counted twice.
                require_ram(size, self.gather(host.available_memory()))
            self._on_all_pes(lambda: created.append(self.heap.create(place, sparse)))
            self._on_all_pes(lambda: self._attach(place, created[0]))
        except AllocationFailure:
            self.heap.discard(place)
            raise
        finally:
            for fd in created:
                os.close(fd)

    def publish(self, runtime: _core.Runtime, size: int, *, sparse: bool, offset: int | None = None) -> None:
        """Registers the chunk with the network, and tells every PE its keys.

        If that fails, the chunk stays mapped, since the job's threads are already using the first one.
        """
        place = self._place(size, offset)
        try:
            all_keys = self._on_all_pes(
                lambda: runtime.register_chunk(self.heap, place, sparse, secrets.randbits(32), self.device)
            )
        except AllocationFailure:
            runtime.deregister_chunk()
            raise
        runtime.commit(self.heap, place, [tuple(keys) for keys in all_keys])
        self.places[place.offset] = place

    def unmap(self, runtime: _core.Runtime, offset: int) -> None:
        """Does the part of `remove` that one PE may do ahead of the others."""
        runtime.remove_chunk(self.heap, self.places[offset])

    def remove(self, runtime: _core.Runtime, offset: int) -> None:
        """Not collective, but no PE may address the chunk any more."""
        self.unmap(runtime, offset)
        del self.places[offset]

    def _place(self, size: int, offset: int | None) -> _core.ChunkPlace:
        offset = self.heap.bytes if offset is None else offset
        if offset + size > self.heap.stride:
            raise AllocationFailure(MemoryError(f"the symmetric heap's limit is {self.heap.stride} bytes"))
        numbers = set(range(1, _core.MAX_CHUNKS)) - {place.number for place in self.places.values()}
        if not numbers:
            raise AllocationFailure(MemoryError(f"the symmetric heap already has {len(self.places)} chunks"))
        return _core.ChunkPlace(min(numbers), offset, size)

    def _attach(self, place: _core.ChunkPlace, own: int) -> None:
        attach_error = None
        for pe, fd in self.mesh.exchange(own):
            try:
                if fd < 0:
                    raise RuntimeError(f"no file descriptor is left for the heap of PE {pe}")
                if self.heap.maps(pe):
                    self.heap.attach(pe, place, fd)
            except _RECOVERABLE as error:
                attach_error = error  # The exchange must go on.
        if attach_error:
            raise attach_error

    def _on_all_pes(self, step: Callable[[], T]) -> list[T]:
        try:
            with limits.annotating_errors():
                mine: list[Any] = [None, step()]
        except _RECOVERABLE as error:
            mine = [[isinstance(error, kind) for kind in _RECOVERABLE].index(True), str(error)]
        outcomes = self.gather(mine)
        for pe, (kind, outcome) in enumerate(outcomes):
            if kind is not None:
                raise AllocationFailure(_RECOVERABLE[kind](f"on PE {pe}: {outcome}"))
        return [outcome for _, outcome in outcomes]


def require_ram(size: int, pools: list[dict[str, int]]) -> None:
    """Raises if the host lacks the memory. `pools` has every PE's `available_memory`, so all PEs agree."""
    sharers = collections.Counter(name for theirs in pools for name in theirs)
    for pe, theirs in enumerate(pools):
        for name, available in theirs.items():
            if size * sharers[name] > available:
                raise AllocationFailure(
                    MemoryError(
                        f"the {name.split()[0]} of PE {pe} has {available} bytes available, and its "
                        f"{sharers[name]} PEs need {size} more each"
                    )
                )
