"""The two ends of a queue pair, each alone: kernels that post, and the engine that executes."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import pyshmem as shmem
from pyshmem._bench import harness
from pyshmem._bench.harness import WORLD, Case, Options, check
from pyshmem.qp import QueuePair, decode_wqe

DEPTH = 1024  # as in queue_pair.cu
WARP = 32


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


class Poster:
    def __init__(self) -> None:
        import cupy

        from pyshmem._bench.kernel_sides import compile_module

        self.cupy = cupy
        self.target, self.source = (shmem.zeros(8 * WARP, "uint64", device="cuda") for _ in range(2))
        self.module = compile_module(Path(__file__).with_suffix(".cu"), *shmem.kernel_options())
        self.blocks = cupy.cuda.Device().attributes["MultiProcessorCount"]
        size = cupy.zeros(1, "uint64")
        self.module.get_function("ring_size")((1,), (1,), (size,))
        self.rings = cupy.zeros((self.blocks, int(size[0])), "uint8")

    def rate(self, rings: int, rounds: int) -> float:
        """A warp on each SM posts to one of `rings` rings."""
        rate = 0.0
        if WORLD.rank == 0:
            self.module.get_function("set_up")((rings,), (1,), (self.rings, np.int32(1)))
            operands = shmem.device_ctx(), self.rings, np.int32(rings), self.target, self.source
            start, end = self.cupy.cuda.Event(), self.cupy.cuda.Event()
            start.record()
            self.module.get_function("post")((self.blocks,), (WARP,), (*operands, np.int32(rounds)))
            end.record()
            end.synchronize()
            posted = self.blocks * WARP * rounds
            self._check(self.rings[rings - 1].get().tobytes(), rings - 1, posted // rings)
            rate = posted / self.cupy.cuda.get_elapsed_time(start, end) / 1e3
        shmem.barrier_all()
        return rate

    def _check(self, ring: bytes, qpn: int, posted: int) -> None:
        for index in range(max(0, posted - DEPTH), posted):
            wqe = decode_wqe(ring[index % DEPTH * 64 :][:64])
            expected = ("write", index % 65536, qpn, 64, self.source.data.ptr + index % WARP * 64)
            check((wqe.op, wqe.index, wqe.qpn, wqe.length, wqe.laddr) == expected, f"WQE {index}")
        doorbell, record = ring[DEPTH * 64 :][:8], ring[DEPTH * 64 + 8 :][:4]
        check(doorbell == ring[(posted - 1) % DEPTH * 64 :][:8], "the doorbell register")
        check(int.from_bytes(record, "big") == posted % 65536, "the doorbell record")


def posting(options: Options) -> Iterator[Case]:
    shmem.init(transport="direct")
    poster = Poster()
    own = partial(poster.rate, poster.blocks, options.rounds(1000))
    yield Case(f"kernel posting alone: {poster.blocks} rings", "M/s", own, goal=500)
    yield Case("kernel posting alone: one shared ring", "M/s", partial(poster.rate, 1, options.rounds(50)))
    shmem.finalize()


if __name__ == "__main__":
    harness.main(__doc__, {"engine": engine, "posting": posting}, default=["engine"])
