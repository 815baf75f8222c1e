"""The two ends of a queue pair, each alone: kernels that post, and the engine that executes."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import pyshmem as shmem
from pyshmem._bench import harness
from pyshmem._bench.harness import WORLD, Case, Options, check
from pyshmem.qp import QueuePair


def engine_rate(queue: QueuePair, target: Any, words: int) -> float:
    """Times a ring full of writes that were posted beforehand, from its doorbell to its last CQE."""
    rows, word = target[:, :words], target[0, -1:]
    source = harness.stamp() + np.arange(rows.size, dtype=np.uint64).reshape(rows.shape)
    rate = 0.0
    if WORLD.rank == 0:
        before = queue.stats()
        for row, values in zip(rows, source, strict=True):  # The whole view would be one strided WQE.
            queue.put_nbi(row, values, ring=False)
        check(queue.stats()["wqes"] - before["wqes"] == len(rows), "each row is one WQE")
        check(queue.stats()["doorbells"] == before["doorbells"], "nothing was rung while posting")
        start = time.perf_counter()
        queue.ring_doorbell()
        queue.atomic_fetch(word, "fetch", 0)  # A quiet would also take the time to let go of every row.
        rate = len(rows) / (time.perf_counter() - start) / 1e6
        queue.quiet()
    shmem.barrier_all()
    check(WORLD.rank == 0 or np.array_equal(rows, source), "the engine's writes")
    shmem.barrier_all()
    return rate


def engine(options: Options) -> Iterator[Case]:
    shmem.init(transport="direct")
    target = shmem.zeros((options.rounds(30_000), 32), "uint64")
    with QueuePair(1, depth=32768) as queue:
        for name, words, goal in (("8 B", 1, 15), ("128 B", 16, None)):
            trial = partial(engine_rate, queue, target, words)
            yield Case(f"engine alone, CPU heap: {name} writes", "M/s", trial, goal=goal, repeats=21)
    shmem.finalize()


def posting(options: Options) -> Iterator[Case]:
    import cupy

    from pyshmem._bench.posting_trials import LoneRings, Posters

    shmem.init(transport="direct")
    shmem.device_ctx()
    posters = Posters(cupy.cuda.Device().attributes["MultiProcessorCount"], warps=1, lanes=32)
    own, shared = (partial(LoneRings(count, on_host=False).rate, posters) for count in (posters.blocks, 1))
    yield Case(f"kernel posting alone: {posters.blocks} rings", "M/s", own, goal=500)
    yield Case("kernel posting alone: one shared ring", "M/s", shared)
    shmem.finalize()


if __name__ == "__main__":
    harness.main(__doc__, {"engine": engine, "posting": posting}, default=["engine"])
