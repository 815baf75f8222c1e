"""Conv and attention split over PEs that share one GPU, beside the same work done by one of them alone.

The GPU has the same arithmetic to do either way, so the ratio is what splitting costs.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import ml_dtypes
import numpy as np

import harness
import pyshmem as shmem
from harness import WORLD, Case, Options, check
from pyshmem import ops

TARGET = 1 / 1.15
TOKENS, HEADS = 16384, 16
CONVS = [((1, 64, 2048, 2048), 64), ((1, 256, 512, 512), 256), ((1, 32, 192, 192, 192), 32)]

Operation = partial[ops.ShardedArray]


def compare(
    name: str, operation: Operation, inputs: list[Any], axis: int, alone: shmem.Team, rounds: int
) -> Iterator[Case]:
    """Every PE has the whole of `inputs`, and checks its part of the result against that of a lone PE."""
    split, whole = [ops.shard(a, axis) for a in inputs], [ops.from_local(a, axis, team=alone) for a in inputs]
    result, reference = operation(*split), operation(*whole)
    expected = reference.local[(slice(None),) * axis + (slice(*result.bounds[WORLD.rank : WORLD.rank + 2]),)]
    expected = expected.astype(np.float32)
    commands = shmem.CommandBuffer(device="cuda")
    commands.call(operation.func, *split, **operation.keywords, out=result)
    commands.end()

    def repeat(step: Callable[[], object], rounds: int) -> None:
        for _ in range(rounds):
            step()
        shmem.quiet()

    def ours(step: Callable[[], object]) -> float:
        result.local[...] = 0
        shmem.quiet()
        seconds = harness.slowest(partial(repeat, step, rounds))
        error = abs(result.local.astype(np.float32) - expected).max() / abs(expected).max()
        check(error < 2**-7, f"{name} is off by {error}")
        return seconds / rounds * 1e6

    def one_pe() -> float:
        step = partial(operation, *whole, out=reference)
        return harness.slowest(partial(repeat, step, 0 if WORLD.rank else rounds)) / rounds * 1e6

    for how, step in (("", partial(operation, *split, out=result)), (", replayed", commands.submit)):
        label = f"{WORLD.size} PEs on one GPU: {name}{how}"
        yield Case(label, "us", partial(ours, step), {"1 PE": one_pe}, TARGET, repeats=5)


def random(shape: tuple[int, ...], dtype: Any, seed: int) -> Any:
    return cupy.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def start() -> shmem.Team:
    """Returns the team of this PE alone."""
    shmem.init(transport="direct")
    shmem.device_ctx()
    return shmem.TEAM_WORLD.split_2d(1)[0]


def attention(options: Options) -> Iterator[Case]:
    alone, rounds = start(), options.rounds(20)
    window = ops.KeyRanges([[0, 128, i - 4095, 4096] for i in range(TOKENS)])
    masks: list[tuple[int, str, dict[str, Any]]] = [
        (128, "full", {}),
        (128, "causal", {"causal": True}),
        (128, "sink and window", {"key_ranges": window, "causal": True}),
        (64, "full", {}),
        (64, "causal", {"causal": True}),
    ]
    for width, mask, keywords in masks:
        inputs = [random((TOKENS, HEADS, width), ml_dtypes.bfloat16, seed) for seed in range(3)]
        yield from compare(
            f"attention {width}, {mask}", partial(ops.attention, **keywords), inputs, 0, alone, rounds
        )


def conv(options: Options) -> Iterator[Case]:
    alone, rounds = start(), options.rounds(20)
    for shape, filters in CONVS:
        rank = len(shape) - 2
        for order, axes in [("first", range(2 + rank)), ("last", (0, *range(2, 2 + rank), 1))]:
            x, weight = (
                random(tuple(s[axis] for axis in axes), np.float16, 0).transpose(np.argsort(axes).tolist())
                for s in (shape, (filters, shape[1], *[3] * rank))
            )
            operation = partial(ops.conv, weight=weight, pads=[1] * 2 * rank)
            yield from compare(
                f"conv {filters} x {shape[2]}^{rank}, {order}", operation, [x], 2, alone, rounds
            )


if __name__ == "__main__":
    harness.main(__doc__, {"attention": attention, "conv": conv}, pes=None)
