"""Calls from Python over libfabric's TCP provider, beside a bare libfabric program and mpi4py on TCP.

Start it as `run.py fabric`, which forces MPI onto TCP.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from mpi4py import MPI

import libfabric_peer
import pyshmem as shmem
from pyshmem._bench import harness, host_trials
from pyshmem._bench.harness import PEER, WORLD, Case, Options
from pyshmem._bench.host_sides import WINDOW, MpiRma, Pyshmem, Side, Words
from pyshmem._bench.report import Unit

LARGE = 1 << 20


class Bare:
    """The loops of libfabric_peer.cpp."""

    def __init__(self, words: int) -> None:
        self.symmetric: Words = np.zeros(words, np.int64)
        self.private: Words = np.zeros(words, np.int64)
        self._peer = libfabric_peer.load(WORLD.bcast(libfabric_peer.build() if WORLD.rank == 0 else None))
        card = ctypes.create_string_buffer(self._peer.peer_card_size())
        provider = self._peer.peer_open(self.symmetric.ctypes.data, self.private.ctypes.data, 8 * words, card)
        self._peer.peer_meet(WORLD.allgather(card.raw)[PEER])
        major, minor = divmod(self._peer.fi_version(), 1 << 16)
        harness.note(f"libfabric {major}.{minor}, provider {provider.decode()} on lo")

    def close(self) -> None:
        WORLD.Barrier()
        self._peer.peer_close()

    def synchronize(self) -> None:
        self._peer.peer_barrier(1)

    def put(self, words: int, rounds: int) -> None:
        self._peer.peer_put(8 * words, 1, rounds)

    def put_windows(self, words: int, rounds: int) -> None:
        self._peer.peer_put(8 * words, WINDOW, rounds)

    def get(self, words: int, rounds: int) -> None:
        self._peer.peer_get(8 * words, rounds)

    def fetch_add(self, rounds: int) -> int:
        return int(self._peer.peer_fetch_add(rounds))

    def barrier(self, rounds: int) -> None:
        self._peer.peer_barrier(rounds)


class MpiOnTcp(MpiRma):
    def _open(self, words: int) -> MPI.Win:
        """Memory that MPI allocated would be shared between the processes, whatever its settings."""
        return MPI.Win.Create(np.zeros(words, np.int64), 8, comm=WORLD)


def expect_tcp(side: Side, name: str) -> None:
    def carried() -> int:
        lines = (line.split() for line in Path("/proc/net/dev").read_text().splitlines())
        return next(int(words[1]) for words in lines if words[0] == "lo:")

    before = carried()
    WORLD.Barrier()
    host_trials.put_latency(side, LARGE, 4)
    if carried() - before < 4 * LARGE:
        raise RuntimeError(f"the puts of {name} do not cross lo; start this benchmark as `run.py fabric`")


def fabric(options: Options) -> Iterator[Case]:
    os.environ.update(PYSHMEM_PROVIDER="tcp", PYSHMEM_INTERFACE="lo")
    shmem.init(transport="fabric")
    ours, bare, mpi = Pyshmem(LARGE // 8), Bare(LARGE // 8), MpiOnTcp(LARGE // 8)
    harness.note_mpi()
    for side, name in ((ours, "pyshmem"), (bare, "libfabric"), (mpi, "MPI")):
        expect_tcp(side, name)

    def cases(
        name: str, unit: Unit, trial: Callable[..., float], *arguments: int, speedup: float | None = None
    ) -> Iterator[Case]:
        mine, floor, rival = (partial(trial, side, *arguments) for side in (ours, bare, mpi))
        yield Case(f"fabric: {name}", unit, mine, {"bare libfabric": floor}, speedup, repeats=11)
        yield Case(f"fabric and MPI: {name}", unit, mine, {"mpi4py on TCP": rival})

    many, few = options.rounds(2_000), options.rounds(100)
    yield from cases("8 B put + quiet", "us", host_trials.put_latency, 8, many, speedup=1 / 1.5)
    yield from cases("1 MiB put + quiet", "GB/s", host_trials.put_bandwidth, LARGE, few, speedup=0.8)
    yield from cases("8 B get", "us", host_trials.get_latency, 8, many)
    yield from cases("fetch-add", "us", host_trials.fetch_add, many)
    yield from cases("message rate, 8 B", "M/s", host_trials.window_rate, 8, few)
    yield from cases("barrier", "us", host_trials.barrier, many)
    mpi.close()
    bare.close()
    shmem.finalize()


if __name__ == "__main__":
    harness.main(__doc__, {"fabric": fabric})
