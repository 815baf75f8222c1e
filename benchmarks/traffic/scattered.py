"""Scattered traffic from kernels, and the bare copies that are their floor.

Every PE sends at once. The clock runs from the launch until the last PE's quiet has returned.
"""

import ctypes
import functools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import cupyx
import numpy as np

import pyshmem as shmem

from ..harness import timing
from ..harness.cases import Case, Context, TableSpec, by_size, size_label
from ..harness.cuda import compile_module
from ..harness.peers import UnavailableError
from ..harness.world import PEER, WORLD, check, unique_value

ROWS, ROW_SIZES = 1024, (512, 14 << 10, 64 << 10)
GRIDS, GRID_SIZES = (32, 256, 1024, 4096, 32768), (512, 14 << 10)
SPREAD = 4  # Rows go to one in this many places, since the engine would join neighbours.
WORDS = 4096
SOURCES = 128  # rows, each of which goes to several places, as a token goes to its experts
TABLE_WORDS = 1 << 20


def tables(ctx: Context) -> Iterator[TableSpec]:
    traffic = functools.cache(partial(Traffic, SPREAD * max(GRIDS) * max(GRID_SIZES)))

    def from_warps(size: int, signalled: bool) -> Case:
        ours = partial(traffic().rows, Launch("warp_rows", ROWS // 4, 128), ROWS, size, signalled=signalled)
        return Case(ours, {"bare copies": lambda: bare_copies(ctx, ROWS, size).rate})

    def from_blocks(blocks: int, size: int) -> Case:
        return Case(partial(traffic().rows, Launch("block_rows", blocks, 128), max(GRIDS), size), samples=3)

    for signalled in (False, True):
        title = f"{ROWS:,} scattered puts{' with signals' * signalled}, one for each warp"
        yield TableSpec(title, "M/s", by_size(ROW_SIZES, partial(from_warps, signalled=signalled)), ROW_SIZES)
    for size in GRID_SIZES:
        grids = {f"{blocks:,} blocks": partial(from_blocks, blocks, size) for blocks in GRIDS}
        yield TableSpec(f"{max(GRIDS):,} scattered puts of {size_label(size)}, by grid", "M/s", grids)
    words = {
        "atomic_add": lambda: Case(partial(traffic().adds, WORDS)),
        "g": lambda: Case(partial(traffic().gets, WORDS)),
    }
    yield TableSpec(f"{WORDS:,} scattered words, one for each thread", "M/s", words)


def bare_copies(ctx: Context, count: int, size: int) -> "BareCopies":
    """The floor of a host thread that stages what it moves."""
    if ctx.transport != "loopback":
        raise UnavailableError("it is timed only beside loopback")
    if not hasattr(_driver(), "cuMemcpyBatchAsync_v2"):
        raise UnavailableError("batched copies need a CUDA 13 driver")
    return BareCopies(count, size)


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int


def _indices(count: int, among: int) -> Any:
    """Indices that are distinct, in no order, and the same on every PE."""
    return np.random.default_rng(0).permutation(among)[:count].astype(np.int32)


class Traffic:
    def __init__(self, max_bytes: int) -> None:
        self._module = compile_module(Path(__file__).with_name("scattered.cu"), *shmem.kernel_options())
        self._target = shmem.zeros(max(max_bytes // 8, TABLE_WORDS), "uint64", device="cuda")
        self._source = shmem.zeros(SOURCES << 13, "uint64", device="cuda")
        self._signal = shmem.new_signal(device="cuda")

    def rows(self, launch: Launch, count: int, size: int, *, signalled: bool = False) -> float:
        """Millions of puts a second."""
        words, first, indices = size // 8, unique_value(), cupy.asarray(_indices(count, SPREAD * count))
        values = cupy.arange(SOURCES * words, dtype="uint64").reshape(SOURCES, words) * WORLD.size + first
        self._source[: values.size], self._signal[...] = values.ravel() + WORLD.rank, 0
        counts = np.int32(count), np.int32(SOURCES), np.int64(words)
        seconds = self._run(
            launch, self._source, indices, *counts, self._signal if signalled else np.uint64(0)
        )
        places = self._target[: SPREAD * count * words].reshape(-1, words)
        arrived = places[indices].reshape(-1, SOURCES, words)
        check((arrived == values + PEER).all(), f"rows of {size} bytes")
        check(self._signal[0] == count * signalled, "the signal")
        return count / seconds / 1e6

    def adds(self, count: int) -> float:
        table, indices, first = self._table(count)
        seconds = self._run(Launch("adds", count // 256, 256), indices, np.uint64(0))
        table[indices] -= cupy.arange(1, count + 1, dtype="uint64")
        check(
            (table == cupy.arange(table.size, dtype="uint64") + (first + WORLD.rank)).all(), "scattered adds"
        )
        return count / seconds / 1e6

    def gets(self, count: int) -> float:
        (_, indices, first), found = self._table(count), cupy.zeros(count, "uint64")
        seconds = self._run(Launch("gets", count // 256, 256), indices, found)
        check((found == indices.astype("uint64") + (first + PEER)).all(), "scattered gets")
        return count / seconds / 1e6

    def _table(self, count: int) -> tuple[Any, Any, int]:
        table, first = self._target[:TABLE_WORDS], unique_value()
        table[...] = cupy.arange(table.size, dtype="uint64") + (first + WORLD.rank)
        return table, cupy.asarray(_indices(count, table.size)), first

    def _run(self, launch: Launch, *arguments: object) -> float:
        kernel, arguments = (
            self._module.get_function(launch.kernel),
            (shmem.device_ctx(), self._target, *arguments),
        )
        shmem.barrier_all()
        seconds = timing.slowest(
            timing.loop(1, kernel, (launch.blocks,), (launch.threads,), arguments, then=shmem.quiet)
        )
        shmem.barrier_all()
        return seconds


class BareCopies:
    """On every PE at once, pieces go from the GPU to pinned memory while as many come back, scattered.

    Each direction is one batch of the driver's, on an idle GPU.
    """

    def __init__(self, count: int, size: int) -> None:
        self._count, self._indices = count, _indices(count, count)
        self._source, self._target = (cupy.zeros((count, size), "uint8") for _ in range(2))
        self._down, self._up = (cupyx.zeros_pinned((count, size), np.uint8) for _ in range(2))
        in_order, scattered = np.arange(count, dtype=np.int64) * size, self._indices.astype(np.int64) * size
        self._directions = [
            (self._down.ctypes.data + in_order, self._source.data.ptr + scattered),
            (self._target.data.ptr + scattered, self._up.ctypes.data + in_order),
        ]
        self._sizes = np.full(count, size, np.int64)
        self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in self._directions]

    def rate(self) -> float:
        """Millions of pieces a second, each way."""
        return self._count / self.seconds() / 1e6

    def seconds(self) -> float:
        marks = np.random.default_rng(unique_value()).integers(256, size=(self._count, 1), dtype=np.uint8)
        self._up[...], self._source[...] = marks, cupy.asarray(marks)
        cupy.cuda.runtime.deviceSynchronize()
        seconds = timing.slowest(self._copy)
        check((self._down == marks[self._indices]).all(), "copies to the host")
        check((self._target[self._indices] == cupy.asarray(marks)).all(), "copies from the host")
        return seconds

    def _copy(self) -> None:
        # The attributes ask for the stream's order, and for copy engines.
        attributes, first = (ctypes.c_int * 6)(1, 0, 0, 0, 0, 1), ctypes.c_size_t(0)
        for (to, source), stream in zip(self._directions, self._streams, strict=True):
            arrays = (array.ctypes for array in (to, source, self._sizes))
            rest = attributes, ctypes.byref(first), ctypes.c_size_t(1), ctypes.c_void_p(stream.ptr)
            if status := _driver().cuMemcpyBatchAsync_v2(*arrays, ctypes.c_size_t(self._count), *rest):
                raise RuntimeError(f"cuMemcpyBatchAsync failed with status {status}")
        for stream in self._streams:
            stream.synchronize()


@functools.cache
def _driver() -> ctypes.CDLL:
    """cuda-bindings would convert every address at each call, which is no part of the floor."""
    return ctypes.CDLL("libcuda.so.1")
