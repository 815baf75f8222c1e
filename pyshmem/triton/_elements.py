"""Calls on blocks of pointers, in Triton's own language."""

# mypy: disable-error-code="untyped-decorator"

from typing import Any

import triton.language as tl
from triton.runtime.jit import JITFunction

from pyshmem.triton._linking import Entries, call_entry
from pyshmem.triton._program import Tensor, constant
from pyshmem.triton._staged import common_pe, queued_access


@tl.core.builtin
def _field(ctx: Any, name: Any, _semantic: Any = None) -> Tensor:
    return getattr(Entries(ctx, _semantic).handle, constant(name))


@tl.core.builtin
def _as_bits(value: Tensor, _semantic: Any = None) -> Tensor:
    return _semantic.bitcast(value, tl.core.get_int_dtype(value.dtype.primitive_bitwidth, False))


@JITFunction
def _highest(value: tl.tensor, mask: tl.tensor) -> tl.tensor:
    chosen = tl.where(mask, value.to(tl.uint64), 0)
    return tl.max(chosen) if len(chosen.shape) > 0 else chosen


@JITFunction
def _translate(
    ctx: tl.tuple, pointer: tl.tensor, pe: tl.tensor, mask: tl.tensor, shift: tl.tensor
) -> tl.tensor:
    """Returns pointers `shift` bytes on, and the mask, which is all false if any element is refused.

    A verdict for each element would keep Triton from vectorising the access.
    """
    heap = _field(ctx, "heap")
    offset = _highest((pointer.to(tl.int64) - heap) | 1, mask)  # It is 0 only if all are masked.
    rank = _highest(pe, mask) if len(pe.shape) > 0 else tl.where(offset != 0, pe, 0).to(tl.uint64)
    valid = (offset < _field(ctx, "stride").to(tl.uint64)) & (
        rank < (_field(ctx, "me_and_pes") >> 32).to(tl.uint64)
    )
    if not valid:
        call_entry(ctx, "refuse_element", heap + offset - 1, rank)
    return pointer + (shift >> 8) * (2048 // pointer.dtype.element_ty.primitive_bitwidth), mask & valid


@JITFunction
def _direct_shift(ctx: tl.tuple, pe: tl.tensor) -> tl.tensor:
    return (pe - _field(ctx, "me_and_pes").to(tl.int32)) * _field(ctx, "stride")


@tl.core.builtin
def _threads(_semantic: Any = None) -> Any:
    return tl.constexpr(32 * _semantic.builder.options.num_warps)


@JITFunction
def _load_once(pointer: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """The loads are volatile, since this SM's cache does not see other PEs' stores.

    Triton has several threads load each element of a small block. If a peer changed it meanwhile they would
    disagree, and a loop that polls it would part them. So here one loads it, and the others get its bits.
    """
    COPIES: tl.constexpr = _threads() // pointer.numel
    if COPIES <= 1:
        return tl.load(pointer, mask, other, volatile=True)
    else:
        is_first = (tl.arange(0, COPIES) == 0)[:, None]
        row = tl.full((1, pointer.numel), 0, tl.int32)
        if len(pointer.shape) > 0:
            row_of_pointers, chosen = tl.reshape(pointer, row.shape), tl.reshape(mask, row.shape)
        else:
            row_of_pointers, chosen = pointer + row, mask
        words = row_of_pointers.to(tl.pointer_type(_as_bits(other).dtype))
        bits = tl.load(tl.broadcast_to(words, (COPIES, pointer.numel)), is_first & chosen, 0, volatile=True)
        bits = tl.reshape(tl.max(bits, 0), pointer.shape) if len(pointer.shape) > 0 else tl.max(bits)
        return tl.where(mask, bits.to(_as_bits(other).dtype).to(other.dtype, bitcast=True), other)


@JITFunction
def _access(
    ctx: tl.tuple,
    pointer: tl.tensor,
    pe: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    shift: tl.tensor,
    loading: tl.constexpr,
) -> tl.tensor:
    there, mask = _translate(ctx, pointer, pe, mask, shift)
    if loading:
        value = _load_once(there, mask, value)
    else:
        tl.store(there, value, mask)
    return value


@JITFunction
def direct_access(
    ctx: tl.tuple,
    pointer: tl.tensor,
    pe: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    cond: tl.tensor,
    loading: tl.constexpr,
) -> tl.tensor:
    return _access(ctx, pointer, pe, mask, value, _direct_shift(ctx, pe), loading)


@JITFunction
def mixed_access(
    ctx: tl.tuple,
    pointer: tl.tensor,
    pe: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    cond: tl.tensor,
    arguments: tl.constexpr,
    loading: tl.constexpr,
) -> tl.tensor:
    heap = _field(ctx, "heap")
    rank, on_one_pe = common_pe(pe, mask)
    theirs = call_entry(ctx, "ptr<char>", heap, rank)
    if (theirs != 0) & on_one_pe:
        value = _access(ctx, pointer, rank, mask, value, theirs - heap, loading)
    else:
        value = queued_access(ctx, pointer, pe, mask, value, cond, arguments, loading)
    return value


@tl.core.builtin
def _by_first_thread(
    instruction: Any, word: Tensor, value: Tensor, valid: Tensor, _semantic: Any = None
) -> None:
    """Once all threads have come this far. Triton's own atomics would branch, which delays a signal."""
    if _semantic.builder.options.num_warps > 1:
        _semantic.debug_barrier()
    ptx = f"""{{
        .reg .pred sends; .reg .b32 thread;
        mov.u32 thread, %tid.x; setp.lt.u32 sends, thread, $3;
        bar.warp.sync -1;
        @sends {constant(instruction)}.u64 [$1], $2;
    }}"""
    operands = [_semantic.cast(word, tl.int64), value, _semantic.cast(valid, tl.int32)]
    tl.inline_asm_elementwise(ptx, "=r,l,l,r,~{memory}", operands, tl.int32, False, 1, _semantic=_semantic)


@JITFunction
def direct_signal(
    ctx: tl.tuple,
    pointer: tl.tensor,
    pe: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    cond: tl.tensor,
    instruction: tl.constexpr,
) -> None:
    there, valid = _translate(ctx, pointer, pe, mask, _direct_shift(ctx, pe))
    _by_first_thread(instruction, there, value, valid)


@JITFunction
def direct_atomic(
    ctx: tl.tuple,
    pointer: tl.tensor,
    pe: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    cond: tl.tensor,
    op: tl.constexpr,
    fetching: tl.constexpr,
) -> tl.tensor:
    there, mask = _translate(ctx, pointer, pe, mask, _direct_shift(ctx, pe))
    bits = _as_bits(value)
    word = there.to(tl.pointer_type(bits.dtype))
    if op == "Add":
        old = tl.atomic_add(there, value, mask, "relaxed", "sys")
    elif op == "Min":
        old = tl.atomic_min(there, value, mask, "relaxed", "sys")
    elif op == "Max":
        old = tl.atomic_max(there, value, mask, "relaxed", "sys")
    elif op == "And":
        old = tl.atomic_and(word, bits, mask, "relaxed", "sys")
    elif op == "Xor":
        old = tl.atomic_xor(word, bits, mask, "relaxed", "sys")
    elif op == "Swap":
        old = tl.atomic_xchg(word, bits, mask, "relaxed", "sys")
    elif op == "CompareSwap":
        spare = ctx.batch_area.to(word.dtype)  # It takes no mask. The first slot needs no lock.
        old = tl.atomic_cas(tl.where(mask, word, spare), _as_bits(cond), bits, "relaxed", "sys")
    else:
        # A fetch ORs with 0. Each thread would make a plain load for itself, and they could then disagree.
        old = tl.atomic_or(word, bits, mask, "relaxed", "sys")
    if fetching:
        old = tl.where(mask & (call_entry(ctx, "seems_ok<Block>") != 0), _as_bits(old), 0)
    return old.to(value.dtype, bitcast=True)
