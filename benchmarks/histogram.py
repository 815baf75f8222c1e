"""Every PE counts a million keys of its own: into shared bins, and into private ones with numpy.add.at."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import pyshmem as shmem
from pyshmem._bench import harness
from pyshmem._bench.harness import WORLD, Case, Options, check

KEYS = 1_000_000
BINS = 1024


class Histogram:
    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self._keys = np.random.default_rng(WORLD.rank).integers(BINS, size=KEYS)
        self._own_counts = rounds * np.bincount(self._keys, minlength=BINS)
        self._all_counts = WORLD.allreduce(self._own_counts)
        self._bins = shmem.zeros(BINS, "int64")

    def shared(self, holders: int) -> float:
        """The first `holders` PEs hold equal runs of the bins."""
        share = BINS // holders
        owners, slots = np.divmod(self._keys, share)
        pe = owners if holders > 1 else 0

        def count() -> None:
            for _ in range(self._rounds):
                shmem.atomic_add_at(self._bins, slots, 1, pe)
                shmem.quiet()

        self._bins.fill(0)
        shmem.barrier_all()
        seconds = harness.slowest(count)
        shmem.barrier_all()
        expected = np.zeros(BINS, np.int64)
        if WORLD.rank < holders:
            expected[:share] = self._all_counts.reshape(holders, share)[WORLD.rank]
        check(np.array_equal(self._bins, expected), "the shared bins")
        return self._rate(seconds)

    def private(self) -> float:
        bins = np.zeros(BINS, np.int64)

        def count() -> None:
            for _ in range(self._rounds):
                np.add.at(bins, self._keys, 1)

        seconds = harness.slowest(count)
        check(np.array_equal(bins, self._own_counts), "the private bins")
        return self._rate(seconds)

    def _rate(self, seconds: float) -> float:
        return KEYS * self._rounds / seconds / 1e6


def cases(transport: str, options: Options) -> Iterator[Case]:
    shmem.init(transport=transport)
    histogram = Histogram(options.rounds(5))
    for name, holders in (("bins on both PEs", 2), ("bins on PE 0", 1)):
        yield Case(
            f"histogram {transport}: {name}",
            "M/s",
            partial(histogram.shared, holders),
            {"numpy.add.at": histogram.private},
            speedup=1 / 3 if transport == "direct" else None,
        )
    shmem.finalize()


if __name__ == "__main__":
    harness.main(__doc__, {name: partial(cases, name) for name in ("direct", "loopback")})
