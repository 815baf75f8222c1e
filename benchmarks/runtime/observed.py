"""What a call costs under the race checker or the tracer, whichever the job has."""

import os
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import pyshmem as shmem
from pyshmem._base import settings
from pyshmem._base.types import TransportOrAuto

from ..harness import timing
from ..harness.cases import Case, Context, TableSpec
from ..harness.world import WORLD, check, unique_value

_LONG = 1 << 17  # words

Checked = tuple[timing.Work, Callable[[], object]]  # a call, and a test of what it has done


def init_traced(transport: TransportOrAuto | None) -> None:
    os.environ["PYSHMEM_TRACE"] = os.devnull
    shmem.init(transport=transport)


class Calls:
    """Every PE calls on the next."""

    def __init__(self) -> None:
        self._words, self._peer = shmem.zeros(_LONG, "int64"), (WORLD.rank + 1) % WORLD.size

    def put(self, count: int, value: int, iters: int) -> Checked:
        target, source = self._words[:count], np.full(count, value)

        def call() -> None:
            shmem.put_nbi(target, source, self._peer)
            shmem.quiet()

        return call, lambda: (target == value).all()

    def get(self, value: int, iters: int) -> Checked:
        self._words[0], got = value, np.zeros(1, "int64")
        return partial(shmem.get, got, self._words[:1], self._peer), lambda: got[0] == value

    def fetch_add(self, value: int, iters: int) -> Checked:
        self._words[0], word = value, self._words[:1]
        return partial(shmem.atomic_fetch_add, word, 1, self._peer), lambda: word[0] == value + iters


def _sample(prepare: Callable[[int, int], Checked], iters: int) -> float:
    call, is_right = prepare(unique_value(), iters)
    shmem.barrier_all()
    seconds = timing.slowest(timing.loop(iters, call, then=shmem.barrier_all))
    check(is_right(), "an observed call")
    shmem.barrier_all()
    return seconds / iters * 1e6


def tables(ctx: Context) -> Iterator[TableSpec]:
    calls = Calls()
    rows: dict[str, Callable[[int, int], Checked]] = {
        "8 B put + quiet": partial(calls.put, 1),
        "8 B get": calls.get,
        "fetch-add": calls.fetch_add,
        "1 MiB put + quiet": partial(calls.put, _LONG),
    }
    cases = {name: partial(Case, partial(_sample, row, ctx.iters(300))) for name, row in rows.items()}
    observer = "the checker" if settings.checking() else "the tracer"
    yield TableSpec(f"CPU calls under {observer}, up to a barrier", "us", cases)
