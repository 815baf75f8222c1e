"""float32 sums on the GPU, called from Python: small ones beside NVSHMEM, and a large one beside a copy."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import NamedTuple

import cupy
import numpy as np

import harness
import pyshmem as shmem
from harness import WORLD, Case, Options, Trial, check, size_label
from kernel_sides import Nvshmem, compile_module, note_gpu

SPEEDUPS = {8: 1, 64 << 10: 2.5}
BULK = 256 << 20


class Side(NamedTuple):
    """Two float32 arrays, and a loop that queues `rounds` operations from the one into the other."""

    target: cupy.ndarray
    source: cupy.ndarray
    enqueue: Callable[[int], None]


def ours(size: int, *, symmetric: bool) -> Side:
    zeros = partial(shmem.zeros, device="cuda") if symmetric else cupy.zeros
    target, source = (zeros(size // 4, "float32") for _ in range(2))

    def enqueue(rounds: int) -> None:
        sum_reduce = shmem.sum_reduce
        for _ in repeat(None, rounds):
            sum_reduce(target, source)

    return Side(target, source, enqueue)


def theirs(peer: Nvshmem, size: int) -> Side:
    target, source = (array.view(np.float32)[: size // 4] for array in (peer.target, peer.source))
    return Side(target, source, partial(peer.float_sums, size // 4))


def copies(size: int) -> Side:
    target, source = (cupy.zeros(size // 4, "float32") for _ in range(2))

    def enqueue(rounds: int) -> None:
        for _ in repeat(None, rounds):
            target.data.copy_from_device_async(source.data, size)

    return Side(target, source, enqueue)


def idle() -> Side:
    word = cupy.zeros(1, "float32")
    return Side(word, word, lambda rounds: None)


class Trials:
    """Timed, checked batches. The clock runs from the first call until the last PE's stream is empty."""

    def __init__(self) -> None:
        self._module = compile_module("sums.cu")
        self._salts = itertools.count()

    def latency(self, side: Side, rounds: int) -> float:
        total = WORLD.size * (WORLD.size + 1) // 2
        return self._seconds(side, rounds, WORLD.rank + 1, total) * 1e6

    def bandwidth(self, side: Side, rounds: int) -> float:
        return WORLD.size * BULK / self.latency(side, rounds) / 1e3

    def copy_bandwidth(self, side: Side, rounds: int) -> float:
        return WORLD.size * BULK / self._seconds(side, rounds, 1, 1) / 1e9

    def _seconds(self, side: Side, rounds: int, source_weight: int, target_weight: int) -> float:
        stream, salt, wrong = cupy.cuda.get_current_stream(), next(self._salts), cupy.zeros(1, np.int32)

        def batch() -> None:
            side.enqueue(rounds)
            stream.synchronize()

        self._launch("write_terms", side.source, salt, source_weight)
        stream.synchronize()
        seconds = harness.slowest(batch)
        shmem.quiet()  # raises what a kernel found
        self._launch("check_terms", side.target, salt, target_weight, wrong)
        check(wrong.get()[0] == 0, f"a target of {side.target.nbytes} bytes")
        return seconds / rounds

    def _launch(self, kernel: str, array: cupy.ndarray, salt: int, weight: int, *more: object) -> None:
        arguments = array, np.int64(array.size), np.int32(salt), np.int32(weight), *more
        self._module.get_function(kernel)((math.ceil(array.size / 256),), (256,), arguments)


def name(size: int, symmetric: bool) -> str:
    return f"GPU, {WORLD.size} PEs{'' if symmetric else ', private'}: sum, {size_label(size)}"


def start() -> Trials:
    shmem.init(transport="direct")
    shmem.device_ctx()  # chooses this PE's GPU, before anything else is put on one
    note_gpu()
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
