"""Waiting for, and testing, this PE's own symmetric words.

The condition is `element cmp value`. Indices count in memory order, and a non-zero entry of `status` leaves
its element out.
"""

import enum
from collections.abc import Callable
from typing import Literal, TypeAlias, TypeVar, cast

import numpy
from numpy.typing import ArrayLike, DTypeLike

import pyshmem
from pyshmem._base.types import CmpName
from pyshmem.compat._errors import OperandError, UnknownNameError
from pyshmem.compat._operands import Array, Number, number, word, words

__all__ = [
    "CMP", "CMP_EQ", "CMP_GE", "CMP_GT", "CMP_LE", "CMP_LT", "CMP_NE", "signal_wait_until", "test",
    "test_all", "test_all_vector", "test_any", "test_any_vector", "test_some", "test_some_vector",
    "wait_until", "wait_until_all", "wait_until_all_vector", "wait_until_any", "wait_until_any_vector",
    "wait_until_some", "wait_until_some_vector",
]  # fmt: skip


class CMP(enum.IntEnum):
    """The comparisons. Calls also take their names, in either case, and Python's symbols for them."""

    EQ = 0
    NE = 1
    GT = 2
    LE = 3
    LT = 4
    GE = 5


CMP_EQ, CMP_NE, CMP_GT, CMP_LE, CMP_LT, CMP_GE = CMP

Cmp: TypeAlias = CMP | CmpName | Literal["EQ", "NE", "GT", "GE", "LT", "LE"]
Status: TypeAlias = ArrayLike | None
Result = TypeVar("Result")

_SYMBOLS: dict[object, CmpName] = {
    spelling: cast(CmpName, symbol)
    for member, symbol in zip(CMP, ("==", "!=", ">", "<=", "<", ">="), strict=True)
    for spelling in (member, member.name, symbol)
}


def wait_until(ivar: Array, cmp: Cmp, value: Number) -> None:
    """Waits until the one element of `ivar` meets the condition."""
    pyshmem.wait_until(word(ivar, "variable"), _symbol(cmp), number(value, ivar))


def test(ivar: Array, cmp: Cmp, value: Number) -> bool:
    """Whether the one element of `ivar` meets the condition."""
    return pyshmem.test(word(ivar, "variable"), _symbol(cmp), number(value, ivar))


def signal_wait_until(signal: Array, cmp: Cmp, value: Number) -> int:
    """Waits until `signal` meets the condition, and returns the value that did."""
    return pyshmem.signal_wait_until(word(signal, "signal"), _symbol(cmp), number(value, signal))


def wait_until_all(ivars: Array, cmp: Cmp, value: Number, status: Status = None) -> None:
    """Waits until every element meets the condition."""
    _common(pyshmem.wait_until_all, ivars, cmp, value, status)


def wait_until_any(ivars: Array, cmp: Cmp, value: Number, status: Status = None) -> int | None:
    """Waits until an element meets the condition, and returns its index; None if all are left out."""
    return _common(pyshmem.wait_until_any, ivars, cmp, value, status)


def wait_until_some(ivars: Array, cmp: Cmp, value: Number, status: Status = None) -> list[int]:
    """Waits until an element meets the condition, and returns the indices of all that do."""
    return _common(pyshmem.wait_until_some, ivars, cmp, value, status)


def test_all(ivars: Array, cmp: Cmp, value: Number, status: Status = None) -> bool:
    """Whether every element meets the condition."""
    return _common(pyshmem.test_all, ivars, cmp, value, status)


def test_any(ivars: Array, cmp: Cmp, value: Number, status: Status = None) -> int | None:
    """The index of an element that meets the condition, or None."""
    return _common(pyshmem.test_any, ivars, cmp, value, status)


def test_some(ivars: Array, cmp: Cmp, value: Number, status: Status = None) -> list[int]:
    """The indices of the elements that meet the condition."""
    return _common(pyshmem.test_some, ivars, cmp, value, status)


def wait_until_all_vector(ivars: Array, cmp: Cmp, values: ArrayLike, status: Status = None) -> None:
    """Waits until every element meets the condition with its own entry of `values`."""
    _each(pyshmem.wait_until_all_vector, ivars, cmp, values, status)


def wait_until_any_vector(ivars: Array, cmp: Cmp, values: ArrayLike, status: Status = None) -> int | None:
    """Waits until an element meets the condition with its own entry of `values`, and returns its index."""
    return _each(pyshmem.wait_until_any_vector, ivars, cmp, values, status)


def wait_until_some_vector(ivars: Array, cmp: Cmp, values: ArrayLike, status: Status = None) -> list[int]:
    """Waits until an element meets the condition with its own entry of `values`.

    Returns the indices of all that do.
    """
    return _each(pyshmem.wait_until_some_vector, ivars, cmp, values, status)


def test_all_vector(ivars: Array, cmp: Cmp, values: ArrayLike, status: Status = None) -> bool:
    """Whether every element meets the condition with its own entry of `values`."""
    return _each(pyshmem.test_all_vector, ivars, cmp, values, status)


def test_any_vector(ivars: Array, cmp: Cmp, values: ArrayLike, status: Status = None) -> int | None:
    """The index of an element that meets the condition with its own entry of `values`, or None."""
    return _each(pyshmem.test_any_vector, ivars, cmp, values, status)


def test_some_vector(ivars: Array, cmp: Cmp, values: ArrayLike, status: Status = None) -> list[int]:
    """The indices of the elements that meet the condition with their own entries of `values`."""
    return _each(pyshmem.test_some_vector, ivars, cmp, values, status)


def _symbol(cmp: Cmp) -> CmpName:
    if symbol := _SYMBOLS.get(cmp.upper() if isinstance(cmp, str) else cmp):
        return symbol
    error = UnknownNameError if isinstance(cmp, str) else TypeError
    raise error(f"cmp must be a comparison such as CMP_GE, '>=' or 'ge', not {cmp!r}")


def _common(call: Callable[..., Result], ivars: Array, cmp: Cmp, value: Number, status: Status) -> Result:
    ivars = words(ivars, "variables")
    return call(ivars, _symbol(cmp), number(value, ivars), _mask(status, ivars))


def _each(call: Callable[..., Result], ivars: Array, cmp: Cmp, values: ArrayLike, status: Status) -> Result:
    ivars = words(ivars, "variables")
    return call(ivars, _symbol(cmp), _front(values, ivars.dtype, ivars.size, "values"), _mask(status, ivars))


def _mask(status: Status, ivars: Array) -> Array | None:
    return None if status is None else _front(status, numpy.intc, ivars.size, "status")


def _front(entries: ArrayLike, dtype: DTypeLike, count: int, role: str) -> Array:
    """The first `count` entries; there may be more."""
    array = numpy.asarray(entries, dtype).ravel("A")
    if array.size < count:
        raise OperandError(f"{role} has {array.size} entries for {count} variables")
    return array[:count]
