"""Atomic operations on one symmetric element."""

import enum
from collections.abc import Callable
from typing import Any, Literal, SupportsIndex, TypeAlias

import pyshmem
from pyshmem.compat._errors import OperandTypeError, UnsupportedError
from pyshmem.compat._handles import Ctx, native_ctx
from pyshmem.compat._operands import Array, Number, choice, number, word

__all__ = [
    "AMO", "AMO_ADD", "AMO_AND", "AMO_INC", "AMO_OR", "AMO_SET", "AMO_XOR", "atomic_add", "atomic_and",
    "atomic_compare_swap", "atomic_compare_swap_nbi", "atomic_fetch", "atomic_fetch_add",
    "atomic_fetch_add_nbi", "atomic_fetch_and", "atomic_fetch_and_nbi", "atomic_fetch_inc",
    "atomic_fetch_inc_nbi", "atomic_fetch_nbi", "atomic_fetch_op", "atomic_fetch_op_nbi", "atomic_fetch_or",
    "atomic_fetch_or_nbi", "atomic_fetch_xor", "atomic_fetch_xor_nbi", "atomic_inc", "atomic_op", "atomic_or",
    "atomic_set", "atomic_swap", "atomic_swap_nbi", "atomic_xor",
]  # fmt: skip

_BITWISE = ("and", "or", "xor")


class AMO(enum.StrEnum):
    """The operations of `atomic_op` and its fetching forms."""

    SET = "set"
    INC = "inc"
    ADD = "add"
    AND = "and"
    OR = "or"
    XOR = "xor"


AMO_SET, AMO_INC, AMO_ADD, AMO_AND, AMO_OR, AMO_XOR = AMO

AmoName: TypeAlias = Literal[
    "set", "inc", "add", "and", "or", "xor",
    "SET", "INC", "ADD", "AND", "OR", "XOR",
]  # fmt: skip


def atomic_op(
    target: Array, value: Number | None, op: AMO | AmoName, pe: SupportsIndex, ctx: Ctx | None = None
) -> None:
    """Applies `op` to PE `pe`'s `target`. AMO_INC ignores `value`."""
    op = choice(AMO, op)
    _apply(getattr(pyshmem, f"atomic_{op}"), target, pe, ctx, *_values(op, value))


def atomic_fetch_op(
    target: Array, value: Number | None, op: AMO | AmoName, pe: SupportsIndex, ctx: Ctx | None = None
) -> Number:
    """Applies `op` to PE `pe`'s `target`, and returns the old value."""
    op = choice(AMO, op)
    return _apply(getattr(pyshmem, _fetching(op)), target, pe, ctx, *_values(op, value))


def atomic_fetch_op_nbi(
    fetch: Array,
    target: Array,
    value: Number | None,
    op: AMO | AmoName,
    pe: SupportsIndex,
    ctx: Ctx | None = None,
) -> None:
    """Applies `op` to PE `pe`'s `target`. After `quiet`, `fetch` has the old value."""
    op = choice(AMO, op)
    _post(getattr(pyshmem, f"{_fetching(op)}_nbi"), fetch, target, pe, ctx, *_values(op, value))


def atomic_set(target: Array, value: Number, pe: SupportsIndex, ctx: Ctx | None = None) -> None:
    """Stores `value` in PE `pe`'s `target`."""
    _apply(pyshmem.atomic_set, target, pe, ctx, value)


def atomic_inc(target: Array, pe: SupportsIndex, ctx: Ctx | None = None) -> None:
    """Adds 1 to PE `pe`'s `target`."""
    _apply(pyshmem.atomic_inc, target, pe, ctx)


def atomic_add(target: Array, value: Number, pe: SupportsIndex, ctx: Ctx | None = None) -> None:
    """Adds `value` to PE `pe`'s `target`."""
    _apply(pyshmem.atomic_add, target, pe, ctx, value)


def atomic_and(target: Array, value: Number, pe: SupportsIndex, ctx: Ctx | None = None) -> None:
    """ANDs `value` into PE `pe`'s `target`."""
    _apply(pyshmem.atomic_and, target, pe, ctx, value)


def atomic_or(target: Array, value: Number, pe: SupportsIndex, ctx: Ctx | None = None) -> None:
    """ORs `value` into PE `pe`'s `target`."""
    _apply(pyshmem.atomic_or, target, pe, ctx, value)


def atomic_xor(target: Array, value: Number, pe: SupportsIndex, ctx: Ctx | None = None) -> None:
    """XORs `value` into PE `pe`'s `target`."""
    _apply(pyshmem.atomic_xor, target, pe, ctx, value)


def atomic_fetch(source: Array, pe: SupportsIndex, ctx: Ctx | None = None) -> Number:
    """The value of PE `pe`'s `source`."""
    return _apply(pyshmem.atomic_fetch, source, pe, ctx)


def atomic_swap(target: Array, value: Number, pe: SupportsIndex, ctx: Ctx | None = None) -> Number:
    """Stores `value` in PE `pe`'s `target`, and returns the old value."""
    return _apply(pyshmem.atomic_swap, target, pe, ctx, value)


def atomic_compare_swap(
    target: Array, cond: Number, value: Number, pe: SupportsIndex, ctx: Ctx | None = None
) -> Number:
    """Stores `value` in PE `pe`'s `target` if that holds `cond`, and returns the old value."""
    return _apply(pyshmem.atomic_compare_swap, target, pe, ctx, cond, value)


def atomic_fetch_inc(target: Array, pe: SupportsIndex, ctx: Ctx | None = None) -> Number:
    """Adds 1 to PE `pe`'s `target`, and returns the old value."""
    return _apply(pyshmem.atomic_fetch_inc, target, pe, ctx)


def atomic_fetch_add(target: Array, value: Number, pe: SupportsIndex, ctx: Ctx | None = None) -> Number:
    """Adds `value` to PE `pe`'s `target`, and returns the old value."""
    return _apply(pyshmem.atomic_fetch_add, target, pe, ctx, value)


def atomic_fetch_and(target: Array, value: Number, pe: SupportsIndex, ctx: Ctx | None = None) -> Number:
    """ANDs `value` into PE `pe`'s `target`, and returns the old value."""
    return _apply(pyshmem.atomic_fetch_and, target, pe, ctx, value)


def atomic_fetch_or(target: Array, value: Number, pe: SupportsIndex, ctx: Ctx | None = None) -> Number:
    """ORs `value` into PE `pe`'s `target`, and returns the old value."""
    return _apply(pyshmem.atomic_fetch_or, target, pe, ctx, value)


def atomic_fetch_xor(target: Array, value: Number, pe: SupportsIndex, ctx: Ctx | None = None) -> Number:
    """XORs `value` into PE `pe`'s `target`, and returns the old value."""
    return _apply(pyshmem.atomic_fetch_xor, target, pe, ctx, value)


def atomic_fetch_nbi(fetch: Array, source: Array, pe: SupportsIndex, ctx: Ctx | None = None) -> None:
    """Starts to read PE `pe`'s `source`. After `quiet`, `fetch` has its value."""
    _post(pyshmem.atomic_fetch_nbi, fetch, source, pe, ctx)


def atomic_swap_nbi(
    fetch: Array, target: Array, value: Number, pe: SupportsIndex, ctx: Ctx | None = None
) -> None:
    """Stores `value` in PE `pe`'s `target`. After `quiet`, `fetch` has the old value."""
    _post(pyshmem.atomic_swap_nbi, fetch, target, pe, ctx, value)


def atomic_compare_swap_nbi(
    fetch: Array, target: Array, cond: Number, value: Number, pe: SupportsIndex, ctx: Ctx | None = None
) -> None:
    """Stores `value` in PE `pe`'s `target` if that holds `cond`. After `quiet`, `fetch` has the old value."""
    _post(pyshmem.atomic_compare_swap_nbi, fetch, target, pe, ctx, cond, value)


def atomic_fetch_inc_nbi(fetch: Array, target: Array, pe: SupportsIndex, ctx: Ctx | None = None) -> None:
    """Adds 1 to PE `pe`'s `target`. After `quiet`, `fetch` has the old value."""
    _post(pyshmem.atomic_fetch_inc_nbi, fetch, target, pe, ctx)


def atomic_fetch_add_nbi(
    fetch: Array, target: Array, value: Number, pe: SupportsIndex, ctx: Ctx | None = None
) -> None:
    """Adds `value` to PE `pe`'s `target`. After `quiet`, `fetch` has the old value."""
    _post(pyshmem.atomic_fetch_add_nbi, fetch, target, pe, ctx, value)


def atomic_fetch_and_nbi(
    fetch: Array, target: Array, value: Number, pe: SupportsIndex, ctx: Ctx | None = None
) -> None:
    """ANDs `value` into PE `pe`'s `target`. After `quiet`, `fetch` has the old value."""
    _post(pyshmem.atomic_fetch_and_nbi, fetch, target, pe, ctx, value)


def atomic_fetch_or_nbi(
    fetch: Array, target: Array, value: Number, pe: SupportsIndex, ctx: Ctx | None = None
) -> None:
    """ORs `value` into PE `pe`'s `target`. After `quiet`, `fetch` has the old value."""
    _post(pyshmem.atomic_fetch_or_nbi, fetch, target, pe, ctx, value)


def atomic_fetch_xor_nbi(
    fetch: Array, target: Array, value: Number, pe: SupportsIndex, ctx: Ctx | None = None
) -> None:
    """XORs `value` into PE `pe`'s `target`. After `quiet`, `fetch` has the old value."""
    _post(pyshmem.atomic_fetch_xor_nbi, fetch, target, pe, ctx, value)


def _fetching(op: AMO) -> str:
    return "atomic_swap" if op is AMO_SET else f"atomic_fetch_{op}"


def _values(op: AMO, value: Number | None) -> tuple[Number | None, ...]:
    return () if op is AMO_INC else (value,)


def _operands(call: Callable[..., Any], target: Array, values: tuple[Number | None, ...]) -> list[Any]:
    target = word(target, "target")
    if target.dtype.kind == "f" and any(part in _BITWISE for part in call.__name__.split("_")):
        raise UnsupportedError(f"{call.__name__} does not exist for dtype {target.dtype}")
    return [target, *(number(value, target) for value in values)]


def _apply(
    call: Callable[..., Any], target: Array, pe: SupportsIndex, ctx: Ctx | None, *values: Number | None
) -> Number:
    old: Number = call(*_operands(call, target, values), pe, native_ctx(ctx))
    return old


def _post(
    call: Callable[..., None],
    fetch: Array,
    target: Array,
    pe: SupportsIndex,
    ctx: Ctx | None,
    *values: Number | None,
) -> None:
    fetch, operands = word(fetch, "fetch array"), _operands(call, target, values)
    if fetch.dtype != target.dtype:
        raise OperandTypeError(f"the fetch array has dtype {fetch.dtype} and the target {target.dtype}")
    call(fetch, *operands, pe, native_ctx(ctx))
