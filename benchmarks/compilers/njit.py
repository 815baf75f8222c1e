"""Calls from `numba.njit`, beside the same loops in Python."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numba
import numpy as np

import pyshmem as shmem
import pyshmem.numba

from ..harness import timing
from ..harness.cases import Case, Context, TableSpec
from ..harness.world import ORIGIN, PEER, TARGET, check, unique_value
from . import first_call

Loop = Callable[[Any, Any, int, int], Any]


def _puts(word: Any, source: Any, pe: int, iters: int) -> int:
    for _ in range(iters):
        shmem.put(word, source, pe)
    shmem.quiet()
    return 0


def _fetch_adds(word: Any, source: Any, pe: int, iters: int) -> Any:
    for _ in range(iters):
        old = shmem.atomic_fetch_add(word, 1, pe)
    return old


def _ring(inbox: Any, arrived: Any, pe: int) -> Any:
    shmem.put_signal(inbox[:4], inbox[4:] + 1, pe, arrived, 1, shmem.SIGNAL_ADD)
    shmem.wait_until(arrived, shmem.CMP_GE, 1)
    return inbox.sum()


def _local_ring(inbox: Any, arrived: Any, pe: int) -> Any:
    inbox[0] = (inbox[4:] + 1)[0]
    arrived[0] += 1
    return inbox.sum()


def tables(ctx: Context) -> Iterator[TableSpec]:
    word, source = shmem.zeros(1, "int64"), np.zeros(1, "int64")

    def measure(loop: Loop, adds: bool, iters: int) -> float:
        word[0] = first = unique_value()
        source[0], last = first + iters, []
        seconds = timing.between(
            shmem.barrier_all, lambda: last.append(loop(word, source, PEER, iters)), active=ORIGIN
        )
        check(not TARGET or word[0] == first + iters, "the word")
        check(not (ORIGIN and adds) or last == [first + iters - 1], "the last value fetched")
        return seconds / iters * 1e6

    def case(loop: Loop, adds: bool, speedup: float) -> Case:
        ours, theirs = (
            ctx.calibrated(partial(measure, each, adds), 10**6) for each in (numba.njit(loop), loop)
        )
        return Case(ours, {"Python": lambda: theirs}, ctx.on_direct(speedup))

    cases = {"put, 8 B": partial(case, _puts, False, 4), "fetch-add": partial(case, _fetch_adds, True, 3)}
    yield TableSpec("njit: a call", "us", cases)

    operands = shmem.zeros(8), shmem.new_signal(), shmem.my_pe()
    ring, local = (lambda f=f: partial(numba.njit(f), *operands) for f in (_ring, _local_ring))
    yield first_call.table("njit", ring, local)
