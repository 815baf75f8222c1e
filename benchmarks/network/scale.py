"""What a PE on `fabric` costs as a job grows: the time to start and to connect, and memory.

Each figure is taken once, as the job starts, since only a process's first init loads libraries.
"""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import pyshmem as shmem
from pyshmem._base.types import TransportOrAuto

from ..harness.cases import Case, Context, TableSpec
from ..harness.timing import slowest
from ..harness.world import WORLD, check, unique_value

_milliseconds: dict[str, float] = {}
_mebibytes: dict[str, float] = {}


def init(transport: TransportOrAuto | None) -> None:
    """Starts pyshmem and connects every PE to every other, and keeps what each step costs."""

    def put_to_all() -> None:
        for step in range(1, WORLD.size + 1):
            shmem.put_nbi(words[WORLD.rank : WORLD.rank + 1], mine, (WORLD.rank + step) % WORLD.size)
        shmem.barrier_all()

    WORLD.alltoall([None] * WORLD.size)  # MPI makes its own connections now, so that they are not counted.
    before = _mean_memory()
    _milliseconds["init"] = 1e3 * slowest(lambda: shmem.init(transport=transport))
    _mebibytes["after init"] = _mean_memory() - before

    words, expected = shmem.zeros(WORLD.size, "int64"), unique_value() + np.arange(WORLD.size)
    mine = expected[WORLD.rank : WORLD.rank + 1]
    _mebibytes["with an array"] = _mean_memory() - before
    _milliseconds["first put to every PE"] = 1e3 * slowest(put_to_all)
    check(np.array_equal(words, expected), "a put from every PE")
    _mebibytes["with all peers connected"] = _mean_memory() - before


def tables(ctx: Context) -> Iterator[TableSpec]:
    def case(figure: float) -> Case:
        return Case(lambda: figure, samples=1, warm_up=False)

    where = "as separate hosts" if os.environ.get("PYSHMEM_TEST_HOST_PES") else "on one host"
    job = f"{WORLD.size} PEs {where}"
    yield TableSpec(f"Time to start, {job}", "ms", {n: partial(case, x) for n, x in _milliseconds.items()})
    yield TableSpec(
        f"Memory added to a PE, {job}", "MiB", {n: partial(case, x) for n, x in _mebibytes.items()}
    )


def _mean_memory() -> float:
    """MiB of proportional set size, which shares out a page among the processes that map it."""
    WORLD.Barrier()
    lines = (line.split() for line in Path("/proc/self/smaps_rollup").read_text().splitlines())
    kib = next(int(words[1]) for words in lines if words[0] == "Pss:")
    return float(WORLD.allreduce(kib)) / WORLD.size / 1024
