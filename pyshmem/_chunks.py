"""Adds a chunk of memory to a heap, on all PEs or on none."""

import os
import secrets

from . import _core, _host
from ._errors import SharedFailure
from ._mesh import Mesh


def add_chunk(heap: _core.Heap, mesh: Mesh, size: int, *, commits_ram: bool) -> None:
    """Collective. If any PE fails, all raise SharedFailure, and the heap is as it was."""
    key = heap.make_key(secrets.randbits(32))
    fd = None
    try:
        # All ask before any takes, so that one PE's share is not counted against another's.
        _raise_first(mesh.gather(_host_shortage(size, len(mesh.descriptors())) if commits_ram else None))
        try:
            fd, problem = heap.create(size), None
        except (MemoryError, RuntimeError) as error:
            problem = _describe(error)
        _raise_first(mesh.gather(problem))

        for pe, _, theirs in mesh.exchange(None, fd):
            try:
                heap.attach(pe, size, theirs)
            except (MemoryError, RuntimeError) as error:
                problem = _describe(error)
        problems, bases, keys = zip(*mesh.gather([problem, heap.base, key]), strict=True)
        _raise_first(list(problems))
    except SharedFailure:
        heap.discard(size)
        raise
    finally:
        if fd is not None:
            os.close(fd)
    heap.commit(size, bases, keys)


def _describe(error: Exception) -> tuple[bool, str]:
    return isinstance(error, MemoryError), str(error)


def _host_shortage(size: int, pes: int) -> tuple[bool, str] | None:
    available = _host.available_memory()
    if size * pes <= available:
        return None
    return True, f"{pes} PEs need {size} more bytes each, and the host has {available} available"


def _raise_first(problems: list[tuple[bool, str] | None]) -> None:
    for pe, problem in enumerate(problems):
        if problem:
            out_of_memory, text = problem
            raise SharedFailure((MemoryError if out_of_memory else RuntimeError)(f"on PE {pe}: {text}"))
