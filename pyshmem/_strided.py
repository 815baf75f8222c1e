"""The calls that take strides in elements. Views do the same work for every other call."""

import operator
from typing import Any

from . import _core
from ._contexts import Ctx
from ._operands import Array, as_source, require_array
from ._teams import Team


def iput(
    target: Array,
    source: Any,
    pe: int,
    tst: int = 1,
    sst: int = 1,
    size: int | None = None,
    ctx: Ctx | None = None,
) -> None:
    """Puts every `sst`th element of `source` into every `tst`th of `target`: `size` of them, or all."""
    target = require_array(target, "target")
    source = _every(as_source(source, target.dtype), sst, "sst")
    _core.put(_every(target, tst, "tst"), source, pe, source.size if size is None else size, ctx)


def iget(
    target: Array,
    source: Array,
    pe: int,
    tst: int = 1,
    sst: int = 1,
    size: int | None = None,
    ctx: Ctx | None = None,
) -> None:
    """Gets every `sst`th element of `source` into every `tst`th of `target`: `size` of them, or all."""
    target, source = require_array(target, "target"), _every(require_array(source, "source"), sst, "sst")
    _core.get(_every(target, tst, "tst"), source, pe, source.size if size is None else size, ctx)


def alltoalls(
    target: Array, source: Any, tst: int = 1, sst: int = 1, size: int | None = None, team: Team | None = None
) -> None:
    """An alltoall from every `sst`th element of `source` into every `tst`th of `target`. Collective."""
    try:
        whole = require_array(target, "target")
        views = _every(whole, tst, "tst"), _every(as_source(source, whole.dtype), sst, "sst")
    except (TypeError, ValueError):
        _core.withdraw("alltoall", team, target, source)
        raise
    _core.alltoall(*views, size, team)


def _every(array: Array, stride: int, name: str) -> Array:
    if operator.index(stride) < 1:
        raise ValueError(f"{name} is {stride}; it must be at least 1")
    if array.ndim == 1:
        return array[::stride]
    if array.flags.c_contiguous:
        return array.reshape(-1)[::stride]
    if stride > 1:
        raise ValueError(
            f"{name}={stride} needs an array of one axis or in C order, not strides {array.strides}"
        )
    return array
