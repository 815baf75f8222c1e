"""float32 sums on the GPU, called from Python: small ones beside NVSHMEM, and a large one beside a copy."""

import itertools
from collections.abc import Iterator
from functools import partial

import cupy

import pyshmem as shmem
from pyshmem._bench import harness
from pyshmem._bench.harness import WORLD, Case, Options, Trial, size_label
from pyshmem._bench.kernel_sides import Nvshmem
from pyshmem._bench.machine import note_gpu
from pyshmem._bench.sum_trials import Trials, copies, idle, ours, theirs

SPEEDUPS = {8: 1, 64 << 10: 2.5}
BULK = 256 << 20


def name(size: int, symmetric: bool) -> str:
    return f"GPU, {WORLD.size} PEs{'' if symmetric else ', private'}: sum, {size_label(size)}"


def start() -> Trials:
    shmem.init(transport="direct")
    note_gpu()  # This chooses the PE's GPU, before anything else is put on one.
    return Trials()


def small(options: Options) -> Iterator[Case]:
    trials, rounds = start(), options.rounds(300)
    peer = Nvshmem.if_installed(max(SPEEDUPS) // 8) if options.peers else None
    for symmetric, (size, speedup) in itertools.product((True, False), SPEEDUPS.items()):
        peers: dict[str, Trial] = {}
        if peer:
            peers["NVSHMEM"] = partial(trials.latency, theirs(peer, size), rounds)
        trial = partial(trials.latency, ours(size, symmetric=symmetric), rounds)
        yield Case(name(size, symmetric), "us", trial, peers, speedup if symmetric else None)
    WORLD.Barrier()
    if peer:
        peer.close()
    shmem.finalize()


def bulk(options: Options) -> Iterator[Case]:
    """Each of n PEs reads 1/n of every source and writes 1/n of every target: as a copy of n arrays does."""
    trials, rounds = start(), options.rounds(10)
    peers: dict[str, Trial] = {}
    if len(set(WORLD.allgather(cupy.cuda.Device().pci_bus_id))) == 1:
        # One copy that has the GPU to itself is the ceiling, so PE 0 makes it and the others queue nothing.
        side = copies(WORLD.size * BULK) if WORLD.rank == 0 else idle()
        peers["GPU copy"] = partial(trials.copy_bandwidth, side, rounds)
    else:
        harness.note("the PEs do not share a GPU, so a copy within one is no yardstick")
    for symmetric in (True, False):
        trial = partial(trials.bandwidth, ours(BULK, symmetric=symmetric), rounds)
        yield Case(name(BULK, symmetric), "GB/s", trial, peers, 0.7 if symmetric else None)
    shmem.finalize()


if __name__ == "__main__":
    harness.main(__doc__, {"small": small, "bulk": bulk}, default=["small"], pes=None)
