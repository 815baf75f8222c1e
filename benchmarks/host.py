"""Calls from Python on a CPU heap, beside mpi4py and numpy.copyto."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import pyshmem as shmem
from pyshmem._bench import harness
from pyshmem._bench.harness import Case, Options, Trial, size_label
from pyshmem._bench.host_sides import WINDOW, MpiRma, MpiSendRecv, Pyshmem
from pyshmem._bench.host_trials import (
    barrier,
    copy_bandwidth,
    fetch_add,
    get_latency,
    ping_pong,
    put_after_idling,
    put_bandwidth,
    put_latency,
    window_bandwidth,
    window_rate,
)
from pyshmem._bench.report import Unit

LARGE = 4 << 20
SIZES = (8, 64, 512, 4 << 10, 32 << 10, 256 << 10, LARGE)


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
