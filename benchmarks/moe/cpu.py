"""Dispatch and combine on the CPU, beside the same in PyTorch with Gloo."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..harness import timing
from ..harness.cases import Case, Context, TableSpec
from ..harness.peers import import_modules
from ..harness.world import WORLD
from .layer import SIZES, Layer

ITERS = {128: 10, 4096: 1}  # by the number of tokens
QUICK_TOKENS = 32
SPEEDUP = 3


def tables(ctx: Context) -> Iterator[TableSpec]:
    cases = {f"{tokens:,} tokens": partial(_case, ctx, tokens) for tokens in ITERS}
    note = "The peer sorts the tokens by expert, calls all_to_all_single, and sums with embedding_bag."
    yield TableSpec(f"CPU dispatch + combine, {SIZES}, {WORLD.size} PEs", "ms", cases, peer_notes=[note])


def _case(ctx: Context, tokens: int) -> Case:
    layer, iters = Layer(np, QUICK_TOKENS if ctx.quick else tokens, "cpu"), ctx.iters(ITERS[tokens])

    def sample(library: Any) -> float:
        layer.renew()
        seconds = timing.slowest(timing.loop(iters, library.run))
        layer.check(library.tokens, library.offsets, library.y)
        library.tokens = library.y = None
        return seconds / iters * 1e3

    def peer() -> timing.Sampler:
        import_modules("torch")
        from ..pytorch.backend import Groups
        from .gloo import GlooLayer

        return partial(sample, GlooLayer(layer, ctx.shared(Groups).gloo))

    speedup = ctx.on_direct(SPEEDUP) if WORLD.size == 2 else None
    return Case(partial(sample, layer), {"PyTorch + Gloo": peer}, speedup, samples=5)
