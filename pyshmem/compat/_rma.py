"""Puts, gets and signals, and the calls that order them."""

import enum
from collections.abc import Callable
from typing import SupportsIndex, TypeAlias

import numpy
from numpy.typing import NDArray

import pyshmem
from pyshmem import signal_fetch
from pyshmem.compat._handles import CTX_DEFAULT, Ctx, native_ctx
from pyshmem.compat._memory import free
from pyshmem.compat._operands import Array, fitted, number, pair, strided_count, word

__all__ = [
    "SIGNAL", "SIGNAL_ADD", "SIGNAL_SET", "SigAddr", "del_signal", "fence", "get", "get_nbi", "iget", "iput",
    "new_signal", "put", "put_nbi", "put_signal", "put_signal_nbi", "quiet", "signal_fetch",
]  # fmt: skip

SigAddr: TypeAlias = NDArray[numpy.uint64]
_Call: TypeAlias = Callable[..., None]


class SIGNAL(enum.IntEnum):
    """How a put updates its signal."""

    # No member of CMP has these values, so one passed for the other is caught.
    SET = 8
    ADD = 9


SIGNAL_SET, SIGNAL_ADD = SIGNAL
_SIGNAL_OPS = {SIGNAL_SET: pyshmem.SIGNAL_SET, SIGNAL_ADD: pyshmem.SIGNAL_ADD}


def put(
    target: Array, source: Array, pe: SupportsIndex, size: SupportsIndex | None = None, ctx: Ctx | None = None
) -> None:
    """Copies `source` into PE `pe`'s `target`. The data has arrived after `quiet`."""
    _move(pyshmem.put, target, source, pe, size, ctx)


def get(
    target: Array, source: Array, pe: SupportsIndex, size: SupportsIndex | None = None, ctx: Ctx | None = None
) -> None:
    """Copies PE `pe`'s `source` into `target`."""
    _move(pyshmem.get, target, source, pe, size, ctx)


def put_nbi(
    target: Array, source: Array, pe: SupportsIndex, size: SupportsIndex | None = None, ctx: Ctx | None = None
) -> None:
    """Starts to copy `source` into PE `pe`'s `target`. The source may be changed only after `quiet`."""
    _move(pyshmem.put_nbi, target, source, pe, size, ctx)


def get_nbi(
    target: Array, source: Array, pe: SupportsIndex, size: SupportsIndex | None = None, ctx: Ctx | None = None
) -> None:
    """Starts to copy PE `pe`'s `source` into `target`, which holds the data only after `quiet`."""
    _move(pyshmem.get_nbi, target, source, pe, size, ctx)


def iput(
    target: Array,
    source: Array,
    pe: SupportsIndex,
    tst: SupportsIndex = 1,
    sst: SupportsIndex = 1,
    size: SupportsIndex | None = None,
    ctx: Ctx | None = None,
) -> None:
    """Copies every `sst`th element of `source` into every `tst`th of PE `pe`'s `target`."""
    _move_strided(pyshmem.iput, target, source, pe, tst, sst, size, ctx)


def iget(
    target: Array,
    source: Array,
    pe: SupportsIndex,
    tst: SupportsIndex = 1,
    sst: SupportsIndex = 1,
    size: SupportsIndex | None = None,
    ctx: Ctx | None = None,
) -> None:
    """Copies every `sst`th element of PE `pe`'s `source` into every `tst`th of `target`."""
    _move_strided(pyshmem.iget, target, source, pe, tst, sst, size, ctx)


def new_signal() -> SigAddr:
    """A signal, set to 0. `signal[0]` is this PE's value. Collective."""
    signal: SigAddr = pyshmem.new_signal()
    return signal


def del_signal(signal: SigAddr) -> None:
    """Frees a signal. Collective."""
    free(signal)


def put_signal(
    target: Array,
    source: Array,
    pe: SupportsIndex,
    signal: SigAddr,
    value: SupportsIndex,
    sigop: SIGNAL,
    size: SupportsIndex | None = None,
    ctx: Ctx | None = None,
) -> None:
    """Copies `source` into PE `pe`'s `target`, then updates its `signal`, which is seen after the data."""
    _move(pyshmem.put_signal, target, source, pe, size, ctx, *_update(signal, value, sigop))


def put_signal_nbi(
    target: Array,
    source: Array,
    pe: SupportsIndex,
    signal: SigAddr,
    value: SupportsIndex,
    sigop: SIGNAL,
    size: SupportsIndex | None = None,
    ctx: Ctx | None = None,
) -> None:
    """Starts to copy `source` into PE `pe`'s `target`, and then to update its `signal`.

    The update is seen only after the data. The source may be changed only after `quiet`.
    """
    _move(pyshmem.put_signal_nbi, target, source, pe, size, ctx, *_update(signal, value, sigop))


def fence(ctx: Ctx | None = None) -> None:
    """Orders the context's earlier updates of each PE before its later ones."""
    (CTX_DEFAULT if ctx is None else ctx).fence()


def quiet(ctx: Ctx | None = None) -> None:
    """Completes the context's pending work."""
    (CTX_DEFAULT if ctx is None else ctx).quiet()


def _move(
    call: _Call,
    target: Array,
    source: Array,
    pe: SupportsIndex,
    size: SupportsIndex | None,
    ctx: Ctx | None,
    *update: object,
) -> None:
    target, source = pair(target, source)
    call(target, source, pe, *update, fitted(size, target.size, source.size), native_ctx(ctx))


def _move_strided(
    call: _Call,
    target: Array,
    source: Array,
    pe: SupportsIndex,
    tst: SupportsIndex,
    sst: SupportsIndex,
    size: SupportsIndex | None,
    ctx: Ctx | None,
) -> None:
    target, source = pair(target, source)
    call(
        target,
        source,
        pe,
        tst,
        sst,
        fitted(size, strided_count(target, tst), strided_count(source, sst)),
        native_ctx(ctx),
    )


def _update(signal: SigAddr, value: SupportsIndex, sigop: SIGNAL) -> tuple[object, ...]:
    if sigop not in _SIGNAL_OPS:
        raise TypeError(f"sigop must be SIGNAL_SET or SIGNAL_ADD, not {sigop!r}")
    return signal, number(value, word(signal, "signal")), _SIGNAL_OPS[sigop]
