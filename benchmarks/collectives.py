"""Collectives from Python on the CPU, beside mpi4py. A size is that of one PE's block."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import harness
import pyshmem as shmem
from harness import WORLD, Case, Options, Trial, check, size_label

Floats = NDArray[np.float64]
Allocate = Callable[[int], Floats]

LARGE = 16 << 20
SIZES = (8, 64, 512, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 2 << 20, LARGE)
SUM_SPEEDUPS = {8: 5, 64 << 10: 6, LARGE: 2}
COLLECTIVES = ("sum", "broadcast", "broadcast in place", "fcollect", "alltoall")
CROWDED_CORES = 2
MPI_YIELDS = "OMPI_MCA_mpi_yield_when_idle"
ROOT = 0


class Call(NamedTuple):
    """A function with its arguments made in advance, so that the timed loop holds the call alone."""

    function: Callable[..., object]
    arguments: tuple[Any, ...] = ()

    def microseconds(self, rounds: int) -> float:
        def loop() -> None:
            function, arguments = self
            for _ in repeat(None, rounds):
                function(*arguments)

        return harness.slowest(loop) / rounds * 1e6


class Side:
    """Two arrays, and a library's collectives on the fronts of them."""

    def __init__(self, allocate: Allocate, size: int) -> None:
        self._target, self._source = (allocate(WORLD.size * size // 8) for _ in range(2))

    def operands(self, collective: str, count: int) -> tuple[Floats, Floats]:
        target = self._target[: count * WORLD.size if collective in ("fcollect", "alltoall") else count]
        source = self._source[: count * WORLD.size if collective == "alltoall" else count]
        return target, target if collective == "broadcast in place" else source

    def call(self, collective: str, count: int) -> Call:
        operands = self.operands(collective, count)
        if collective.startswith("broadcast"):
            return Call(shmem.broadcast, (*operands, ROOT))
        calls = {"sum": shmem.sum_reduce, "fcollect": shmem.fcollect, "alltoall": shmem.alltoall}
        return Call(calls[collective], operands)


class MpiSide(Side):
    def operands(self, collective: str, count: int) -> tuple[Floats, Floats]:
        # MPI's broadcast has one buffer, so it is spared the copy that pyshmem makes on the root.
        return super().operands("broadcast in place" if collective == "broadcast" else collective, count)

    def call(self, collective: str, count: int) -> Call:
        target, source = ((MPI.buffer(a), count, MPI.DOUBLE) for a in self.operands(collective, count))
        if collective.startswith("broadcast"):
            return Call(WORLD.Bcast, (target, ROOT))
        calls = {"sum": WORLD.Allreduce, "fcollect": WORLD.Allgather, "alltoall": WORLD.Alltoall}
        return Call(calls[collective], (source, target))


def contribution(pe: int, count: int, first: int) -> Floats:
    """Whole numbers, so that a sum is exact in any order. No two PEs or trials have one in common."""
    return np.arange(count, dtype=np.float64) + (first + pe * count)


def expected(collective: str, count: int, first: int) -> Floats:
    if collective.startswith("broadcast"):
        return contribution(ROOT, count, first)
    if collective == "alltoall":
        sources = (contribution(pe, count * WORLD.size, first) for pe in range(WORLD.size))
        return np.concatenate([source.reshape(-1, count)[WORLD.rank] for source in sources])
    parts = [contribution(pe, count, first) for pe in range(WORLD.size)]
    return np.concatenate(parts) if collective == "fcollect" else np.sum(parts, axis=0)


def latency(side: Side, collective: str, size: int, rounds: int) -> float:
    count, first = size // 8, harness.stamp()
    target, source = side.operands(collective, count)
    source[:] = contribution(WORLD.rank, source.size, first)
    microseconds = side.call(collective, count).microseconds(rounds)
    check(np.array_equal(target, expected(collective, count, first)), f"{collective} of {size} bytes")
    return microseconds


def barrier_latency(barrier: Callable[[], object], rounds: int) -> float:
    microseconds = Call(barrier).microseconds(rounds)
    harness.check_barrier(barrier)
    return microseconds


def sweep(options: Options, *, symmetric: bool) -> Iterator[Case]:
    shmem.init(transport="direct")
    harness.note_mpi()
    ours, mpi = Side(shmem.zeros if symmetric else np.zeros, LARGE), MpiSide(np.zeros, LARGE)
    for collective in COLLECTIVES:
        for size in SIZES:
            arguments = collective, size, options.rounds(max(4, min(5_000, (32 << 20) // size)))
            speedup = SUM_SPEEDUPS.get(size) if collective == "sum" else 1
            yield Case(
                f"{WORLD.size} PEs{'' if symmetric else ', private'}: {collective}, {size_label(size)}",
                "us",
                partial(latency, ours, *arguments),
                {"mpi4py": partial(latency, mpi, *arguments)},
                speedup if symmetric else None,
            )
    shmem.finalize()


def crowded(options: Options) -> Iterator[Case]:
    allowed = os.sched_getaffinity(0)
    cores = WORLD.bcast(sorted(allowed)[:CROWDED_CORES])
    os.sched_setaffinity(0, cores)  # before init, which counts the cores
    shmem.init(transport="direct")
    harness.note_mpi()
    # An MPI that spins takes a time slice for every step, and beating that would show nothing.
    yields = MPI.get_vendor()[0] == "Open MPI" and os.environ.get(MPI_YIELDS) == "1"
    if not yields:
        harness.note(f"the peer needs Open MPI, with {MPI_YIELDS}=1")

    def case(name: str, ours: Trial, mpi: Trial) -> Case:
        peers = {"mpi4py": mpi} if yields else {}
        return Case(f"{WORLD.size} PEs on {len(cores)} cores: {name}", "us", ours, peers, speedup=1)

    rounds = options.rounds(1_000)
    yield case("barrier", *(partial(barrier_latency, b, rounds) for b in (shmem.barrier_all, WORLD.Barrier)))
    sides = Side(shmem.zeros, 512), MpiSide(np.zeros, 512)
    for size in (8, 512):
        yield case(f"sum, {size_label(size)}", *(partial(latency, s, "sum", size, rounds) for s in sides))
    shmem.finalize()
    os.sched_setaffinity(0, allowed)


if __name__ == "__main__":
    harness.main(
        __doc__,
        {
            "symmetric": partial(sweep, symmetric=True),
            "private": partial(sweep, symmetric=False),
            "crowded": crowded,
        },
        default=["symmetric", "private"],
        pes=None,
    )
