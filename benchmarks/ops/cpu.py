"""float32 convolution and attention on the CPU, with one thread for each PE."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import pyshmem as shmem
from pyshmem import ops

from ..harness import timing
from ..harness.cases import Case, Context, TableSpec
from ..harness.peers import UnavailableError, import_modules
from ..harness.timing import Sampler
from ..harness.world import ORIGIN, WORLD, broadcast_result, check
from .cpu_workloads import Array, Attention, Call, Conv, Workload

PEER_MODULES = {"ONNX Runtime": ("onnx", "onnxruntime"), "PyTorch": ("torch",)}

Workloads = Mapping[str, Callable[[], Workload]]


def summary(ctx: Context) -> Iterator[TableSpec]:
    shrink = 8 if ctx.quick else 1
    workloads: Workloads = {
        "conv 3x3, 64 x 192^2": partial(Conv, (64, 192 // shrink, 192), 64, 3, channels_last=False),
        "conv 3x3, 256 x 48^2, last": partial(Conv, (256, 48 // shrink, 48), 256, 3, channels_last=True),
        **_attention(1024 // shrink, 64),
    }
    yield _beside_peers(ctx, "CPU float32 operations, 1 PE", workloads)
    if WORLD.size > 1:
        yield _split(ctx, f"CPU float32 operations, split over {WORLD.size} PEs", workloads)


def all_shapes(ctx: Context) -> Iterator[TableSpec]:
    shrink = 8 if ctx.quick else 1
    targeted: dict[str, Callable[[], Workload]] = {}
    others: dict[str, Callable[[], Workload]] = {}
    for order in ("first", "last"):
        conv = partial(Conv, channels_last=order == "last")
        targeted |= {
            f"conv 3x3, 64 channels, {order}": partial(conv, (64, 384 // shrink, 384), 64, 3),
            f"conv 3x3, 256 channels, {order}": partial(conv, (256, 96 // shrink, 96), 256, 3),
            f"conv 3x3x3, 32 channels, {order}": partial(conv, (32, 64 // shrink, 56, 56), 32, 3),
        }
        others |= {
            f"conv 7x7, stride 2, {order}": partial(conv, (3, 1024 // shrink, 1024), 64, 7, stride=2),
            f"conv 1x1, 256 to 64, {order}": partial(conv, (256, 256 // shrink, 256), 64, 1),
            f"conv 3x3, 512 x 7^2, {order}": partial(conv, (512, 7, 7), 512, 3),
            f"conv 3x3, depthwise, {order}": partial(conv, (128, 256 // shrink, 256), 128, 3, group=128),
        }
    for width in (64, 128):
        targeted |= _attention(2048 // shrink, width)
    yield _beside_peers(ctx, "CPU float32 operations, 1 PE", targeted, speedup=0.4)
    yield _beside_peers(ctx, "CPU float32 convolutions of other kinds, 1 PE", others)
    if WORLD.size > 1:
        speedup = ctx.on_direct(1.7) if WORLD.size == 2 else None
        yield _split(ctx, f"CPU float32 operations, split over {WORLD.size} PEs", targeted, speedup)


def _attention(tokens: int, width: int) -> Workloads:
    return {
        f"attention, width {width}, {mask}": partial(Attention, tokens, 8, width, causal=mask == "causal")
        for mask in ("full", "causal")
    }


def _beside_peers(ctx: Context, title: str, workloads: Workloads, speedup: float | None = None) -> TableSpec:
    def peer(name: str, workload: Workload) -> Sampler:
        broadcast_result(partial(_import_peer, name))
        if not ORIGIN:
            return timing.on_origin(lambda: math.nan)
        return _one_pe(workload, workload.pytorch() if name == "PyTorch" else workload.onnx_runtime())

    def case(name: str) -> Case:
        workload = workloads[name]()
        peers = {name: partial(peer, name, workload) for name in PEER_MODULES}
        return Case(_one_pe(workload, workload.ours(ctx.own_team)), peers, speedup, samples=5)

    return TableSpec(title, "ms", {name: partial(case, name) for name in workloads}, communicates=False)


def _split(ctx: Context, title: str, workloads: Workloads, speedup: float | None = None) -> TableSpec:
    def all_pes(workload: Workload, call: Call) -> float:
        WORLD.Barrier()
        return float(max(WORLD.allgather(_milliseconds(workload, call))))

    def case(name: str) -> Case:
        workload = workloads[name]()
        peers = {"1 PE": lambda: _one_pe(workload, workload.ours(ctx.own_team))}
        return Case(partial(all_pes, workload, workload.ours(shmem.TEAM_WORLD)), peers, speedup, samples=5)

    return TableSpec(title, "ms", {name: partial(case, name) for name in workloads})


def _import_peer(name: str) -> None:
    if os.environ.get("OMP_NUM_THREADS") != "1" and len(os.sched_getaffinity(0)) > 1:
        raise UnavailableError("it would get one thread and pyshmem several; set OMP_NUM_THREADS=1")
    import_modules(*PEER_MODULES[name])


def _one_pe(workload: Workload, call: Call) -> Sampler:
    return timing.on_origin(partial(_milliseconds, workload, call))


def _milliseconds(workload: Workload, call: Call) -> float:
    results: list[Array] = []
    seconds = timing.elapsed(lambda: results.append(call()))
    result = results[0].gather() if isinstance(results[0], ops.ShardedArray) else results[0]
    check(workload.is_right(result), f"{type(workload).__name__} with a result of shape {result.shape}")
    return 1e3 * seconds
