"""Calls on a GPU heap, beside NVSHMEM. run.py starts each group with the MPS settings that it needs."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import pyshmem as shmem
from pyshmem._bench import harness
from pyshmem._bench import kernel_trials as trials
from pyshmem._bench.harness import Case, Options, Trial, size_label
from pyshmem._bench.kernel_sides import Nvshmem, Pyshmem, Work, block_puts
from pyshmem._bench.machine import note_gpu
from pyshmem._bench.report import Unit

HUGE = 512 << 20  # ten times a large L2 cache
LARGE = 64 << 20
SIZES = (8, 512, 32 << 10, 2 << 20)
MESSAGE_SIZES = (8, 64, 512, 4 << 10)


class Sides:
    """pyshmem on one transport and, where that is `direct`, NVSHMEM beside it."""

    def __init__(self, transport: str, size: int, options: Options) -> None:
        shmem.init(transport=transport)
        self.transport = transport
        self.ours = Pyshmem(size // 8)
        self.peer = Nvshmem.if_installed(size // 8) if transport == "direct" and options.peers else None
        note_gpu()

    def case(
        self,
        name: str,
        unit: Unit,
        trial: Callable[..., float],
        *arguments: object,
        caller: str = "kernel",
        speedup: float | None = None,
        goal: float | None = None,
    ) -> Case:
        peers: dict[str, Trial] = {"NVSHMEM": partial(trial, self.peer, *arguments)} if self.peer else {}
        ours = partial(trial, self.ours, *arguments)
        return Case(f"{caller} {self.transport}: {name}", unit, ours, peers, speedup, goal)

    def close(self) -> None:
        trials.synchronize()
        if self.peer:
            self.peer.close()
        shmem.finalize()


def word_rates(sides: Sides, blocks: int, rounds: int, goal: float | None = None) -> Iterator[Case]:
    work = Work("word_puts", rounds, blocks, threads=256)
    adjacent = np.arange(work.blocks * work.threads * rounds, dtype=np.uint64)
    scattered = np.random.default_rng(0).permutation(adjacent) * np.uint64(8)
    yield sides.case("8 B puts, scattered", "M/s", trials.word_rate, work, scattered, goal=goal)
    yield sides.case("8 B puts, adjacent", "M/s", trials.word_rate, work, adjacent, goal=goal)


def sweeps(sides: Sides, options: Options, blocks: int, most_rounds: int) -> Iterator[Case]:
    for size in SIZES:
        work = block_puts(size, rounds=options.rounds(200 if size < 1 << 20 else 20))
        yield sides.case(f"block put + quiet, {size_label(size)}", "us", trials.block_latency, work)
    for size in SIZES[1:]:
        work = block_puts(32 * size, blocks=32, rounds=options.rounds(10))
        yield sides.case(f"puts from 32 blocks, {size_label(size)}", "GB/s", trials.block_bandwidth, work)
    for size in MESSAGE_SIZES:
        rounds = min(most_rounds, sides.ours.target.nbytes // (blocks * 256 * size))
        work = Work("thread_puts", rounds, blocks, threads=256, words=size // 8)
        yield sides.case(f"message rate, {size_label(size)}", "M/s", trials.thread_rate, work)
    for size in (*SIZES, LARGE):
        name, rounds = f"queued puts, {size_label(size)}", options.rounds(100 if size < LARGE else 4)
        yield sides.case(name, "us", trials.host_put, size, rounds, caller="host GPU")


def direct(options: Options) -> Iterator[Case]:
    sides, rounds = Sides("direct", HUGE, options), options.rounds(500)
    yield sides.case("signal ping-pong, one way", "us", trials.ping_pong, rounds, speedup=0.95)
    yield sides.case("p + quiet", "us", trials.put_quiet, rounds, speedup=0.95)
    yield sides.case("fetch-add", "us", trials.fetch_add, rounds, speedup=0.95)
    yield sides.case("barrier", "us", trials.barrier, 10 * rounds, speedup=1.3)
    yield sides.case("put from 8 blocks", "GB/s", trials.block_bandwidth, block_puts(HUGE, 8), speedup=1.3)
    sides.close()


def direct_bulk(options: Options) -> Iterator[Case]:
    sides = Sides("direct", HUGE, options)
    yield sides.case("whole-GPU put", "GB/s", trials.block_bandwidth, block_puts(HUGE, 1024), speedup=0.95)
    yield from word_rates(sides, blocks=1024, rounds=16)
    yield from sweeps(sides, options, blocks=256, most_rounds=64)
    sides.close()


def stream(options: Options) -> Iterator[Case]:
    sides = Sides("direct", 8, options)
    yield sides.case("barrier", "us", trials.stream_barrier, options.rounds(30), caller="stream", speedup=5)
    sides.close()


def loopback(options: Options) -> Iterator[Case]:
    sides, rounds = Sides("loopback", LARGE, options), options.rounds(4)
    yield sides.case("p + quiet, warm", "us", trials.put_quiet, options.rounds(20), goal=16)
    idled = partial(trials.put_quiet, sides.ours, 1, idled=True)
    yield Case("kernel loopback: launch + p + quiet, idled", "us", idled, repeats=21)
    yield from word_rates(sides, blocks=64, rounds=2, goal=1)
    yield Case(
        "kernel loopback: 64 MiB put",
        "GB/s",
        partial(trials.block_bandwidth, sides.ours, block_puts(LARGE, rounds=rounds)),
        {"pinned copies": trials.PinnedCopies(LARGE, rounds)},
        speedup=0.8,
    )
    sides.close()


def loopback_sizes(options: Options) -> Iterator[Case]:
    sides = Sides("loopback", LARGE, options)
    yield from sweeps(sides, options, blocks=8, most_rounds=1)
    sides.close()


if __name__ == "__main__":
    harness.main(
        __doc__,
        {
            "direct": direct,
            "direct-bulk": direct_bulk,
            "stream": stream,
            "loopback": loopback,
            "loopback-sizes": loopback_sizes,
        },
        default=["direct"],
    )
