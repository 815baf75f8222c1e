"""Access by index: many gets, puts or atomics in one call."""

import sys
from collections.abc import Sequence
from typing import Any, SupportsIndex, overload

import numpy

from pyshmem import _core
from pyshmem._api import index_operands
from pyshmem._api.contexts import Ctx
from pyshmem._base.observers import observed
from pyshmem._base.operands import Array, exports_memory, on_gpu, require_array
from pyshmem._base.raw_arrays import gpu_empty
from pyshmem._base.tensors import is_tensor
from pyshmem._base.types import HostArray
from pyshmem._cuda.capture import keep

_BYTE = numpy.dtype(numpy.uint8)


@overload
def get_at(
    source: HostArray, indices: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None
) -> HostArray: ...
@overload
def get_at(
    source: Array, indices: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None
) -> Array: ...
@observed
def get_at(source: Array, indices: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None) -> Array:
    """Returns `source[indices]` of PE `pe`'s copy, as a new array on the source's device.

    `indices` is an integer array or a mask, or a tuple of them for the leading axes. `pe` is a number, or an
    array that broadcasts with the indices. Indices on the first axis choose whole rows.
    """
    return _access("get_at", source, indices, None, None, pe, ctx)


@observed
def put_at(
    target: Array, indices: Any, values: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None
) -> None:
    """Stores `values` in PE `pe`'s `target[indices]`. Of duplicate indices, one wins whole.

    `indices` is an integer array or a mask, or a tuple of them for the leading axes. `pe` is a number, or an
    array that broadcasts with the indices. `values` is a number, or an array that broadcasts to the elements
    chosen. The data has arrived after quiet.
    """
    _access("put_at", target, indices, None, values, pe, ctx)


@observed
def atomic_add_at(
    target: Array, indices: Any, values: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None
) -> None:
    """Atomically adds each of `values` to its element of PE `pe`'s `target[indices]`.

    `indices` is an integer array or a mask, or a tuple of them for the leading axes. `pe` is a number, or an
    array that broadcasts with the indices. `values` is a number, or an array that broadcasts to the elements
    chosen. Duplicate indices all count, and may be added up first. The updates are complete after quiet.
    """
    _access("atomic_add_at", target, indices, None, values, pe, ctx)


@observed
def atomic_min_at(
    target: Array, indices: Any, values: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None
) -> None:
    """Atomically lowers each element of PE `pe`'s `target[indices]` to its value, if that is less.

    `indices` is an integer array or a mask, or a tuple of them for the leading axes. `pe` is a number, or an
    array that broadcasts with the indices. `values` is a number, or an array that broadcasts to the elements
    chosen. Duplicate indices all count. The updates are complete after quiet.
    """
    _access("atomic_min_at", target, indices, None, values, pe, ctx)


@observed
def atomic_max_at(
    target: Array, indices: Any, values: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None
) -> None:
    """Atomically raises each element of PE `pe`'s `target[indices]` to its value, if that is greater.

    `indices` is an integer array or a mask, or a tuple of them for the leading axes. `pe` is a number, or an
    array that broadcasts with the indices. `values` is a number, or an array that broadcasts to the elements
    chosen. Duplicate indices all count. The updates are complete after quiet.
    """
    _access("atomic_max_at", target, indices, None, values, pe, ctx)


@observed
def atomic_and_at(
    target: Array, indices: Any, values: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None
) -> None:
    """Atomically ANDs each of `values` into its element of PE `pe`'s `target[indices]`.

    `indices` is an integer array or a mask, or a tuple of them for the leading axes. `pe` is a number, or an
    array that broadcasts with the indices. `values` is a number, or an array that broadcasts to the elements
    chosen. Duplicate indices all count. The updates are complete after quiet.
    """
    _access("atomic_and_at", target, indices, None, values, pe, ctx)


@observed
def atomic_or_at(
    target: Array, indices: Any, values: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None
) -> None:
    """Atomically ORs each of `values` into its element of PE `pe`'s `target[indices]`.

    `indices` is an integer array or a mask, or a tuple of them for the leading axes. `pe` is a number, or an
    array that broadcasts with the indices. `values` is a number, or an array that broadcasts to the elements
    chosen. Duplicate indices all count. The updates are complete after quiet.
    """
    _access("atomic_or_at", target, indices, None, values, pe, ctx)


@observed
def atomic_xor_at(
    target: Array, indices: Any, values: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None
) -> None:
    """Atomically XORs each of `values` into its element of PE `pe`'s `target[indices]`.

    `indices` is an integer array or a mask, or a tuple of them for the leading axes. `pe` is a number, or an
    array that broadcasts with the indices. `values` is a number, or an array that broadcasts to the elements
    chosen. Duplicate indices all count. The updates are complete after quiet.
    """
    _access("atomic_xor_at", target, indices, None, values, pe, ctx)


@overload
def atomic_fetch_add_at(
    target: HostArray, indices: Any, values: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None
) -> HostArray: ...
@overload
def atomic_fetch_add_at(
    target: Array, indices: Any, values: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None
) -> Array: ...
@observed
def atomic_fetch_add_at(
    target: Array, indices: Any, values: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None
) -> Array:
    """Atomically adds `values` to PE `pe`'s `target[indices]`, and returns the value that each found.

    `indices` is an integer array or a mask, or a tuple of them for the leading axes. `pe` is a number, or an
    array that broadcasts with the indices. `values` is a number, or an array that broadcasts to the elements
    chosen. Duplicate indices go in any order.
    """
    return _access("atomic_fetch_add_at", target, indices, None, values, pe, ctx)


@overload
def atomic_swap_at(
    target: HostArray, indices: Any, values: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None
) -> HostArray: ...
@overload
def atomic_swap_at(
    target: Array, indices: Any, values: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None
) -> Array: ...
@observed
def atomic_swap_at(
    target: Array, indices: Any, values: Any, pe: SupportsIndex | Sequence[Any], ctx: Ctx | None = None
) -> Array:
    """Atomically stores each value in PE `pe`'s `target[indices]`, and returns the value that it replaced.

    `indices` is an integer array or a mask, or a tuple of them for the leading axes. `pe` is a number, or an
    array that broadcasts with the indices. `values` is a number, or an array that broadcasts to the elements
    chosen.
    """
    return _access("atomic_swap_at", target, indices, None, values, pe, ctx)


@overload
def atomic_compare_swap_at(
    target: HostArray,
    indices: Any,
    cond: Any,
    values: Any,
    pe: SupportsIndex | Sequence[Any],
    ctx: Ctx | None = None,
) -> HostArray: ...
@overload
def atomic_compare_swap_at(
    target: Array,
    indices: Any,
    cond: Any,
    values: Any,
    pe: SupportsIndex | Sequence[Any],
    ctx: Ctx | None = None,
) -> Array: ...
@observed
def atomic_compare_swap_at(
    target: Array,
    indices: Any,
    cond: Any,
    values: Any,
    pe: SupportsIndex | Sequence[Any],
    ctx: Ctx | None = None,
) -> Array:
    """Atomically stores each value in PE `pe`'s `target[indices]`, if that has the bits of its `cond`.

    Returns the values that the elements had.

    `indices` is an integer array or a mask, or a tuple of them for the leading axes. `pe` is a number, or an
    array that broadcasts with the indices. `values` is a number, or an array that broadcasts to the elements
    chosen. So is `cond`.
    """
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
