"""Slots of the batch area, through which a program's elements pass on their way to and from WQEs."""

# mypy: disable-error-code="untyped-decorator"

from typing import Any

import triton.language as tl
from triton.runtime.jit import JITFunction

from pyshmem._cuda.gpu import BATCH_AREA_BYTES
from pyshmem.triton import _context
from pyshmem.triton._linking import Entries
from pyshmem.triton._program import Tensor

_PAGE_BYTES, _PART_BYTES = tl.constexpr(_context.PAGE_BYTES), tl.constexpr(_context.PART_BYTES)
_LOCK_BYTES, _FIRST_SLOT = tl.constexpr(_context.LOCK_BYTES), tl.constexpr(_context.FIRST_SLOT)
_SLOTS_BYTES = tl.constexpr(BATCH_AREA_BYTES - _context.FIRST_SLOT)


@JITFunction
def program_number() -> tl.tensor:
    row = tl.program_id(1) + tl.num_programs(1) * tl.program_id(2)
    return (tl.program_id(0) + tl.num_programs(0) * row).to(tl.uint32)


@JITFunction
def take_slot(ctx: tl.tuple, number: tl.tensor, pe: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """Returns the offset of that many bytes, a power of two, in the batch area.

    For one PE, consecutive numbers get adjacent slots. A slot's holder waits only for the NIC, and with a
    deadline, so it soon comes free.
    """
    SIZE: tl.constexpr = max(BYTES, _PART_BYTES)
    SLOTS: tl.constexpr = _SLOTS_BYTES // SIZE
    slot = _FIRST_SLOT + (number + tl.cast(pe, tl.uint32) * (SLOTS // 8 + 1)) % SLOTS * SIZE
    word, bits = _locks_of(ctx, slot, BYTES)
    held = tl.atomic_or(word, bits, sem="acquire", scope="gpu") & bits
    while held != 0:
        # Two programs that each kept a share of the other's slot would wait for ever.
        tl.atomic_and(word, ~(bits ^ held), held != bits, "relaxed", "gpu")
        while held != 0:
            held = tl.atomic_add(word, 0, sem="relaxed", scope="gpu") & bits
        held = tl.atomic_or(word, bits, sem="acquire", scope="gpu") & bits
    _await_puts(ctx, *records_of(ctx, slot, BYTES))
    return slot


@JITFunction
def release_slot(ctx: tl.tuple, slot: tl.tensor, BYTES: tl.constexpr) -> None:
    word, bits = _locks_of(ctx, slot, BYTES)
    tl.atomic_and(word, ~bits, sem="release", scope="gpu")


@JITFunction
def records_of(ctx: tl.tuple, slot: tl.tensor, BYTES: tl.constexpr) -> tl.tuple:
    """The address and the number of the slot's records, for kernels/link/slots.cuh."""
    return ctx.batch_area + _PAGE_BYTES + slot // _PART_BYTES * 8, max(BYTES // _PART_BYTES, 1)


@JITFunction
def _locks_of(ctx: tl.tuple, slot: tl.tensor, BYTES: tl.constexpr) -> tl.tuple:
    """The word that locks the slot's page, and the slot's bits in it."""
    ONES: tl.constexpr = 2 ** max(BYTES // _PART_BYTES, 1) - 1
    word = (ctx.batch_area + slot // _PAGE_BYTES * _LOCK_BYTES).to(tl.pointer_type(tl.uint32))
    return word, tl.full((), ONES, tl.uint32) << (slot % _PAGE_BYTES // _PART_BYTES)


@tl.core.builtin
def _await_puts(ctx: Any, records: Tensor, parts: Tensor, _semantic: Any = None) -> None:
    """Only a job with rings puts tiles, and the checker takes every block for a batch."""
    entries = Entries(ctx, _semantic)
    if entries.variant.route != "direct" and not entries.variant.checking:
        entries.call("await_slot", records, parts)
