"""Hints about how memory will be used."""

import ctypes
import mmap
from typing import Any, Literal, TypeAlias

from numpy.lib.array_utils import byte_bounds

from pyshmem._base.operands import Array

Hint: TypeAlias = Literal["normal", "random", "sequential", "willneed", "dontneed"]

_MADV_COLD = 20  # MADV_DONTNEED would discard a private array's values.
_HINTS = {
    "normal": mmap.MADV_NORMAL,
    "random": mmap.MADV_RANDOM,
    "sequential": mmap.MADV_SEQUENTIAL,
    "willneed": mmap.MADV_WILLNEED,
    "dontneed": _MADV_COLD,
}
_CONSTANTS = {getattr(mmap, f"MADV_{name.upper()}"): advice for name, advice in _HINTS.items()}


def advice_of(hint: Any) -> int:
    advice = (
        _HINTS.get(hint) if isinstance(hint, str) else _CONSTANTS.get(hint) if type(hint) is int else None
    )
    if advice is None:
        raise ValueError(f"hint is {hint!r}; it must be one of {', '.join(_HINTS)}")
    return advice


def advise(array: Array, advice: int) -> None:
    """Linux may ignore the advice, as it does for locked pages. No value depends on it."""
    if array.size:
        low, high = byte_bounds(array)
        low -= low % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(low), ctypes.c_size_t(high - low), advice)
