"""What a PE on `fabric` costs as a job grows: the time to start and to connect, and memory.

Each figure is taken once, since only a process's first init loads libraries.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import pyshmem as shmem
from pyshmem._bench import harness
from pyshmem._bench.harness import WORLD, Case, Options, check, slowest, stamp
from pyshmem._bench.report import Unit


def mean_memory() -> float:
    """MiB of proportional set size, which shares out a page among the processes that map it."""
    WORLD.Barrier()
    lines = (line.split() for line in Path("/proc/self/smaps_rollup").read_text().splitlines())
    kib = next(int(words[1]) for words in lines if words[0] == "Pss:")
    return float(WORLD.allreduce(kib)) / WORLD.size / 1024


def scale(hosts: int, options: Options) -> Iterator[Case]:
    def row(name: str, unit: Unit, figure: float) -> Case:
        where = f"{WORLD.size} PEs on {hosts} host{'s' * (hosts > 1)}"
        return Case(f"{where}: {name}", unit, lambda: figure, repeats=1, warm_up=False)

    def put_to_all() -> None:
        for step in range(1, WORLD.size + 1):
            shmem.put_nbi(words[WORLD.rank : WORLD.rank + 1], mine, (WORLD.rank + step) % WORLD.size)
        shmem.barrier_all()

    os.environ["PYSHMEM_TEST_HOST_PES"] = str(WORLD.size // hosts)
    WORLD.alltoall([None] * WORLD.size)  # MPI's own connections are not ours to count
    before = mean_memory()
    yield row("init", "ms", 1e3 * slowest(lambda: shmem.init(transport="fabric")))
    yield row("memory after init", "MiB", mean_memory() - before)

    words, expected = shmem.zeros(WORLD.size, "int64"), stamp() + np.arange(WORLD.size)
    mine = expected[WORLD.rank : WORLD.rank + 1]
    yield row("memory, first array", "MiB", mean_memory() - before)
    yield row("first put to every PE", "ms", 1e3 * slowest(put_to_all))
    check(np.array_equal(words, expected), "a put from every PE")
    yield row("memory, all connected", "MiB", mean_memory() - before)
    shmem.finalize()


if __name__ == "__main__":
    groups = {"one-host": partial(scale, 1), "many-hosts": partial(scale, WORLD.size)}
    harness.main(__doc__, groups, default=["one-host"], pes=None)
