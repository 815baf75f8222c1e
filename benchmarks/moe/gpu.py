"""Dispatch and combine on the GPU, replayed from a graph, beside copies of the bytes that they must move."""

from collections.abc import Callable, Iterator
from functools import partial

import cupy

from ..collectives.replayed import Graph
from ..harness.cases import Case, Context, TableSpec
from ..harness.timing import Sampler
from ..harness.world import WORLD
from ..traffic.scattered import bare_copies
from .layer import ROW_BYTES, SIZES, TOP_K, Layer

ITERS = {128: 20, 4096: 2, 8192: 1}  # by the number of tokens
COPY_RATIO, BUS_RATIO, SMALL_MICROS = 0.7, 0.5, 40
BUS_PIECES = 4  # The bare copies move one piece in this many, which spares pinned memory.


def tables(ctx: Context) -> Iterator[TableSpec]:
    def copy(layer: Layer) -> Sampler:
        # A kernel of 16-byte elements comes close to the memory's bandwidth.
        elements = len(layer.x) * (1 + TOP_K) * ROW_BYTES // 16
        to, original = (cupy.zeros(elements, "complex128") for _ in range(2))
        return Graph(partial(cupy.positive, original, out=to), ctx.iters(ITERS[len(layer.x)])).micros

    def case(tokens: int) -> Case:
        speedup = COPY_RATIO if tokens == 4096 and WORLD.size in (2, 4) else None
        goal = SMALL_MICROS if tokens == 128 and WORLD.size == 2 else None
        return _case(ctx, tokens, "GPU copy", copy, ctx.on_direct(speedup), ctx.on_direct(goal))

    note = (
        f"The copy reads and writes {1 + TOP_K} rows for each token on every PE, as any two such calls must."
    )
    cases = {f"{tokens:,} tokens": partial(case, tokens) for tokens in ITERS}
    yield TableSpec(_title(""), "us", cases, peer_notes=[note])


def through_engine(ctx: Context) -> Iterator[TableSpec]:
    def bus(layer: Layer) -> Sampler:
        copies = bare_copies(ctx, 1, layer.crossing_bytes() // BUS_PIECES)
        return lambda: copies.seconds() * BUS_PIECES * 1e6

    ratios = {128: None, 4096: BUS_RATIO if WORLD.size in (2, 4) else None}
    cases = {
        f"{tokens:,} tokens": partial(_case, ctx, tokens, "bare copies", bus, ratio, None)
        for tokens, ratio in ratios.items()
    }
    yield TableSpec(_title(" by WQEs"), "us", cases)


def _title(how: str) -> str:
    return f"GPU dispatch + combine{how}, {SIZES}, {WORLD.size} PEs"


def _case(
    ctx: Context,
    tokens: int,
    floor_name: str,
    floor: Callable[[Layer], Sampler],
    speedup: float | None,
    goal: float | None,
) -> Case:
    layer = Layer(cupy, tokens, "cuda")
    graph = Graph(layer.run, ctx.iters(ITERS[tokens]))

    def sample() -> float:
        layer.renew()
        micros = graph.micros()
        layer.check(layer.tokens, layer.offsets, layer.y)
        return micros

    return Case(sample, {floor_name: partial(floor, layer)}, speedup, goal, samples=5)
