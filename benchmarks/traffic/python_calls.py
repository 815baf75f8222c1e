"""Calls from Python that could be unexpectedly slow, each beside the plainest way to do as much.

Every PE works on its peer's memory at once, on either heap. The peers here are pyshmem's own calls.
"""

import importlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

import pyshmem as shmem
from pyshmem._base.types import Device

from ..harness import timing
from ..harness.cases import Case, Context, TableSpec
from ..harness.world import PEER, WORLD, check, unique_value

EDGE = 130  # of a cube: 128 elements and a ghost cell at each end
CALLS = 1000  # before each quiet
BINS, ADDITIONS = 1 << 20, 1 << 14  # These are so sparse that no additions are combined first.
MAX_ITERS = 1000

Measure = Callable[[int], float]  # takes a number of iterations


def tables(ctx: Context) -> Iterator[TableSpec]:
    heap = "CPU" if ctx.device == "cpu" else "GPU"
    cube, words = cache(partial(_Cube, ctx.device)), cache(partial(_Words, ctx.device))

    def case(ours: Measure, peer_name: str, peer: Measure) -> Case:
        return Case(ctx.calibrated(ours, MAX_ITERS), {peer_name: partial(ctx.calibrated, peer, MAX_ITERS)})

    def face(axis: int, across: slice) -> Case:
        exchange = partial(cube().exchange, axis, across)
        return case(
            partial(exchange, cube().put_view), "packed by hand", partial(exchange, cube().put_packed)
        )

    def atomics(measure: Callable[..., float], *arguments: object) -> Case:
        adds = partial(words().repeat, "int64", shmem.atomic_add)
        return case(partial(measure, words(), *arguments), "int64 add", adds)

    def add_at(dtype: str) -> Case:
        return case(partial(words().add_at, dtype), "int64", partial(words().add_at, "int64"))

    cases = {
        f"{kind} {'zyx'[axis]} face": partial(face, axis, across)
        for kind, across in (("whole", slice(None)), ("interior", slice(1, -1)))
        for axis in range(3)
    }
    yield TableSpec(f"{heap} put of a face of a float64 cube of {EDGE}, and a barrier", "us", cases)
    cases = {
        "float32 add": partial(atomics, _Words.repeat, "float32", shmem.atomic_add),
        "float64 add": partial(atomics, _Words.repeat, "float64", shmem.atomic_add),
        "int64 max": partial(atomics, _Words.repeat, "int64", shmem.atomic_max),
        "int64 fetch-add, nbi": partial(atomics, _Words.fetch_add_nbi),
    }
    yield TableSpec(f"{heap} {CALLS:,} atomics and a quiet", "us", cases)
    cases = {dtype: partial(add_at, dtype) for dtype in ("float32", "float64")}
    yield TableSpec(f"{heap} atomic_add_at of {ADDITIONS:,} scattered elements, and a quiet", "us", cases)


def _array_module(device: Device) -> Any:
    return np if device == "cpu" else importlib.import_module("cupy")


def _microseconds(work: Callable[[], object], iters: int) -> float:
    return timing.between(shmem.barrier_all, timing.loop(iters, work, then=shmem.quiet)) / iters * 1e6


class _Cube:
    def __init__(self, device: Device) -> None:
        self.xp = _array_module(device)
        self.cube = shmem.zeros((EDGE,) * 3, "float64", device=device)
        # There are two, so that the peer can fill one while the other is being unpacked.
        self.buffers = list(shmem.zeros((2, EDGE * EDGE), "float64", device=device))

    def exchange(self, axis: int, across: slice, put: Callable[[Any, Any], None], iters: int) -> float:
        ghost, face = (self.cube[(*[across] * axis, at, *[across] * (2 - axis))] for at in (-1, 1))
        values = self.xp.arange(face.size).reshape(face.shape) * WORLD.size + unique_value()
        face[...] = values + WORLD.rank
        microseconds = _microseconds(partial(put, ghost, face), iters)
        check((ghost == values + PEER).all(), "a face")
        return microseconds

    def put_view(self, ghost: Any, face: Any) -> None:
        shmem.put(ghost, face, PEER)
        shmem.barrier_all()

    def put_packed(self, ghost: Any, face: Any) -> None:
        self.buffers.reverse()
        buffer = self.buffers[0][: face.size].reshape(face.shape)
        shmem.put(buffer, self.xp.ascontiguousarray(face), PEER)
        shmem.barrier_all()
        ghost[...] = buffer


class _Words:
    def __init__(self, device: Device) -> None:
        self.xp = _array_module(device)
        self.bins = {
            dtype: shmem.zeros(BINS, dtype, device=device) for dtype in ("int64", "float32", "float64")
        }
        self.indices = self.xp.asarray(np.random.default_rng(0).choice(BINS, ADDITIONS, replace=False))

    def repeat(self, dtype: str, atomic: Callable[[Any, int, int], object], iters: int) -> float:
        word = self.bins[dtype][:1]
        word[...] = 0
        # Every maximum is a new one, and a float32 holds every sum exactly.
        rising = atomic is shmem.atomic_max
        values = iter(range(1, iters * CALLS + 1) if rising else [1] * (iters * CALLS))

        def work() -> None:
            for _ in range(CALLS):
                atomic(word, next(values), PEER)
            shmem.quiet()

        microseconds = _microseconds(work, iters)
        check(word[0] == iters * CALLS, f"the word after {dtype} atomics")
        return microseconds

    def fetch_add_nbi(self, iters: int) -> float:
        word, fetched = self.bins["int64"][:1], np.zeros((CALLS, 1), "int64")
        word[...] = 0
        fetches = list(fetched)

        def work() -> None:
            for fetch in fetches:
                shmem.atomic_fetch_add_nbi(fetch, word, 1, PEER)
            shmem.quiet()

        microseconds = _microseconds(work, iters)
        last = range((iters - 1) * CALLS, iters * CALLS)
        check(np.array_equal(np.sort(fetched, axis=None), last), "the fetched values")
        return microseconds

    def add_at(self, dtype: str, iters: int) -> float:
        bins = self.bins[dtype]
        bins[self.indices] = 0

        def work() -> None:
            shmem.atomic_add_at(bins, self.indices, 1, PEER)
            shmem.quiet()

        microseconds = _microseconds(work, iters)
        check((bins[self.indices] == iters).all(), f"{dtype} atomic_add_at")
        return microseconds
