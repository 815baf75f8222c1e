"""Kernels of numba.cuda."""

# mypy: disable-error-code="untyped-decorator"

from collections.abc import Iterator
from functools import partial
from typing import Any

from numba import cuda

import pyshmem as shmem
import pyshmem.numba

from ..harness.cases import Context, TableSpec
from . import beside_cuda, first_call
from .beside_cuda import PUT_THREADS, WORD_STRIDE


@cuda.jit
def ping_pong(ctx: Any, target: Any, source: Any, words: int, iters: int, first: int) -> None:
    peer = ctx.n_pes() - 1 - ctx.my_pe()
    for place in range((words - 1) * WORD_STRIDE, -1, -WORD_STRIDE):
        word = target[place : place + 1]
        for value in range(first, first + iters):
            if peer != 0:
                ctx.signal(word, value, shmem.SIGNAL_SET, peer)
            if not ctx.wait_until(word, shmem.CMP_GE, value):
                return
            if peer == 0:
                ctx.signal(word, value, shmem.SIGNAL_SET, peer)


@cuda.jit(launch_bounds=PUT_THREADS)
def block_puts(ctx: Any, target: Any, source: Any, words: int, iters: int, first: int) -> None:
    peer, sent = ctx.n_pes() - 1 - ctx.my_pe(), source[:words]
    for _ in range(iters):
        ctx.put_nbi(target, sent, peer, scope="block")
        ctx.quiet(scope="block")


def ring(ctx: Any, inbox: Any, arrived: Any) -> None:
    ctx.put_signal(inbox[:4], inbox[4:], arrived, 1, shmem.SIGNAL_ADD, ctx.my_pe(), scope="block")
    if ctx.wait_until(arrived, shmem.CMP_GE, 1, scope="block"):
        inbox[0] += 1


def local_ring(ctx: Any, inbox: Any, arrived: Any) -> None:
    inbox[:4][cuda.threadIdx.x] = inbox[4:][cuda.threadIdx.x]
    cuda.syncthreads()
    inbox[0] += 1


def _kernels() -> beside_cuda.Kernels:
    own = pyshmem.numba.ctx()
    return beside_cuda.Kernels(partial(ping_pong[1, 1], own), partial(block_puts[1, PUT_THREADS], own))


def tables(ctx: Context) -> Iterator[TableSpec]:
    cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = False
    yield from beside_cuda.tables(ctx, "numba.cuda", _kernels)

    operands = pyshmem.numba.ctx(), shmem.zeros(8, device="cuda"), shmem.new_signal(device="cuda")
    with_calls, without = (lambda f=f: partial(cuda.jit(f)[1, 4], *operands) for f in (ring, local_ring))
    yield first_call.table("numba.cuda", with_calls, without)
    shmem.barrier_all()
