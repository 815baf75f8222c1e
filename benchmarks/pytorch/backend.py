"""`dist.all_reduce`, sends and a DDP step, on a group of each backend in the same processes."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import pyshmem.torch  # noqa: F401

from ..harness import timing
from ..harness.cases import Case, Comparison, Context, TableSpec
from ..harness.timing import Sampler
from ..harness.world import ORIGIN, PEER, WORLD, check, unique_value
from .resnet import resnet18
from .workloads import finish

SIZES = (8, 64 << 10, 1 << 20, 16 << 20)
CPU_SPEEDUPS = {8: 10, 64 << 10: 10, 16 << 20: 3}
MAX_ITERS, GRAPH_CALLS = 1000, 50
CLASSES = 1000
BATCHES = {"cpu": (8, 3, 64, 64), "cuda": (32, 3, 224, 224)}  # of each rank


class Groups:
    """The default group, which joins the running job, and one of Gloo's."""

    def __init__(self) -> None:
        self._folder = WORLD.bcast(tempfile.mkdtemp() if ORIGIN else None)
        self._store = dist.FileStore(f"{self._folder}/store", WORLD.size)
        dist.init_process_group("pyshmem", store=self._store, rank=WORLD.rank, world_size=WORLD.size)
        self.ours, self.gloo = dist.group.WORLD, dist.new_group(backend="gloo")

    def close(self) -> None:
        dist.destroy_process_group()
        del self._store, self.ours, self.gloo
        WORLD.Barrier()
        if ORIGIN:
            shutil.rmtree(self._folder)


def tables(ctx: Context) -> Iterator[TableSpec]:
    device, groups = ctx.device, ctx.shared(Groups)
    where = "CPU" if device == "cpu" else "GPU"
    both = Comparison(ctx, lambda: groups.ours, {"Gloo": lambda: groups.gloo})
    speedups = CPU_SPEEDUPS if device == "cpu" else {}
    for how, async_op in (("", False), (", async_op and wait", True)):
        measure = partial(all_reduce_latency, device, async_op, True)
        title = f"{where} dist.all_reduce of float32{how}"
        yield both.sweep(title, "us", SIZES, measure, MAX_ITERS, {} if async_op else speedups)
    if device == "cuda":
        # With more calls than this, the launch queue could fill, and the host would wait for the GPU.
        calls = {"all_reduce": False, "async_op and wait": True}
        costs = {name: partial(_host_cost, async_op) for name, async_op in calls.items()}
        yield Comparison(ctx, lambda: groups.ours, {}).table(
            "GPU dist.all_reduce of 8 B, host time", "us", costs, 100
        )
        yield Comparison(ctx, lambda: groups.ours, {}).sweep(
            "GPU dist.all_reduce of float32, replayed", "us", SIZES, replayed_latency, 20
        )
    if WORLD.size == 2:
        # Gloo cannot send CUDA tensors.
        senders = both if device == "cpu" else Comparison(ctx, lambda: groups.ours, {})
        yield senders.sweep(
            f"{where} dist.send and recv, one way", "us", SIZES, partial(ping_pong, device), MAX_ITERS
        )

    def ddp_case() -> Case:
        ours, gloo = (partial(ddp_step, ctx, group) for group in (groups.ours, groups.gloo))
        return Case(ours(), {"Gloo": gloo}, ctx.on_direct(1), samples=11)

    images, _, height, width = BATCHES[device]
    yield TableSpec(
        f"{where} DDP step of ResNet-18", "ms", {f"{images} x {height} x {width} a rank": ddp_case}
    )


def all_reduce_latency(
    device: str, async_op: bool, to_the_end: bool, group: Any, size: int, iters: int
) -> float:
    def all_reduce() -> None:
        dist.all_reduce(x, group=group, async_op=True).wait()

    # Repeated sums of anything but zeros would overflow, so one more call checks the result.
    x = torch.zeros(size // 4, device=device)
    call = all_reduce if async_op else partial(dist.all_reduce, x, group=group)
    finish(device)
    seconds = timing.slowest(timing.loop(iters, call, then=partial(finish, device) if to_the_end else None))
    _check_sum(x, call, 1)
    return seconds / iters * 1e6


def replayed_latency(group: Any, size: int, iters: int) -> float:
    x, graph = torch.zeros(size // 4, device="cuda"), torch.cuda.CUDAGraph()
    dist.all_reduce(x, group=group)
    with torch.cuda.graph(graph):
        for _ in range(GRAPH_CALLS):
            dist.all_reduce(x, dist.ReduceOp.AVG, group)
    graph.replay()
    finish("cuda")
    seconds = timing.slowest(timing.loop(iters, graph.replay, then=partial(finish, "cuda")))
    _check_sum(x, graph.replay, WORLD.size)
    return seconds / (iters * GRAPH_CALLS) * 1e6


def _check_sum(x: torch.Tensor, call: Callable[[], object], divisor: int) -> None:
    ramp = torch.arange(len(x), device=x.device) % 1000 + (unique_value() >> 32) % 1000
    x += ramp + WORLD.rank
    call()
    expected = (WORLD.size * ramp + sum(range(WORLD.size))) / divisor
    check(torch.equal(x, expected), f"all_reduce of {x.nbytes} bytes")


def _host_cost(async_op: bool, group: Any, iters: int) -> float:
    return all_reduce_latency("cuda", async_op, False, group, 8, iters)


def ping_pong(device: str, group: Any, size: int, iters: int) -> float:
    def round_trip() -> None:
        for sends in (ORIGIN, not ORIGIN):
            dist.send(sent, PEER, group) if sends else dist.recv(received, PEER, group)

    ramp = torch.arange(size // 8, device=device) + unique_value()
    sent, received = ramp + WORLD.rank, torch.zeros_like(ramp)
    finish(device)
    seconds = timing.slowest(timing.loop(iters, round_trip, then=partial(finish, device)))
    check(torch.equal(received, ramp + PEER), f"a message of {size} bytes")
    return seconds / (2 * iters) * 1e6


def ddp_step(ctx: Context, group: Any) -> Sampler:
    device, steps = ctx.device, ctx.iters(1 if ctx.device == "cpu" else 5)
    torch.manual_seed(WORLD.rank)
    images = torch.randn(BATCHES[device], device=device)
    labels = torch.randint(CLASSES, (len(images),), device=device)
    model = torch.nn.parallel.DistributedDataParallel(resnet18(CLASSES).to(device), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    def sample() -> float:
        seconds = timing.slowest(timing.loop(steps, step, then=partial(finish, device)))
        # The ranks have different images, so only summed gradients keep their parameters the same.
        sums = [parameter.sum().item() for parameter in model.parameters()]
        check(all(theirs == sums for theirs in WORLD.allgather(sums)), "the ranks' parameters differ")
        return seconds / steps * 1e3

    step()  # DDP arranges its buckets anew after the first.
    return sample
