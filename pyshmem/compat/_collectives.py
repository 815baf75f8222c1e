"""Collectives. Every PE of `team`, by default the world, makes the call."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Literal, SupportsIndex, TypeAlias

import numpy

import pyshmem
from pyshmem import barrier_all, sync_all
from pyshmem.compat._errors import OperandError, UnsupportedError
from pyshmem.compat._handles import Team, native_team
from pyshmem.compat._operands import Array, choice, fitted, pair, strided_count

__all__ = [
    "OP", "OP_AND", "OP_MAX", "OP_MIN", "OP_OR", "OP_PROD", "OP_SUM", "OP_XOR", "alltoall", "alltoalls",
    "and_reduce", "barrier_all", "broadcast", "collect", "fcollect", "max_reduce", "min_reduce", "or_reduce",
    "prod_reduce", "reduce", "sum_reduce", "sync", "sync_all", "xor_reduce",
]  # fmt: skip


class OP(enum.StrEnum):
    """The operations of `reduce`."""

    AND = "and"
    OR = "or"
    XOR = "xor"
    MAX = "max"
    MIN = "min"
    SUM = "sum"
    PROD = "prod"


OP_AND, OP_OR, OP_XOR, OP_MAX, OP_MIN, OP_SUM, OP_PROD = OP

OpName: TypeAlias = Literal[
    "and", "or", "xor", "max", "min", "sum", "prod",
    "AND", "OR", "XOR", "MAX", "MIN", "SUM", "PROD",
]  # fmt: skip

# The kinds of dtype for which an operation does not exist.
_EXCLUDED = {OP_AND: "fc", OP_OR: "fc", OP_XOR: "fc", OP_MAX: "c", OP_MIN: "c", OP_SUM: "", OP_PROD: ""}


def sync(team: Team | None = None) -> None:
    """Waits for the other PEs of `team`, by default the world, without completing pending work."""
    native_team(team).sync()


def broadcast(
    target: Array,
    source: Array,
    root: SupportsIndex,
    size: SupportsIndex | None = None,
    team: Team | None = None,
) -> None:
    """Copies the source of the team's PE `root` into every target, its own too."""
    with _checking(team, pyshmem.broadcast, root=0) as members:
        target, source = _operands(target, source)
        size = fitted(size, target.size, source.size)
    pyshmem.broadcast(target, source, root, size, members)


def collect(
    target: Array, source: Array, size: SupportsIndex | None = None, team: Team | None = None
) -> None:
    """Joins all sources, in PE order, at the front of every target. `size` may differ between PEs."""
    with _checking(team, pyshmem.collect) as members:
        target, source = _operands(target, source)
        size = fitted(source.size if size is None else size, target.size, source.size)
    pyshmem.collect(target, source, size, members)


def fcollect(
    target: Array, source: Array, size: SupportsIndex | None = None, team: Team | None = None
) -> None:
    """Joins `size` elements of each PE's source, in PE order, at the front of every target."""
    with _checking(team, pyshmem.fcollect) as members:
        target, source = _operands(target, source)
        size = fitted(source.size if size is None else size, target.size // members.n_pes(), source.size)
    pyshmem.fcollect(target, source, size, members)


def alltoall(
    target: Array, source: Array, size: SupportsIndex | None = None, team: Team | None = None
) -> None:
    """Copies block j of PE i's source to block i of PE j's target. A block has `size` elements."""
    with _checking(team, pyshmem.alltoall) as members:
        target, source = _operands(target, source)
        size = _block(size, target.size, source.size, members.n_pes())
    pyshmem.alltoall(target, source, size, members)


def alltoalls(
    target: Array,
    source: Array,
    tst: SupportsIndex = 1,
    sst: SupportsIndex = 1,
    size: SupportsIndex | None = None,
    team: Team | None = None,
) -> None:
    """Copies block j of PE i's source to block i of PE j's target, with strides.

    Only every `sst`th element of the source and every `tst`th of the target take part. A block has `size` of
    them.
    """
    with _checking(team, pyshmem.alltoalls) as members:
        target, source = _operands(target, source)
        size = _block(size, strided_count(target, tst), strided_count(source, sst), members.n_pes())
    pyshmem.alltoalls(target, source, tst, sst, size, members)


def reduce(
    target: Array,
    source: Array,
    op: OP | OpName = OP_SUM,
    size: SupportsIndex | None = None,
    team: Team | None = None,
) -> None:
    """Combines all sources, element by element, into every target."""
    with _checking(team, pyshmem.reduce) as members:
        op = choice(OP, op)
        target, source = _operands(target, source)
        size = fitted(size, target.size, source.size)
        if target.dtype.kind in _EXCLUDED[op]:
            raise UnsupportedError(f"{op}_reduce does not exist for dtype {target.dtype}")
    pyshmem.reduce(target, source, op.value, size, members)


def and_reduce(
    target: Array, source: Array, size: SupportsIndex | None = None, team: Team | None = None
) -> None:
    """Gives every PE the elementwise bitwise AND of all sources."""
    reduce(target, source, OP_AND, size, team)


def or_reduce(
    target: Array, source: Array, size: SupportsIndex | None = None, team: Team | None = None
) -> None:
    """Gives every PE the elementwise bitwise OR of all sources."""
    reduce(target, source, OP_OR, size, team)


def xor_reduce(
    target: Array, source: Array, size: SupportsIndex | None = None, team: Team | None = None
) -> None:
    """Gives every PE the elementwise bitwise XOR of all sources."""
    reduce(target, source, OP_XOR, size, team)


def max_reduce(
    target: Array, source: Array, size: SupportsIndex | None = None, team: Team | None = None
) -> None:
    """Gives every PE the elementwise maximum of all sources."""
    reduce(target, source, OP_MAX, size, team)


def min_reduce(
    target: Array, source: Array, size: SupportsIndex | None = None, team: Team | None = None
) -> None:
    """Gives every PE the elementwise minimum of all sources."""
    reduce(target, source, OP_MIN, size, team)


def sum_reduce(
    target: Array, source: Array, size: SupportsIndex | None = None, team: Team | None = None
) -> None:
    """Gives every PE the elementwise sum of all sources."""
    reduce(target, source, OP_SUM, size, team)


def prod_reduce(
    target: Array, source: Array, size: SupportsIndex | None = None, team: Team | None = None
) -> None:
    """Gives every PE the elementwise product of all sources."""
    reduce(target, source, OP_PROD, size, team)


@contextlib.contextmanager
def _checking(team: Team | None, call: Callable[..., None], **required: int) -> Iterator[pyshmem.Team]:
    """Surrounds the checks of the arguments for `call`, so that the team is not left waiting if they fail."""
    members = native_team(team)
    try:
        yield members
    except (TypeError, ValueError):
        # pyshmem tells the team of a call that it refuses, and fails the job unless all PEs made one.
        with contextlib.suppress(TypeError):
            call(None, None, team=members, **required)
        raise


def _operands(target: Array, source: Array) -> tuple[Array, Array]:
    target, source = pair(target, source)
    if target.dtype.char == "c":  # C's char, which is a number to OpenSHMEM and text to NumPy.
        return target.view(numpy.int8), source.view(numpy.int8)
    return target, source


def _block(size: SupportsIndex | None, target_room: int, source_room: int, n: int) -> int:
    if size is None and (count := min(target_room, source_room)) % n:
        raise OperandError(f"{count} elements cannot be shared evenly among {n} PEs")
    return fitted(size, target_room // n, source_room // n)
