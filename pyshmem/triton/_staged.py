"""Calls on blocks of pointers that become WQEs. Their elements pass through a slot of the batch area."""

# mypy: disable-error-code="untyped-decorator"

import triton.language as tl
from triton.runtime.jit import JITFunction

from pyshmem.triton import _context
from pyshmem.triton._linking import call_entry
from pyshmem.triton._slots import program_number, records_of, release_slot, take_slot

_BATCH = tl.constexpr(_context.BATCH_ELEMENTS)
_PAGE_BYTES = tl.constexpr(_context.PAGE_BYTES)
_INLINE_BITS = tl.constexpr(8 * 28)  # kInlineLimit
_FARTHEST, _FARTHEST_OFFSET = tl.constexpr(2**64 - 1), tl.constexpr(2**32 - 1)


@JITFunction
def _numbers(pointer: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.arange(0, pointer.numel), pointer.shape) if len(pointer.shape) > 0 else 0


@JITFunction
def in_batches(
    ctx: tl.tuple,
    pointer: tl.tensor,
    pe: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    cond: tl.tensor,
    instance: tl.constexpr,
    fetching: tl.constexpr,
    comparing: tl.constexpr,
) -> tl.tensor:
    """Lists the elements, for an entry point of kernels/link/batches.cuh."""
    count: tl.constexpr = pointer.numel if pointer.numel < _BATCH else _BATCH
    number = _numbers(pointer)
    place = number % count

    slot = take_slot(ctx, program_number(), 0, 32 * count)
    batch = ctx.batch_area + slot
    words = batch.to(tl.pointer_type(tl.int64)) + place
    values = (batch + 16 * count).to(pointer.dtype) + place

    for turn in range(pointer.numel // count):
        listed = number // count == turn
        tl.store(words, tl.where(mask, pointer.to(tl.int64), -1), listed)
        tl.store(words + count, pe, listed)
        tl.store(values, value, listed)
        if comparing:
            tl.store((batch + 24 * count).to(pointer.dtype) + place, cond, listed)
        call_entry(ctx, instance, batch, count)
        if fetching:
            value = tl.load(values, listed, value, volatile=True)
        tl.debug_barrier()
    release_slot(ctx, slot, 32 * count)
    return value


@JITFunction
def common_pe(pe: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The PE of an unmasked element, and whether all the others are on it too."""
    if len(pe.shape) == 0:
        return pe, True
    else:
        lowest = tl.min(tl.where(mask, pe.to(tl.uint64), _FARTHEST)).to(tl.int64)
        return lowest, tl.sum((mask & (pe != lowest)).to(tl.int32)) == 0


@JITFunction
def _axis(offset: tl.tensor, mask: tl.tensor, INNER: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """An axis of the box round the unmasked elements: their indices along it, its extent and its stride.

    In the block, the axis has `SIZE` places, `INNER` elements apart.
    """
    if SIZE == 1:
        return 0, 1, tl.full((), _FARTHEST_OFFSET, tl.uint32)
    else:
        index = _numbers(offset) // INNER % SIZE
        index -= tl.min(tl.where(mask, index, SIZE))
        stride = tl.min(tl.where(mask & (index > 0), offset, _FARTHEST_OFFSET))
        return index, tl.max(tl.where(mask, index, 0)) + 1, stride


@JITFunction
def _tile_number(tile: tl.tuple, ITEMSIZE: tl.constexpr) -> tl.tensor:
    """Among tiles of its shape, it rises by 1 along a row of them, and by even steps down a column."""
    first, columns, column_stride, rows, row_stride, _, _ = tile
    step = tl.maximum(column_stride, 1).to(tl.uint64)
    pitch = tl.where(rows > 1, tl.maximum(row_stride, 1).to(tl.uint64), _FARTHEST // 2)
    width = step * columns
    return (
        first // pitch // rows.to(tl.uint64) * tl.cdiv(pitch, width)
        + first % pitch // width
        + first % step // ITEMSIZE
    )


@JITFunction
def _through_slots(
    ctx: tl.tuple,
    tile: tl.tuple,
    pe: tl.tensor,
    place: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    pointer_type: tl.constexpr,
    arguments: tl.constexpr,
    loading: tl.constexpr,
) -> tl.tensor:
    """Moves a tile, whose elements are packed in the order of `place`.

    A store's slot follows from its address, so that neighbours can be copied together, and a program's next
    store need not wait for its last. Many programs may load one tile, so a load's follows from the program.
    """
    ITEMSIZE: tl.constexpr = pointer_type.element_ty.primitive_bitwidth // 8
    PER_SLOT: tl.constexpr = min(value.numel, _PAGE_BYTES // ITEMSIZE)
    BYTES: tl.constexpr = PER_SLOT * ITEMSIZE
    TURNS: tl.constexpr = value.numel // PER_SLOT
    count = tile[1] * tile[3] * tile[5]
    number = program_number() if loading else _tile_number(tile, ITEMSIZE).to(tl.uint32)
    for turn in range(1 if TURNS == 1 else tl.cdiv(count, PER_SLOT)):
        begin = turn * PER_SLOT
        staged = mask if TURNS == 1 else mask & (place // PER_SLOT == turn)
        slot = take_slot(ctx, number * TURNS + turn, pe, BYTES)
        packed = (ctx.batch_area + slot).to(pointer_type)
        if not loading:
            tl.store(packed + (place - begin), value, staged)
        operands = packed, begin, tl.minimum(begin + PER_SLOT, count), pe
        healthy = call_entry(
            ctx, "transfer_tile" + arguments, *records_of(ctx, slot, BYTES), *operands, *tile
        )
        if loading:
            value = tl.load(packed + (place - begin), staged & (healthy != 0), value, volatile=True)
        tl.debug_barrier()
        release_slot(ctx, slot, BYTES)
    return value


@JITFunction
def queued_access(
    ctx: tl.tuple,
    pointer: tl.tensor,
    pe: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    cond: tl.tensor,
    arguments: tl.constexpr,
    loading: tl.constexpr,
) -> tl.tensor:
    """A load or a store. `arguments` are those of the entry points' templates.

    The unmasked elements move as a tile if they fill a box, are on one PE, and have addresses that rise
    evenly along each axis.
    """
    batches: tl.constexpr = "transfer_batch" + arguments
    bits: tl.constexpr = pointer.dtype.element_ty.primitive_bitwidth
    if pointer.numel * bits <= _INLINE_BITS:  # Such a store need not wait for its WQEs.
        value = in_batches(ctx, pointer, pe, mask, value, cond, batches, loading, False)
    else:
        COLUMNS: tl.constexpr = pointer.shape[-1]
        ROWS: tl.constexpr = pointer.shape[-2] if len(pointer.shape) > 1 else 1
        first = tl.min(tl.where(mask, pointer.to(tl.uint64), _FARTHEST))
        reach = tl.max(tl.where(mask, pointer.to(tl.uint64), 0)) - first
        offset = pointer.to(tl.uint64).to(tl.uint32) - first.to(tl.uint32)
        column, columns, column_stride = _axis(offset, mask, 1, COLUMNS)
        row, rows, row_stride = _axis(offset, mask, COLUMNS, ROWS)
        plane, planes, plane_stride = _axis(offset, mask, ROWS * COLUMNS, pointer.numel // (ROWS * COLUMNS))
        in_step = offset == column * column_stride + row * row_stride + plane * plane_stride
        count = columns * rows * planes
        # The offsets have 32 bits, to spare registers. This shows that none has wrapped round.
        last = (columns - 1) * column_stride.to(tl.uint64) + (rows - 1) * row_stride.to(tl.uint64)
        is_exact = (last + (planes - 1) * plane_stride.to(tl.uint64) == reach) & (reach < _FARTHEST_OFFSET)
        rank, on_one_pe = common_pe(pe, mask)
        if (tl.sum((mask & in_step).to(tl.int32)) == count) & is_exact & on_one_pe:
            by_columns = (row_stride > 0) & (row_stride < column_stride)
            place = column * tl.where(by_columns, rows, 1) + (
                row * tl.where(by_columns, 1, columns) + plane * rows * columns
            )
            if by_columns:
                columns, rows, column_stride, row_stride = rows, columns, row_stride, column_stride
            tile = first, columns, column_stride, rows, row_stride, planes, plane_stride
            value = _through_slots(ctx, tile, rank, place, mask, value, pointer.dtype, arguments, loading)
        else:
            value = in_batches(ctx, pointer, pe, mask, value, cond, batches, loading, False)
    return value
