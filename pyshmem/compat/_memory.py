"""Symmetric memory, raw and as arrays. Allocating and freeing are collective.

`align` is a power of two, in bytes. `hints` combines members of MALLOC; they change nothing, since all of
the heap serves atomics and signals equally well.
"""

import enum
import operator
import weakref
from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex, TypeAlias

import numpy
from numpy.typing import DTypeLike

import pyshmem
from pyshmem._runtime.job import checking_arguments
from pyshmem.compat._errors import FreedError, OperandError, OperandTypeError
from pyshmem.compat._operands import Array, Number, flat

__all__ = [
    "MALLOC", "MALLOC_ATOMICS_REMOTE", "MALLOC_SIGNAL_REMOTE", "Number", "addr_accessible", "alloc", "array",
    "del_array", "empty", "free", "fromalloc", "full", "new_array", "ones", "ptr", "zeros",
]  # fmt: skip

Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Order: TypeAlias = Literal["C", "F"]

# By id, while a view of them lives. pyshmem cannot tell a freed empty array from a live one.
_freed: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


class MALLOC(enum.IntFlag):
    """What an allocation will mostly be used for."""

    ATOMICS_REMOTE = 1
    SIGNAL_REMOTE = 2


MALLOC_ATOMICS_REMOTE, MALLOC_SIGNAL_REMOTE = MALLOC


def alloc(
    count: SupportsIndex,
    size: SupportsIndex = 1,
    align: SupportsIndex | None = None,
    hints: SupportsIndex | None = None,
    clear: bool = True,
) -> memoryview:
    """The symmetric bytes for `count` items of `size` bytes, zeroed if `clear`."""
    with checking_arguments("alloc"):
        length = operator.index(count) * operator.index(size)
    return new_array(length, numpy.uint8, align=align, hints=hints, clear=clear).data


def fromalloc(
    mem: memoryview, shape: Shape | None = None, dtype: DTypeLike | None = None, order: Order = "C"
) -> Array:
    """An array over all of `mem`, which came from `alloc`: by default 1-D, of float64. Not collective."""
    if not isinstance(mem, memoryview | numpy.ndarray) or not pyshmem.addr_accessible(_allocation(mem), 0):
        raise OperandTypeError(f"fromalloc takes live memory from alloc, not this {type(mem).__name__}")
    elements = numpy.frombuffer(mem, numpy.dtype(dtype))
    return elements if shape is None else elements.reshape(shape, order=order)


def free(mem: memoryview | Array) -> None:
    """Gives back what `alloc` or an array constructor returned."""
    with checking_arguments("free"):
        if not isinstance(mem, memoryview | numpy.ndarray):
            raise OperandTypeError(f"free takes a memoryview or an array, not {type(mem).__name__}")
        allocation = _allocation(mem)
        if id(allocation) in _freed:
            raise FreedError(f"these {mem.nbytes} bytes have been freed already")
        if not pyshmem.addr_accessible(allocation, 0):
            raise OperandError(f"these {mem.nbytes} bytes are not symmetric")
        if mem.nbytes != allocation.nbytes:
            raise OperandError(
                f"free takes a whole allocation, not {mem.nbytes} of {allocation.nbytes} bytes"
            )
    pyshmem.free(allocation)
    _freed[id(allocation)] = allocation


def del_array(a: Array) -> None:
    """Frees a symmetric array. Collective."""
    free(a)


def new_array(
    shape: Shape,
    dtype: DTypeLike = float,
    order: Order = "C",
    *,
    align: SupportsIndex | None = None,
    hints: SupportsIndex | None = None,
    clear: bool = True,
) -> Array:
    """A symmetric array, zeroed if `clear`."""
    create = pyshmem.zeros if clear else pyshmem.empty
    result: Array = create(shape, dtype, order=order, align=_alignment(align, hints))
    return result


def empty(
    shape: Shape,
    dtype: DTypeLike = float,
    order: Order = "C",
    *,
    align: SupportsIndex | None = None,
    hints: SupportsIndex | None = None,
) -> Array:
    """A symmetric array whose elements are not set."""
    return new_array(shape, dtype, order, align=align, hints=hints, clear=False)


def zeros(
    shape: Shape,
    dtype: DTypeLike = float,
    order: Order = "C",
    *,
    align: SupportsIndex | None = None,
    hints: SupportsIndex | None = None,
) -> Array:
    """A symmetric array of zeros."""
    return new_array(shape, dtype, order, align=align, hints=hints)


def ones(
    shape: Shape,
    dtype: DTypeLike = float,
    order: Order = "C",
    *,
    align: SupportsIndex | None = None,
    hints: SupportsIndex | None = None,
) -> Array:
    """A symmetric array of ones."""
    return full(shape, 1.0 if dtype is None else 1, dtype, order, align=align, hints=hints)


def full(
    shape: Shape,
    fill_value: Number,
    dtype: DTypeLike | None = None,
    order: Order = "C",
    *,
    align: SupportsIndex | None = None,
    hints: SupportsIndex | None = None,
) -> Array:
    """A symmetric array of `fill_value`, cast to `dtype` as C would: -1 sets every bit of an unsigned."""
    with checking_arguments("full"):
        value = _cast(fill_value, dtype)
    result: Array = pyshmem.full(shape, value, order=order, align=_alignment(align, hints))
    return result


def array(
    obj: Any,
    dtype: DTypeLike | None = None,
    *,
    order: Literal["K", "A", "C", "F"] = "K",
    align: SupportsIndex | None = None,
    hints: SupportsIndex | None = None,
) -> Array:
    """A symmetric copy of `obj`, cast as by `full` and laid out as by `numpy.array`."""
    with checking_arguments("array"):
        values = _cast(obj, dtype).copy(order)
    elements = pyshmem.array(values.ravel("K"), align=_alignment(align, hints))
    return numpy.ndarray(values.shape, values.dtype, elements, strides=values.strides)


def addr_accessible(addr: Array, pe: SupportsIndex) -> bool:
    """Whether `addr` lies in live symmetric memory, and calls can reach `pe`."""
    return pyshmem.addr_accessible(flat(addr, "address"), pe)


def ptr(target: Array, pe: SupportsIndex) -> Array | None:
    """PE `pe`'s copy of `target`, or None if there is none that loads and stores reach."""
    view: Array | None = pyshmem.ptr(target, pe) if addr_accessible(target, pe) else None
    if view is not None and not target.flags.writeable:
        view.flags.writeable = False
    return view


def _alignment(align: SupportsIndex | None, hints: SupportsIndex | None) -> SupportsIndex | None:
    """The alignment for pyshmem, which does not take 0 for none."""
    if min(int(align or 0), int(hints or 0)) < 0:
        with checking_arguments("an allocation"):
            raise OperandError(f"neither align ({align}) nor hints ({hints}) may be negative")
    return align or None


def _cast(obj: Any, dtype: DTypeLike | None) -> Array:
    try:
        return numpy.asarray(obj, dtype)
    except OverflowError:  # Programs for shmem4py count on NumPy 1's wrapping of Python integers.
        return numpy.asarray(obj).astype(dtype)


def _allocation(mem: memoryview | Array) -> Array:
    """The array at the bottom of a stack of views. pyshmem has one for each allocation, covering it all."""
    below = mem.obj if isinstance(mem, memoryview) else mem.base
    return _allocation(below) if isinstance(below, memoryview | numpy.ndarray) else numpy.asarray(mem)
