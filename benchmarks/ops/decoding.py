"""bfloat16 attention on one PE's GPU with few queries, and with masks that change at every call."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import ml_dtypes
import numpy as np

from pyshmem import ops

from ..harness.cases import Case, Context, TableSpec
from ..harness.cuda import preload_pytorch, pytorch, random, time_on_stream
from ..harness.timing import Sampler
from ..harness.world import check
from .attention import HEADS, TOKENS

QUERY_HEADS, KEY_HEADS, WIDTH = 32, 8, 128
FIRST_LENGTH, STEPS = 4096, 200  # of a cache that grows. That is more steps than there are cached plans.


def tables(ctx: Context) -> Iterator[TableSpec]:
    preload_pytorch(ctx)
    lengths = itertools.product((4096, 32768, 131072), (False, True))
    cases = {
        f"{n} keys" + ", replayed" * replayed: partial(_fixed_case, ctx, n, replayed)
        for n, replayed in lengths
    }
    cases["a cache that grows from 4096"] = partial(_growing_case, ctx)
    yield TableSpec("GPU attention of one query, 32 heads on 8", "us", cases, communicates=False)
    cases = {name: partial(_documents_case, ctx, name) for name in ("cu_seqlens", "key_ranges")}
    yield TableSpec("GPU causal attention, new documents at each call", "us", cases, communicates=False)


def _operands(keys: int) -> list[Any]:
    shapes = (1, QUERY_HEADS, WIDTH), *[(keys, KEY_HEADS, WIDTH)] * 2
    return [random(shape, ml_dtypes.bfloat16, seed) for seed, shape in enumerate(shapes)]


def _check(y: Any, q: Any, k: Any, v: Any) -> None:
    """Of one query, in its first head."""
    q, k, v = (a[..., 0, :].astype(np.float32) for a in (q, k, v))
    weights = cupy.exp((k * q).sum(axis=1, keepdims=True) / WIDTH**0.5)
    expected = (weights * v).sum(axis=0) / weights.sum()
    error = abs(y[0].astype(np.float32) - expected).max() / abs(expected).max()
    check(error < 2**-6, f"attention is off by {error}")


def _sampler(step: Callable[[], Any], iters: int) -> Sampler:
    return lambda: time_on_stream(step, iters)[0] * 1e6


def _pytorch(
    ctx: Context, backend: str, operands: list[Any], next_length: Callable[[], int], replayed: bool
) -> Sampler:
    torch = pytorch(ctx)
    q, k, v = (
        torch.from_dlpack(a.view(np.int16)).view(torch.bfloat16).transpose(0, 1).contiguous()[None]
        for a in operands
    )

    def step() -> None:
        length = next_length()
        keys = (k, v) if length == k.shape[2] else (k[:, :, :length], v[:, :, :length])
        torch.nn.functional.scaled_dot_product_attention(q, *keys, enable_gqa=True)

    def sample(call: Callable[[], None]) -> float:
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, backend)):
            if not replayed:
                return _sampler(call, ctx.iters(STEPS))()
            call()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                call()
            return _sampler(graph.replay, ctx.iters(STEPS))()

    return partial(sample, step)


def _fixed_case(ctx: Context, keys: int, replayed: bool) -> Case:
    q, k, v = operands = _operands(keys)
    step = partial(ops.attention, *map(ops.from_local, operands))
    y = step()
    if replayed:
        cupy.cuda.runtime.deviceSynchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            y = step()
            step = stream.end_capture().launch
        step()
    _check(y.local[0], q[0], k, v)
    peer = partial(_pytorch, ctx, "CUDNN_ATTENTION", operands, lambda: keys, replayed)
    return Case(
        _sampler(step, ctx.iters(STEPS)), {"cuDNN": peer}, 0.85 if keys > FIRST_LENGTH else None, samples=3
    )


def _growing_case(ctx: Context) -> Case:
    q, k, v = operands = _operands(FIRST_LENGTH + STEPS)
    split, lengths = [*map(ops.from_local, operands)], itertools.cycle(range(FIRST_LENGTH, len(k)))

    def step() -> ops.ShardedArray:
        return ops.attention(split[0], split[1], split[2], [0, next(lengths), 0, 0])

    _check(step().local[0], q[0], k[:FIRST_LENGTH], v[:FIRST_LENGTH])
    peer = partial(_pytorch, ctx, "FLASH_ATTENTION", operands, partial(next, lengths), False)
    return Case(_sampler(step, ctx.iters(STEPS)), {"FlashAttention-2": peer}, 0.7, samples=3)


def _documents_case(ctx: Context, form: str) -> Case:
    def keywords(shift: int) -> dict[str, Any]:
        bounds = np.array([0, 1000 + shift, 5000 + shift, 9000, TOKENS])
        ranges = np.zeros((TOKENS, 4), np.int64)
        ranges[:, 0], ranges[:, 1] = np.repeat(bounds[:-1], np.diff(bounds)), TOKENS
        return {form: bounds if form == "cu_seqlens" else ranges}

    q, k, v = operands = [random((TOKENS, HEADS, WIDTH), ml_dtypes.bfloat16, seed) for seed in range(3)]
    attend = partial(ops.attention, *map(ops.from_local, operands), causal=True)
    masks, fixed = itertools.cycle([*map(keywords, range(50))]), keywords(25)
    fixed = fixed if form == "cu_seqlens" else {form: ops.KeyRanges(fixed[form])}
    _check(attend(**keywords(7)).local[6000], q[6000], k[5007:6001], v[5007:6001])
    ours, peer = (
        _sampler(step, ctx.iters(50)) for step in (lambda: attend(**next(masks)), partial(attend, **fixed))
    )
    return Case(ours, {"the same ones": lambda: peer}, 1 / 1.3, samples=3)
