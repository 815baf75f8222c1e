"""Linear layers and norms on the GPU: one PE beside PyTorch and a copy, or several PEs beside one."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import ml_dtypes
import numpy as np

import harness
from harness import WORLD, Case, Options, check
from kernel_sides import note_gpu
from ops_shared import random, start
from pyshmem import ops
from pyshmem._operands import as_array

BFLOAT16 = ml_dtypes.bfloat16
SIDE = 8192
NORM_ELEMENTS, NORM_TARGETS = 32768 * 8192, {8192: 0.85, 64: None, 768: None, 32768: None, 1 << 20: None}
SAMPLES = 16  # rows of a result that are checked against float64
SPLITS = {"by rows, weight gathered": (0, 0), "by features, x gathered": (1, 0), "by terms": (1, 1)}


class Problem:
    """Whole operands, the same on every PE, and some rows of the right answer."""

    def __init__(self, shapes: list[tuple[int, ...]], reference: Callable[..., Any], amount: float) -> None:
        self.operands = [random(shape, BFLOAT16, seed) for seed, shape in enumerate(shapes)]
        x, *others = self.operands
        self._rows = slice(None, None, max((len(x) - 1) // (SAMPLES - 1), 1))
        self._expected = reference(*(a.get().astype(np.float64) for a in (x[self._rows], *others)))
        self._amount = amount

    def ours(
        self, operation: Callable[..., ops.ShardedArray], rounds: int, idle: bool = False
    ) -> harness.Trial:
        out = operation()

        def trial() -> float:
            out.local[...] = 0
            rate = self.rate(partial(operation, out=out), rounds, idle)
            self.check(out.gather())
            return rate

        return trial

    def theirs(self, operation: Callable[[], Any], rounds: int) -> float:
        rate = self.rate(operation, rounds)
        self.check(as_array(operation()))
        return rate

    def rate(self, operation: Callable[[], object], rounds: int, idle: bool = False) -> float:
        def batch(rounds: int) -> None:
            for _ in range(rounds):
                operation()
            cupy.cuda.get_current_stream().synchronize()

        batch(1)
        return self._amount * rounds / harness.slowest(partial(batch, 0 if idle else rounds))

    def check(self, y: Any) -> None:
        error = abs(y[self._rows].get().astype(np.float64) - self._expected).max() / abs(self._expected).max()
        check(error < 2**-8, f"an array of shape {y.shape} is off by {error}")


def product() -> Problem:
    return Problem([(SIDE, SIDE), (SIDE, SIDE), (SIDE,)], lambda x, w, b: x @ w.T + b, 2 * SIDE**3 / 1e12)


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
        tensors = [torch.from_dlpack(a.view(np.int16)).view(torch.bfloat16) for a in problem.operands]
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
