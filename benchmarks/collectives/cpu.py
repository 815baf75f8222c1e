"""Collectives on the CPU, beside mpi4py. A size is that of one PE's block."""

import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import pyshmem as shmem
from pyshmem._base.types import TransportOrAuto

from ..harness import timing
from ..harness.cases import Case, Comparison, Context, TableSpec, size_label
from ..harness.peers import UnavailableError
from ..harness.timing import Sampler
from ..harness.world import WORLD, check, check_barrier, unique_value
from ..host_rma.tables import mpi_notes
from ..suites import MPI_YIELDS

Floats = NDArray[np.float64]
Call = tuple[Any, ...]  # a function and its arguments, made in advance so that the timed loop holds only it

ROOT = 0
MAX_ITERS = 100_000
SIZES = (8, 512, 4 << 10, 64 << 10, 1 << 20)
ALL_SIZES = (8, 64, 512, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 2 << 20, 16 << 20)
SUM_SPEEDUPS = {8: 5, 64 << 10: 6, 16 << 20: 2}


def tables(ctx: Context) -> Iterator[TableSpec]:
    barriers = Comparison(ctx, lambda: shmem.barrier_all, {"mpi4py": lambda: WORLD.Barrier}, mpi_notes(ctx))
    yield barriers.table("CPU barrier latency", "us", {"barrier": barrier_latency}, MAX_ITERS, {"barrier": 2})
    both = _beside_mpi(ctx, shmem.zeros, max(SIZES))
    yield both.sweep("CPU float64 sum latency", "us", SIZES, partial(latency, "sum"), MAX_ITERS, SUM_SPEEDUPS)
    for collective in ("broadcast in place", "fcollect", "alltoall"):
        title = f"CPU {collective.removesuffix(' in place')} latency"
        yield both.sweep(title, "us", SIZES, partial(latency, collective), MAX_ITERS)


def all_sizes(ctx: Context) -> Iterator[TableSpec]:
    for kind in ("symmetric", "private"):
        both = _beside_mpi(ctx, shmem.zeros if kind == "symmetric" else np.zeros, max(ALL_SIZES))
        for collective in ("sum", "broadcast", "broadcast in place", "fcollect", "alltoall"):
            speedups = SUM_SPEEDUPS if collective == "sum" else dict.fromkeys(ALL_SIZES, 1)
            title, measure = f"CPU {collective} latency, {kind} arrays", partial(latency, collective)
            yield both.sweep(
                title, "us", ALL_SIZES, measure, MAX_ITERS, speedups if kind == "symmetric" else {}
            )


def init_on_two_cores(transport: TransportOrAuto | None) -> None:
    os.sched_setaffinity(0, WORLD.bcast(sorted(os.sched_getaffinity(0))[:2]))
    shmem.init(transport=transport)  # This counts the cores.


def oversubscribed(ctx: Context) -> Iterator[TableSpec]:
    def case(ours: Sampler, mpi: Sampler) -> Case:
        def peer() -> Sampler:
            # An MPI that spins takes a time slice for every step, and beating that would show nothing.
            if MPI.get_vendor()[0] != "Open MPI" or os.environ.get(MPI_YIELDS) != "1":
                raise UnavailableError(f"it needs Open MPI, with {MPI_YIELDS}=1")
            return mpi

        return Case(ours, {"mpi4py": peer}, ctx.on_direct(1))

    iters, backends = ctx.iters(1_000), (Pyshmem(shmem.zeros, 512), Mpi(np.zeros, 512))
    barriers = (partial(barrier_latency, barrier, iters) for barrier in (shmem.barrier_all, WORLD.Barrier))
    cases = {"barrier": partial(case, *barriers)}
    for size in (8, 512):
        sums = (partial(latency, "sum", backend, size, iters) for backend in backends)
        cases[f"sum, {size_label(size)}"] = partial(case, *sums)
    yield TableSpec(f"CPU latency, {WORLD.size} PEs on {len(os.sched_getaffinity(0))} cores", "us", cases)


def _beside_mpi(ctx: Context, allocate: Callable[[int], Floats], size: int) -> Comparison:
    ours, mpi = cache(partial(Pyshmem, allocate, size)), cache(partial(Mpi, np.zeros, size))
    return Comparison(ctx, ours, {"mpi4py": mpi}, mpi_notes(ctx))


class Pyshmem:
    """Two arrays, and the collectives on their first elements."""

    def __init__(self, allocate: Callable[[int], Floats], size: int) -> None:
        self._target, self._source = (allocate(WORLD.size * size // 8) for _ in range(2))

    def operands(self, collective: str, count: int) -> tuple[Floats, Floats]:
        target = self._target[: count * WORLD.size if collective in ("fcollect", "alltoall") else count]
        source = self._source[: count * WORLD.size if collective == "alltoall" else count]
        return target, target if collective == "broadcast in place" else source

    def call(self, collective: str, count: int) -> Call:
        operands = self.operands(collective, count)
        if collective.startswith("broadcast"):
            return shmem.broadcast, *operands, ROOT
        calls = {"sum": shmem.sum_reduce, "fcollect": shmem.fcollect, "alltoall": shmem.alltoall}
        return calls[collective], *operands


class Mpi(Pyshmem):
    def operands(self, collective: str, count: int) -> tuple[Floats, Floats]:
        # MPI's broadcast has one buffer, so it is spared the copy that pyshmem makes on the root.
        return super().operands("broadcast in place" if collective == "broadcast" else collective, count)

    def call(self, collective: str, count: int) -> Call:
        target, source = ((MPI.buffer(a), count, MPI.DOUBLE) for a in self.operands(collective, count))
        if collective.startswith("broadcast"):
            return WORLD.Bcast, target, ROOT
        calls = {"sum": WORLD.Allreduce, "fcollect": WORLD.Allgather, "alltoall": WORLD.Alltoall}
        return calls[collective], source, target


def contribution(pe: int, count: int, first: int) -> Floats:
    """Whole numbers, so that a sum is exact in any order. No two PEs or samples have one in common."""
    return np.arange(count, dtype=np.float64) + (first + pe * count)


def expected(collective: str, count: int, first: int) -> Floats:
    if collective.startswith("broadcast"):
        return contribution(ROOT, count, first)
    if collective == "alltoall":
        sources = (contribution(pe, count * WORLD.size, first) for pe in range(WORLD.size))
        return np.concatenate([source.reshape(-1, count)[WORLD.rank] for source in sources])
    parts = [contribution(pe, count, first) for pe in range(WORLD.size)]
    return np.concatenate(parts) if collective == "fcollect" else np.sum(parts, axis=0)


def latency(collective: str, backend: Pyshmem, size: int, iters: int) -> float:
    count, first = size // 8, unique_value()
    target, source = backend.operands(collective, count)
    source[:] = contribution(WORLD.rank, source.size, first)
    microseconds = timing.slowest(timing.loop(iters, *backend.call(collective, count))) / iters * 1e6
    check(np.array_equal(target, expected(collective, count, first)), f"{collective} of {size} bytes")
    return microseconds


def barrier_latency(barrier: Callable[[], object], iters: int) -> float:
    microseconds = timing.slowest(timing.loop(iters, barrier)) / iters * 1e6
    check_barrier(barrier)
    return microseconds
