"""Linear layers and norms on the GPU: one PE beside PyTorch and a copy, or several PEs beside one."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy
import numpy as np

from ops_shared import start
from pyshmem import ops
from pyshmem._bench import harness
from pyshmem._bench.dense_trials import SIDE, Problem, product
from pyshmem._bench.harness import WORLD, Case, Options
from pyshmem._bench.machine import note_gpu

NORM_ELEMENTS, NORM_TARGETS = 32768 * 8192, {8192: 0.85, 64: None, 768: None, 32768: None, 1 << 20: None}
SPLITS = {"by rows, weight gathered": (0, 0), "by features, x gathered": (1, 0), "by terms": (1, 1)}


def normalization(width: int, centered: bool) -> Problem:
    def reference(x: Any, scale: Any, bias: Any) -> Any:
        x = x - centered * x.mean(axis=1, keepdims=True)
        return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5) * scale + bias

    rows = NORM_ELEMENTS // width
    return Problem([(rows, width), (width,), (width,)], reference, 4 * rows * width / 1e9)  # read and written


def linear(options: Options) -> Iterator[Case]:
    alone, rounds = start(), options.rounds(50)
    note_gpu()
    problem = product()
    peers: dict[str, harness.Trial] = {}
    x, *others = problem.operands
    if torch := options.peers and harness.cuda_pytorch():
        tensors = problem.tensors(torch)
        peers["PyTorch"] = partial(problem.theirs, partial(torch.nn.functional.linear, *tensors), rounds)
    ours = problem.ours(partial(ops.linear, ops.from_local(x, team=alone), *others), rounds)
    yield Case(f"linear, {SIDE}^3 bfloat16", "TFLOP/s", ours, peers, 0.95, repeats=11)


def norms(options: Options) -> Iterator[Case]:
    alone, rounds = start(), options.rounds(50)
    for width, target in NORM_TARGETS.items():
        for norm in (ops.layer_norm, ops.rms_norm) if target else (ops.layer_norm,):
            problem = normalization(width, centered=norm is ops.layer_norm)
            x, *others = problem.operands
            copy = partial(cupy.empty_like(x).data.copy_from_device_async, x.data, x.nbytes)
            ours = problem.ours(partial(norm, ops.from_local(x, team=alone), *others), rounds)
            peers = {"GPU copy": partial(problem.rate, copy, rounds)}
            yield Case(f"{norm.__name__}, {len(x)} x {width} bfloat16", "GB/s", ours, peers, target)


def split(options: Options) -> Iterator[Case]:
    """The PEs share one GPU, which has the same arithmetic to do either way."""
    alone, rounds = start(), options.rounds(20)

    def sides(problem: Problem, operation: Any, *axes: int) -> tuple[harness.Trial, dict[str, harness.Trial]]:
        operands = problem.operands
        parts = [*map(ops.shard, operands, axes), *operands[len(axes) :]]
        lone = partial(operation, ops.from_local(operands[0], team=alone), *operands[1:])
        peer = problem.ours(lone, rounds, idle=WORLD.rank > 0)
        return problem.ours(partial(operation, *parts), rounds), {"1 PE": peer}

    problem = product()
    for name, axes in SPLITS.items():
        yield Case(
            f"{WORLD.size} PEs: linear {name}", "TFLOP/s", *sides(problem, ops.linear, *axes), repeats=5
        )
    problem = normalization(SIDE, centered=True)
    yield Case(
        f"{WORLD.size} PEs: layer_norm by columns", "GB/s", *sides(problem, ops.layer_norm, 1), repeats=5
    )


if __name__ == "__main__":
    groups = {"linear": linear, "norms": norms, "split": split}
    harness.main(__doc__, groups, default=["linear", "norms"], pes=None)
