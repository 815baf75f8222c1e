"""Both passes of an operation that is split over the PEs, beside the same work done by one PE alone.

Where the PEs share a GPU, it has the same arithmetic to do either way, so the ratio is what splitting costs.
"""

import itertools
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import pyshmem.torch as pt

from ..harness import timing
from ..harness.cases import Case, Context, TableSpec
from ..harness.world import ORIGIN, WORLD
from .workloads import HEADS, IMAGES, TOKENS, check_near, conv_operands, finish, random

_SLOWDOWNS = {"direct": 1.2, "loopback": 2}  # targets on a shared GPU
# The smaller of the two steps whose memory counts, as a share of the timed size.
_SMALL = {"cpu": 1 / 8, "cuda": 1 / 2}


class Workload(NamedTuple):
    operation: Callable[..., Tensor]  # Its result is shaped as its first operand.
    split: list[Tensor]  # whole, on every PE
    weights: list[Tensor]
    dim: int

    def part(self) -> "Workload":
        parts = [x.tensor_split(WORLD.size, self.dim)[WORLD.rank].detach().clone() for x in self.split]
        sizes = [part.shape[self.dim] for part in self.split[0].tensor_split(WORLD.size, self.dim)]
        return self._replace(
            operation=partial(self.operation, sizes=sizes), split=[x.requires_grad_() for x in parts]
        )

    def step(self, **keywords: object) -> list[Tensor]:
        """Returns the result, and the gradients of the split operands."""
        y = self.operation(*self.split, *self.weights, **keywords)
        return [
            y,
            *torch.autograd.grad(y, [*self.split, *self.weights], self.split[0].detach())[: len(self.split)],
        ]


def tables(ctx: Context) -> Iterator[TableSpec]:
    device, where = ctx.device, "CPU" if ctx.device == "cpu" else "GPU"
    workloads = {f"conv, channels {order}": partial(_conv, device, order) for order in ("first", "last")}
    workloads |= {f"attention, {mask}": partial(_attention, device, mask) for mask in ("full", "causal")}
    cases = {
        name + ", replayed" * replayed: partial(_time_case, ctx, name, make, replayed)
        for name, make in workloads.items()
        for replayed in (False, True)[: 1 + (device == "cuda")]
    }
    yield TableSpec(f"{where} training step, split over {WORLD.size} PEs", "ms", cases)
    scaled = itertools.product(("conv, channels last", "attention, causal"), (1, 10))
    cases = {
        f"{name}, {n} x": partial(_memory_case, ctx, partial(workloads[name], n * _SMALL[device]))
        for name, n in scaled
    }
    yield TableSpec(f"{where} training step, peak memory of one of {WORLD.size} PEs", "MiB", cases)


def _conv(device: str, order: str, scale: float = 1) -> Workload:
    images, channels, rows, columns = IMAGES[device]
    x, weight = conv_operands(device, order, (images, channels, int(rows * scale), columns))
    return Workload(partial(pt.conv, padding=1), [x], [weight], 2)


def _attention(device: str, mask: str, scale: float = 1) -> Workload:
    shape = 1, int(TOKENS[device] * scale), HEADS[device], 128
    operands = [random(shape, device, seed).requires_grad_() for seed in range(3)]
    return Workload(partial(pt.attention, causal=mask == "causal"), operands, [], 1)


def _checked(ctx: Context, name: str, whole: Workload) -> Workload:
    part, expected = whole.part(), whole.step(team=ctx.own_team)
    check_near(part.step(), (x.tensor_split(WORLD.size, whole.dim)[WORLD.rank] for x in expected), name)
    return part


class _Replay:
    def __init__(self, step: timing.Work) -> None:
        self._step, self._graph = step, torch.cuda.CUDAGraph()  # The step holds the operands.
        with torch.cuda.graph(self._graph):
            step()

    def __call__(self) -> None:
        self._graph.replay()


def _time_case(ctx: Context, name: str, make: Callable[[], Workload], replayed: bool) -> Case:
    whole, iters = make(), ctx.iters(5 if ctx.device == "cuda" else 1)

    def sample(step: timing.Work, takes_part: bool = True) -> float:
        return (
            timing.slowest(timing.loop(iters * takes_part, step, then=partial(finish, ctx.device)))
            / iters
            * 1e3
        )

    def prepare(step: timing.Work) -> timing.Work:
        return _Replay(step) if replayed else step

    ours = partial(sample, prepare(_checked(ctx, name, whole).step))
    alone = partial(sample, prepare(partial(whole.step, team=ctx.own_team)), ORIGIN)
    has_target = ctx.device == "cuda" and (
        ctx.transport == "direct" or (ctx.transport, WORLD.size) == ("loopback", 2)
    )
    return Case(
        ours, {"1 PE": lambda: alone}, 1 / _SLOWDOWNS[ctx.transport] if has_target else None, samples=3
    )


def _memory_case(ctx: Context, make: Callable[[], Workload]) -> Case:
    whole = make()
    part = _checked(ctx, "a step", whole)
    alone = partial(_peak_memory, whole, team=ctx.own_team)
    return Case(
        lambda: max(WORLD.allgather(_peak_memory(part))), {"1 PE": lambda: alone}, samples=1, warm_up=False
    )


def _peak_memory(workload: Workload, **keywords: object) -> float:
    """Of the operands, and of all that PyTorch allocates during a step."""
    operands = sum(x.nbytes for x in (*workload.split, *workload.weights))
    if workload.split[0].is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        workload.step(**keywords)
        return float(operands + torch.cuda.max_memory_allocated() - before) / 2**20
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would announce each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        workload.step(**keywords)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return float(operands + max(itertools.accumulate(event.nbytes() for event in events))) / 2**20
