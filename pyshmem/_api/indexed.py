"""Access by index: many gets, puts or atomics in one call.

`indices` is an integer array or a mask, or a tuple of them for the leading axes. `pe` is a number, or an
array that broadcasts with the indices. Values are numbers, or arrays that broadcast to the elements chosen.
"""

import sys
from typing import Any

import numpy

from pyshmem import _core
from pyshmem._api import index_operands
from pyshmem._api.contexts import Ctx
from pyshmem._base.observers import observed
from pyshmem._base.operands import Array, exports_memory, on_gpu, require_array
from pyshmem._base.raw_arrays import gpu_empty
from pyshmem._base.tensors import is_tensor
from pyshmem._cuda.capture import keep

_BYTE = numpy.dtype(numpy.uint8)


@observed
def get_at(source: Array, indices: Any, pe: Any, ctx: Ctx | None = None) -> Array:
    """Returns `source[indices]` of PE `pe`'s copy, as a new array on the source's device.

    `pe` may be an array, with a PE for each index. Indices on the first axis choose whole rows.
    """
    return _access("get_at", source, indices, None, None, pe, ctx)


@observed
def put_at(target: Array, indices: Any, values: Any, pe: Any, ctx: Ctx | None = None) -> None:
    """As `target[indices] = values` on PE `pe`'s copy. Of duplicates, one wins whole.

    `pe` may be an array, with a PE for each index. The data has arrived after quiet.
    """
    _access("put_at", target, indices, None, values, pe, ctx)


@observed
def atomic_add_at(target: Array, indices: Any, values: Any, pe: Any, ctx: Ctx | None = None) -> None:
    """As `numpy.add.at(target, indices, values)` on PE `pe`'s copy of `target`, each addition atomic.

    `indices` is an integer array or a mask, or a tuple of them for the leading axes. `values` and `pe` are
    numbers, or arrays that broadcast to the elements chosen. Duplicates may be added up first. The additions
    are complete after quiet.
    """
    _access("atomic_add_at", target, indices, None, values, pe, ctx)


@observed
def atomic_min_at(target: Array, indices: Any, values: Any, pe: Any, ctx: Ctx | None = None) -> None:
    """As `atomic_add_at`, for `numpy.minimum.at`."""
    _access("atomic_min_at", target, indices, None, values, pe, ctx)


@observed
def atomic_max_at(target: Array, indices: Any, values: Any, pe: Any, ctx: Ctx | None = None) -> None:
    """As `atomic_add_at`, for `numpy.maximum.at`."""
    _access("atomic_max_at", target, indices, None, values, pe, ctx)


@observed
def atomic_and_at(target: Array, indices: Any, values: Any, pe: Any, ctx: Ctx | None = None) -> None:
    """As `atomic_add_at`, for `numpy.bitwise_and.at`."""
    _access("atomic_and_at", target, indices, None, values, pe, ctx)


@observed
def atomic_or_at(target: Array, indices: Any, values: Any, pe: Any, ctx: Ctx | None = None) -> None:
    """As `atomic_add_at`, for `numpy.bitwise_or.at`."""
    _access("atomic_or_at", target, indices, None, values, pe, ctx)


@observed
def atomic_xor_at(target: Array, indices: Any, values: Any, pe: Any, ctx: Ctx | None = None) -> None:
    """As `atomic_add_at`, for `numpy.bitwise_xor.at`."""
    _access("atomic_xor_at", target, indices, None, values, pe, ctx)


@observed
def atomic_fetch_add_at(target: Array, indices: Any, values: Any, pe: Any, ctx: Ctx | None = None) -> Array:
    """As `atomic_add_at`, but returns the value that each addition found. Duplicates go in any order."""
    return _access("atomic_fetch_add_at", target, indices, None, values, pe, ctx)


@observed
def atomic_swap_at(target: Array, indices: Any, values: Any, pe: Any, ctx: Ctx | None = None) -> Array:
    """Atomically stores each value in PE `pe`'s `target[indices]`, and returns the value that it replaced."""
    return _access("atomic_swap_at", target, indices, None, values, pe, ctx)


@observed
def atomic_compare_swap_at(
    target: Array, indices: Any, cond: Any, values: Any, pe: Any, ctx: Ctx | None = None
) -> Array:
    """As `atomic_swap_at`, but an element changes only if it has the bits of its `cond`."""
    return _access("atomic_compare_swap_at", target, indices, cond, values, pe, ctx)


def _access(name: str, table: Any, indices: Any, cond: Any, values: Any, pe: Any, ctx: Ctx | None) -> Array:
    # The core checks the table, and takes the other operands if they need no conversion.
    number, arrays = _core.INDEXED[name], exports_memory(indices) and (type(pe) is int or exports_memory(pe))
    result = _core.access_at(number, table, 1, indices if arrays else None, cond, values, pe, ctx, _empty)
    if result is not NotImplemented:
        return result

    items = index_operands.Items(require_array(table, "target"), indices, pe)
    indices, pe = items.plain_indices(), items.plain_ranks(ctx)
    if name != "get_at":
        values = items.plain_rows(values, "values")
    if name == "atomic_compare_swap_at":
        cond = items.plain_rows(cond, "cond")
    result = _core.access_at(number, table, items.axes, indices, cond, values, pe, ctx, _empty)
    if result is NotImplemented:
        raise RuntimeError(f"the operands of {name} changed during the call")
    return result


def _empty(table: Any, shape: tuple[int, ...], of_bytes: bool) -> Any:
    """Returns a result or a temporary, of the table's library and on its device."""
    if is_tensor(table):
        torch = sys.modules["torch"]
        tensor = torch.empty(shape, dtype=torch.uint8 if of_bytes else table.dtype, device=table.device)
        return keep(tensor) if tensor.is_cuda else tensor
    table = require_array(table, "target")
    if not on_gpu(table):
        return numpy.empty(shape, table.dtype)
    with table.device:
        return keep(gpu_empty(shape, _BYTE if of_bytes else table.dtype))
