"""Packed documents, within each of which attention stays."""

import operator
from typing import Any


def document_bounds(cu_seqlens: Any, queries: int, keys: int) -> tuple[int, ...]:
    """Checks a sequence, array or tensor of bounds. Reading one that is on a GPU waits for it."""
    if cu_seqlens is None:
        return ()
    try:
        bounds = [*map(operator.index, cu_seqlens.tolist() if hasattr(cu_seqlens, "tolist") else cu_seqlens)]
    except TypeError as error:
        raise TypeError(f"cu_seqlens must be one row of integers: {error}") from None
    if queries != keys:
        raise ValueError(f"cu_seqlens needs as many queries as keys, not {queries} and {keys}")
    if bounds[:1] != [0] or bounds[-1] != keys or bounds != sorted(bounds):
        raise ValueError(f"cu_seqlens must rise from 0 to the {keys} tokens of the whole sequence")
    return tuple(bounds)
