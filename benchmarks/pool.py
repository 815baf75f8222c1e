"""Max pooling on one PE's GPU, beside PyTorch in the same memory order."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy

import pyshmem as shmem
from pyshmem import ops
from pyshmem._bench import harness
from pyshmem._bench.conv_trials import normal
from pyshmem._bench.harness import Case, Options, Trial, check
from pyshmem._bench.machine import note_gpu

SIDE, TAPS = 2048, 3


def by_slices(x: cupy.ndarray, stride: int) -> cupy.ndarray:
    padded = cupy.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-cupy.inf)
    largest = x[..., ::stride, ::stride].copy()
    for j, i in itertools.product(range(TAPS), repeat=2):
        cupy.maximum(largest, padded[..., j : j + SIDE : stride, i : i + SIDE : stride], out=largest)
    return largest


def milliseconds(pool: Callable[[], Any], expected: cupy.ndarray, rounds: int) -> float:
    start, stop = cupy.cuda.Event(), cupy.cuda.Event()
    y = pool()
    start.record()
    for _ in range(rounds):
        y = pool()
    stop.record()
    y = y.local if isinstance(y, ops.ShardedArray) else cupy.from_dlpack(y)
    check(bool((y == expected).all()), "the maxima")
    y.fill(cupy.nan)  # a later result may get this memory
    return float(cupy.cuda.get_elapsed_time(start, stop)) / rounds


def cases(options: Options) -> Iterator[Case]:
    shmem.init()
    note_gpu()
    torch = harness.cuda_pytorch() if options.peers else None
    for stride, last in itertools.product((1, 2), (False, True)):
        x = normal((1, 64, SIDE, SIDE), "float16", last)
        trial = partial(milliseconds, expected=by_slices(x, stride), rounds=options.rounds(10))
        ours = partial(
            ops.max_pool, ops.from_local(x, axis=2), [TAPS] * 2, strides=[stride] * 2, pads=[1] * 4
        )
        peers: dict[str, Trial] = {}
        if torch:
            theirs = partial(torch.nn.functional.max_pool2d, torch.from_dlpack(x), TAPS, stride, 1)
            peers["PyTorch"] = partial(trial, theirs)
        label = f"max pool, 64 x {SIDE}^2 float16, stride {stride}, {'last' if last else 'first'}"
        yield Case(label, "ms", partial(trial, ours), peers, repeats=5)
    shmem.finalize()


if __name__ == "__main__":
    harness.main(__doc__, {"max": cases}, default=["max"], pes=1)
