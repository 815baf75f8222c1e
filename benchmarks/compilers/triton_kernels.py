"""Triton's kernels."""

# mypy: disable-error-code="untyped-decorator"

import math
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import triton.language as tl

import pyshmem as shmem
import pyshmem.triton as pt

from ..gpu_rma.measure import PinnedCopies
from ..harness.cases import Case, Context, TableSpec, by_size
from ..harness.cuda import time_on_stream
from ..harness.world import ORIGIN, PEER, TARGET, check, unique_value
from . import beside_cuda, first_call

WORD_STRIDE = tl.constexpr(beside_cuda.WORD_STRIDE)
COPY_BLOCK = 2048
ROWS, COLUMNS, DEPTH = map(tl.constexpr, (128, 256, 64))  # of a product's tile
SIDE = 4096


@pt.jit
def ping_pong(
    ctx: tl.tuple, target: tl.tensor, source: tl.tensor, words: tl.tensor, iters: tl.tensor, first: tl.tensor
) -> None:
    peer = pt.n_pes(ctx) - 1 - pt.my_pe(ctx)
    for place in range(words):
        word = target + (words - 1 - place) * WORD_STRIDE
        for i in range(iters):
            if peer != 0:
                pt.signal(ctx, word, first + i, pt.SIGNAL_SET, peer)
            pt.wait_until(ctx, word, pt.CMP_GE, first + i)
            if peer == 0:
                pt.signal(ctx, word, first + i, pt.SIGNAL_SET, peer)


@pt.jit
def block_puts(
    ctx: tl.tuple, target: tl.tensor, source: tl.tensor, words: tl.tensor, iters: tl.tensor, first: tl.tensor
) -> None:
    peer = pt.n_pes(ctx) - 1 - pt.my_pe(ctx)
    for _ in range(iters):
        pt.put_nbi(ctx, target, source, words, peer)
        pt.quiet(ctx)


@pt.jit
def copy(
    ctx: tl.tuple,
    target: tl.tensor,
    source: tl.tensor,
    pe: tl.tensor,
    REMOTE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if REMOTE:
        pt.store(ctx, target + i, tl.load(source + i), pe)
    else:
        tl.store(target + i, tl.load(source + i))


@pt.jit
def product(
    ctx: tl.tuple,
    c: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    arrived: tl.tensor,
    pe: tl.tensor,
    REMOTE: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    k, total = tl.arange(0, DEPTH), tl.zeros((ROWS, COLUMNS), tl.float32)
    a, b = a + rows * SIDE + k[None, :], b + k[:, None] * SIDE + columns
    for _ in range(SIDE // DEPTH):
        total = tl.dot(tl.load(a), tl.load(b), total)
        a, b = a + DEPTH, b + DEPTH * SIDE
    if REMOTE:
        pt.store(ctx, c + rows * SIDE + columns, total, pe)
        pt.fence(ctx)
        pt.signal(ctx, arrived, 1, pt.SIGNAL_ADD, pe)
    else:
        tl.store(c + rows * SIDE + columns, total)


@pt.jit
def ring(
    ctx: tl.tuple, inbox: tl.tensor, arrived: tl.tensor, REMOTE: tl.constexpr, SALT: tl.constexpr
) -> None:
    i = tl.arange(0, 128)
    if REMOTE:
        pt.store(ctx, inbox + i, i + SALT, pt.my_pe(ctx))
        pt.fence(ctx)
        pt.signal(ctx, arrived, 1, pt.SIGNAL_ADD, pt.my_pe(ctx))
        pt.wait_until(ctx, arrived, pt.CMP_GE, 1)
    else:
        tl.store(inbox + i, i + SALT)


def _time(ctx: Context, launch: Callable[[], object], iters: int) -> float:
    def completed() -> None:
        launch()
        shmem.quiet(stream=cupy.cuda.get_current_stream())

    shmem.barrier_all()
    # Off `direct`, a kernel may end before its stores have arrived.
    call = launch if ctx.transport == "direct" else completed
    seconds = time_on_stream(call, iters)[0] if ORIGIN else math.nan
    shmem.barrier_all()
    return seconds


def _stores(ctx: Context, size: int) -> Case:
    target, source = shmem.zeros(size // 4, "int32", device="cuda"), cupy.arange(size // 4, dtype="int32")

    def measure(remote: bool) -> float:
        source[::1001] = unique_value() >> 32
        launch = partial(
            copy[(source.size // COPY_BLOCK,)], pt.ctx(), target, source, PEER, remote, COPY_BLOCK
        )
        seconds = _time(ctx, launch, ctx.iters(10 if ctx.transport == "direct" else 1))
        check(not (TARGET if remote else ORIGIN) or (target == source).all(), "the stores")
        return size / seconds / 1e9

    if ctx.transport == "loopback":
        return Case(partial(measure, True), {"bare copies": partial(PinnedCopies, size, 1)})
    return Case(partial(measure, True), {"tl.store": lambda: partial(measure, False)}, ctx.on_direct(0.95))


def _product(ctx: Context) -> Case:
    c, arrived = shmem.zeros((SIDE, SIDE), "float16", device="cuda"), shmem.new_signal(device="cuda")
    # Small integers, so that the sums are exact.
    a, b = cupy.random.default_rng(0).integers(-1, 2, (2, SIDE, SIDE)).astype("float16")
    expected, grid = (
        (a[::61].astype("float32") @ b.astype("float32")),
        (SIDE // COLUMNS.value, SIDE // ROWS.value),
    )
    iters = ctx.iters(10 if ctx.transport == "direct" else 1)

    def measure(remote: bool) -> float:
        c[...], arrived[...] = 0, 0
        seconds = _time(
            ctx, partial(product[grid], pt.ctx(), c, a, b, arrived, PEER, remote, SIDE, num_warps=8), iters
        )
        if TARGET if remote else ORIGIN:
            check((c[::61] == expected).all(), "the product")
            check(arrived[0] == remote * (iters + 1) * math.prod(grid), "the tiles' signals")
        return seconds * 1e3

    def bare_copies() -> Callable[[], float]:
        rate = PinnedCopies(c.nbytes, 1)
        return lambda: c.nbytes / rate() / 1e6

    if ctx.transport == "loopback":  # The engine stages the tiles on the host, so the bus is the limit.
        return Case(partial(measure, True), {"bare copies": bare_copies})
    return Case(
        partial(measure, True), {"the product alone": lambda: partial(measure, False)}, ctx.on_direct(1 / 1.1)
    )


def _kernels() -> beside_cuda.Kernels:
    own = pt.ctx()
    return beside_cuda.Kernels(
        partial(ping_pong[(1,)], own, num_warps=1),
        partial(block_puts[(1,)], own, num_warps=beside_cuda.PUT_THREADS // 32),
    )


def tables(ctx: Context) -> Iterator[TableSpec]:
    yield from beside_cuda.tables(ctx, "Triton", _kernels)
    sizes = (256 << 20 if ctx.transport == "direct" else 16 << 20,)
    yield TableSpec(
        "Triton: pt.store from the whole GPU", "GB/s", by_size(sizes, partial(_stores, ctx)), sizes
    )
    yield TableSpec(
        "Triton: a product that puts its tiles", "ms", {"4096^3, float16": partial(_product, ctx)}
    )

    operands: tuple[Any, ...] = (
        pt.ctx(),
        shmem.zeros(128, "int32", device="cuda"),
        shmem.new_signal(device="cuda"),
    )
    with_calls, without = (
        lambda remote=remote: partial(ring[(1,)], *operands, remote, secrets.randbits(30))
        for remote in (True, False)
    )
    yield first_call.table("Triton", with_calls, without)
    shmem.barrier_all()
