"""shmem4py's reading of operands: an array is a run of elements in memory, with no shape."""

import enum
import operator
from typing import Any, SupportsIndex, TypeAlias, TypeVar

import numpy
from numpy.typing import NDArray

from pyshmem._base.operands import require_array
from pyshmem.compat._errors import (
    OperandError,
    OperandTypeError,
    RangeError,
    UnknownNameError,
    UnsupportedError,
)

Array: TypeAlias = NDArray[Any]
Number: TypeAlias = int | float | complex | numpy.number[Any]
Choice = TypeVar("Choice", bound=enum.StrEnum)

_LIMITS = {code: (numpy.iinfo(code).min, numpy.iinfo(code).max) for code in "ilqILQ"}
_WORD_CODES = {*_LIMITS, "f", "d"}


def flat(array: Array, role: str) -> Array:
    """A 1-D view of a contiguous array, in memory order."""
    if not isinstance(array, numpy.ndarray):
        raise TypeError(f"the {role} must be a NumPy array, not {type(array).__name__}")
    if not array.flags.forc:
        raise ValueError(f"the {role} (shape {array.shape}, strides {array.strides}) is not contiguous")
    return numpy.asarray(require_array(array, role)).ravel("A")


def pair(target: Array, source: Array) -> tuple[Array, Array]:
    """Both operands of a transfer, flat."""
    target, source = flat(target, "target"), flat(source, "source")
    if not target.flags.writeable:
        raise ValueError("the target is read-only")
    if target.dtype != source.dtype:
        raise OperandTypeError(f"the source has dtype {source.dtype} and the target {target.dtype}")
    return target, source


def strided_count(array: Array, stride: SupportsIndex) -> int:
    """How many elements of a flat array lie `stride` apart."""
    if operator.index(stride) < 1:
        raise ValueError(f"a stride must be at least 1, not {stride}")
    return len(range(0, array.size, stride))


def fitted(size: SupportsIndex | None, target_room: int, source_room: int) -> int:
    """The number of elements to move: `size`, or by default as many as both operands have room for."""
    most = min(target_room, source_room)
    if size is None:
        return most
    if (size := operator.index(size)) < 0:
        raise RangeError(f"size {size} is negative")
    if size > most:
        raise OperandError(
            f"size {size} is too large: the source allows {source_room} and the target {target_room}"
        )
    return size


def words(array: Array, role: str) -> Array:
    """A flat array of the kind that atomics and waits work on."""
    array = flat(array, role)
    if array.dtype.char not in _WORD_CODES:
        raise UnsupportedError(f"the {role} must hold 32- or 64-bit integers or floats, not {array.dtype}")
    return array


def word(array: Array, role: str) -> Array:
    """As `words`, for an array of one element."""
    array = words(array, role)
    if array.size != 1:
        raise OperandError(f"the {role} must have one element, not {array.size}")
    return array


def number(value: Any, variable: Array) -> Any:
    """An operand for the words of `variable`. A NumPy value counts as a plain number, whatever its dtype."""
    if isinstance(value, numpy.ndarray | numpy.generic):
        value = value.item()
    limits = _LIMITS.get(variable.dtype.char)
    if limits and isinstance(value, int) and not limits[0] <= value <= limits[1]:
        raise RangeError(f"{value} is out of range for dtype {variable.dtype}")
    return value


def choice(kind: type[Choice], op: str) -> Choice:
    """The member of `kind` that `op` is or names, in either case."""
    if not isinstance(op, str):
        raise OperandTypeError(f"op must be a member of {kind.__name__} or a string, not {op!r}")
    try:
        return kind[op.upper()]
    except KeyError:
        raise UnknownNameError(f"op is {op!r}; it must be one of {', '.join(kind)}") from None
