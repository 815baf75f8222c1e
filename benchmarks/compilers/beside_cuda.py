"""A language's ping-pong and block put, beside the same kernels in CUDA C++."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np

import pyshmem as shmem

from ..harness.cases import Case, Context, TableSpec, by_size
from ..harness.cuda import compile_module, time_on_stream
from ..harness.world import ORIGIN, TARGET, check, unique_value

# As in gpu_rma/kernels.cu: a ping-pong visits several words in turn, and ends on the first.
WORDS, WORD_STRIDE = 16, 4128
PUT_THREADS, PUT_SIZES = 512, (4 << 10, 1 << 20)

Launch = Callable[
    [Any, Any, int, int, int], object
]  # takes a target, a source, words, iterations and a value


class Kernels(NamedTuple):
    ping_pong: Launch
    block_puts: Launch


class _Arrays:
    def __init__(self) -> None:
        size = max(WORDS * WORD_STRIDE, max(PUT_SIZES) // 8)
        self.signals, self.target, self.source = (
            shmem.zeros(size, "uint64", device="cuda") for _ in range(3)
        )

    def ping_pong(self, iters: int, kernels: Kernels) -> float:
        def launch() -> int:
            kernels.ping_pong(self.signals, self.source, WORDS, iters, first := unique_value())
            return first

        shmem.barrier_all()
        seconds, first = time_on_stream(launch, 1)
        shmem.barrier_all()
        check(self.signals[0] == first + iters - 1, "the last signal")
        return seconds / (2 * WORDS * iters) * 1e6

    def block_puts(self, words: int, iters: int, kernels: Kernels) -> float:
        self.source[:words] = cupy.arange(words, dtype="uint64") + unique_value()
        shmem.barrier_all()
        launch = partial(kernels.block_puts, self.target, self.source, words, iters, 0)
        seconds = time_on_stream(launch, 1)[0] if ORIGIN else np.nan
        shmem.barrier_all()
        check(not TARGET or (self.target[:words] == self.source[:words]).all(), "the block's puts")
        return seconds / iters * 1e6


def _in_cuda() -> Kernels:
    module = compile_module(Path(__file__).parents[1] / "gpu_rma/kernels.cu", *shmem.kernel_options())

    def launch(name: str, threads: int, target: Any, source: Any, words: int, iters: int, first: int) -> None:
        numbers = np.int64(words), np.int32(iters), np.uint64(first)
        module.get_function(name)((1,), (threads,), (shmem.device_ctx(), target, source, *numbers))

    return Kernels(partial(launch, "ping_pong", 1), partial(launch, "block_puts", PUT_THREADS))


def tables(ctx: Context, language: str, make_kernels: Callable[[], Kernels]) -> Iterator[TableSpec]:
    arrays, direct = ctx.shared(_Arrays), ctx.transport == "direct"
    kernels = make_kernels()  # after the arrays, so that its context knows of them, as CUDA C++'s does

    def case(measure: Callable[[Kernels], float]) -> Case:
        peers = {"CUDA C++": lambda: partial(measure, ctx.shared(_in_cuda))}
        return Case(partial(measure, kernels), peers, 0.9, samples=5)

    def puts(size: int) -> Case:
        iters = 2000 if direct and size < 1 << 16 else 100
        return case(partial(arrays.block_puts, size // 8, ctx.iters(iters)))

    ping_pong = partial(arrays.ping_pong, ctx.iters(400 if direct else 20))
    yield TableSpec(f"{language}: signal ping-pong", "us", {"one way": partial(case, ping_pong)})
    yield TableSpec(f"{language}: a block's put + quiet", "us", by_size(PUT_SIZES, puts), PUT_SIZES)
