"""Calls from Python on a CPU heap, beside mpi4py and numpy.copyto."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat

import numpy as np

import harness
import pyshmem as shmem
from harness import WORLD, Case, Options, Trial, check, size_label, stamp
from host_sides import WINDOW, MpiRma, MpiSendRecv, Pyshmem, Side
from report import Unit

LARGE = 4 << 20
SIZES = (8, 64, 512, 4 << 10, 32 << 10, 256 << 10, LARGE)
IDLE_SECONDS = 0.02  # long enough for the engine to stop spinning
ORIGIN = WORLD.rank == 0  # one-sided cases go from PE 0 to PE 1


def timed(side: Side, loop: Callable[[], object], *, everyone: bool = False) -> float:
    side.synchronize()
    start = time.perf_counter()
    if everyone or ORIGIN:
        loop()
    seconds = time.perf_counter() - start
    side.synchronize()
    return seconds if everyone or ORIGIN else math.nan


def timed_puts(side: Side, size: int, loop: Callable[[int], object]) -> float:
    words = size // 8
    data = side.private[:words] = stamp() + np.arange(words)
    seconds = timed(side, lambda: loop(words))
    check(ORIGIN or np.array_equal(side.symmetric[:words], data), f"put of {size} bytes")
    return seconds


def put_latency(side: Side, size: int, rounds: int) -> float:
    return timed_puts(side, size, lambda words: side.put(words, rounds)) / rounds * 1e6


def put_bandwidth(side: Side, size: int, rounds: int) -> float:
    return size / put_latency(side, size, rounds) / 1e3


def window_rate(side: Side, size: int, rounds: int) -> float:
    return rounds * WINDOW / timed_puts(side, size, lambda words: side.put_windows(words, rounds)) / 1e6


def window_bandwidth(side: Side, size: int, rounds: int) -> float:
    return window_rate(side, size, rounds) * size / 1e3


def put_after_idling(side: Side) -> float:
    value = side.private[0] = stamp()
    side.synchronize()
    time.sleep(IDLE_SECONDS)
    start = time.perf_counter()
    if ORIGIN:
        side.put(1, 1)
    seconds = time.perf_counter() - start
    if not ORIGIN:
        time.sleep(IDLE_SECONDS)  # entering the barrier now would wake an engine
    side.synchronize()
    check(ORIGIN or side.symmetric[0] == value, "put after idling")
    return seconds * 1e6


def get_latency(side: Side, size: int, rounds: int) -> float:
    words = size // 8
    data = side.symmetric[:words] = stamp() + np.arange(words)
    seconds = timed(side, lambda: side.get(words, rounds))
    check(not ORIGIN or np.array_equal(side.private[:words], data), f"get of {size} bytes")
    return seconds / rounds * 1e6


def fetch_add(side: Side, rounds: int) -> float:
    first = side.symmetric[0] = stamp()
    seconds = timed(side, lambda: check(side.fetch_add(rounds) == first + rounds - 1, "fetched value"))
    check(ORIGIN or side.symmetric[0] == first + rounds, "counter after fetch-add")
    return seconds / rounds * 1e6


def ping_pong(side: Pyshmem | MpiRma, rounds: int) -> float:
    values = range(first := stamp(), first + rounds)
    seconds = timed(side, lambda: side.ping_pong(values), everyone=True)
    check(side.symmetric[0] == values[-1], "ping-pong payload")
    return seconds / rounds / 2 * 1e6


def barrier(side: Side, rounds: int) -> float:
    seconds = timed(side, lambda: side.barrier(rounds), everyone=True)
    harness.check_barrier(lambda: side.barrier(1))
    return seconds / rounds * 1e6


def copy_bandwidth(side: Side, target: np.ndarray, rounds: int) -> float:
    def loop() -> None:
        for _ in repeat(None, rounds):
            np.copyto(target, side.private)

    side.private[0] = stamp()
    seconds = timed(side, loop)
    check(not ORIGIN or np.array_equal(target, side.private), "numpy.copyto")
    return target.nbytes * rounds / seconds / 1e9


class Sides:
    """pyshmem on one transport and, where that is `direct`, mpi4py beside it."""

    def __init__(self, transport: str) -> None:
        shmem.init(transport=transport)
        self.transport = transport
        self.ours = Pyshmem(LARGE // 8)
        self.mpi = {"mpi4py": MpiRma(LARGE // 8)} if transport == "direct" else {}
        if self.mpi:
            harness.note_mpi()

    def case(
        self,
        name: str,
        unit: Unit,
        trial: Callable[..., float],
        *arguments: int,
        speedup: float | None = None,
    ) -> Case:
        peers: dict[str, Trial] = {key: partial(trial, side, *arguments) for key, side in self.mpi.items()}
        ours = partial(trial, self.ours, *arguments)
        return Case(f"host {self.transport}: {name}", unit, ours, peers, speedup if peers else None)

    def close(self) -> None:
        for side in self.mpi.values():
            side.close()
        shmem.finalize()


def direct(options: Options) -> Iterator[Case]:
    sides, two_sided = Sides("direct"), MpiSendRecv(1)
    many, some, few = options.rounds(100_000), options.rounds(20_000), options.rounds(100)
    yield sides.case("8 B put + quiet", "us", put_latency, 8, many, speedup=6)
    yield sides.case("8 B get", "us", get_latency, 8, many, speedup=6)
    yield sides.case("fetch-add", "us", fetch_add, many, speedup=6)
    yield Case(
        "host direct: ping-pong, one way",
        "us",
        partial(ping_pong, sides.ours, some),
        {
            "mpi4py RMA": partial(ping_pong, sides.mpi["mpi4py"], some),
            "mpi4py send": partial(ping_pong, two_sided, some),
        },
        speedup=2,
    )
    yield sides.case("barrier", "us", barrier, some, speedup=2)
    yield Case(
        "host direct: 4 MiB put",
        "GB/s",
        partial(put_bandwidth, sides.ours, LARGE, few),
        {"numpy.copyto": partial(copy_bandwidth, sides.ours, np.ones_like(sides.ours.private), few)},
        speedup=0.95,
    )
    two_sided.close()
    sides.close()


def loopback(options: Options) -> Iterator[Case]:
    sides, rounds = Sides("loopback"), options.rounds(2_000)
    yield sides.case("8 B put + quiet, warm", "us", put_latency, 8, rounds)
    yield Case(
        "host loopback: 8 B put + quiet, idled", "us", partial(put_after_idling, sides.ours), repeats=21
    )
    yield sides.case("8 B get", "us", get_latency, 8, rounds)
    yield sides.case("fetch-add", "us", fetch_add, rounds)
    yield sides.case("ping-pong, one way", "us", ping_pong, rounds)
    yield sides.case("barrier", "us", barrier, rounds)
    yield sides.case("4 MiB put", "GB/s", put_bandwidth, LARGE, options.rounds(50))
    sides.close()


def sweep(transport: str, options: Options) -> Iterator[Case]:
    def rounds(size: int, calls: int = 1) -> int:
        most = 20_000 if transport == "direct" else 2_000
        return options.rounds(max(1, min(most, (128 << 20) // size) // calls))

    sides = Sides(transport)
    for size in SIZES:
        yield sides.case(f"put latency, {size_label(size)}", "us", put_latency, size, rounds(size))
    for size in SIZES:
        yield sides.case(f"get latency, {size_label(size)}", "us", get_latency, size, rounds(size))
    for size in SIZES[:4]:
        yield sides.case(f"message rate, {size_label(size)}", "M/s", window_rate, size, rounds(size, WINDOW))
    for size in SIZES[3:]:
        yield sides.case(
            f"bandwidth, {size_label(size)}", "GB/s", window_bandwidth, size, rounds(size, WINDOW)
        )
    sides.close()


if __name__ == "__main__":
    harness.main(
        __doc__,
        {
            "direct": direct,
            "loopback": loopback,
            "direct-sizes": partial(sweep, "direct"),
            "loopback-sizes": partial(sweep, "loopback"),
        },
    )
