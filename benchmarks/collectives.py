"""Collectives from Python on the CPU, beside mpi4py. A size is that of one PE's block."""

import os
from collections.abc import Iterator
from functools import partial

import numpy as np
from mpi4py import MPI

import pyshmem as shmem
from pyshmem._bench import harness
from pyshmem._bench.collective_trials import MpiSide, Side, barrier_latency, latency
from pyshmem._bench.harness import WORLD, Case, Options, Trial, size_label

LARGE = 16 << 20
SIZES = (8, 64, 512, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 2 << 20, LARGE)
SUM_SPEEDUPS = {8: 5, 64 << 10: 6, LARGE: 2}
COLLECTIVES = ("sum", "broadcast", "broadcast in place", "fcollect", "alltoall")
CROWDED_CORES = 2
MPI_YIELDS = "OMPI_MCA_mpi_yield_when_idle"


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
