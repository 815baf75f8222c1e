"""Collectives and tensor operations as commands."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, cast

import numpy
from numpy.lib.array_utils import byte_bounds

from pyshmem import _core
from pyshmem._api import strided
from pyshmem._api.teams import TEAM_WORLD, Team, require_team
from pyshmem._base.observers import OPERATIONS, observed
from pyshmem._base.operands import address_of, on_gpu
from pyshmem._command_buffer.operands import Operands, check_writable, is_array, is_dense
from pyshmem._command_buffer.slots import Slot, is_sharded, leaves, part_of, substitute

Name: TypeAlias = Literal[
    "alltoall", "alltoalls", "and_reduce", "barrier_all", "broadcast", "collect", "fcollect", "max_reduce",
    "min_reduce", "or_reduce", "prod_reduce", "reduce", "reduce_scatter", "sum_exscan", "sum_inscan",
    "sum_reduce", "sync", "sync_all", "xor_reduce",
]  # fmt: skip

# Each name has the call, and a function that only checks its arguments.
DATA_COLLECTIVES: dict[str, tuple[Callable[..., None], Callable[..., object]]] = {
    **{name: (getattr(_core, name), getattr(_core.checks, name)) for name in _core.COLLECTIVES},
    "alltoalls": (strided.alltoalls, strided.check_alltoalls),
}
SYNC_COLLECTIVES = ("barrier_all", "sync_all", "sync")


def name_of(collective: Any) -> Name:
    name = getattr(collective, "__name__", collective)
    if not isinstance(name, str) or (name not in DATA_COLLECTIVES and name not in SYNC_COLLECTIVES):
        known = ", ".join([*DATA_COLLECTIVES, *SYNC_COLLECTIVES])
        raise ValueError(f"{collective!r} names no collective; there are {known}")
    return cast(Name, name)


def sync_team(name: str, /, team: Team | None = None) -> Team:
    if team is not None and name != "sync":
        raise TypeError(f"{name} takes no team")
    team = TEAM_WORLD if team is None else require_team(team)
    team._member()
    return team


def check_collective(name: str, args: tuple[Any, ...], keywords: dict[str, Any], team: Team) -> None:
    DATA_COLLECTIVES[name][1](*args, **keywords)


def team_among(args: tuple[Any, ...], keywords: dict[str, Any]) -> Team | None:
    """The team that a call's arguments name, or whose sharded arrays they hold."""
    given = substitute((*args, *keywords.values()))
    return next((a.team if is_sharded(a) else a for a in given if is_sharded(a) or isinstance(a, Team)), None)


def planned_call(
    operands: Operands, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Callable[..., object], tuple[Any, ...], dict[str, Any]]:
    """Runs an operation once into a scratch output, which checks, plans and compiles all that it needs."""
    from pyshmem.ops._sharding.operands import OperationCall  # here, to keep it out of `import pyshmem`

    if is_sharded(owner := getattr(function, "__self__", None)):
        function, args = function.__func__, (owner, *args)
    elif is_array(owner):  # so that it is checked like any operand
        function, args = getattr(type(owner), function.__name__), (owner, *args)
    named = {**{f"argument {index}": arg for index, arg in enumerate(args)}, **keywords}

    def checked() -> dict[str, Any]:
        if not callable(function) or keywords.get("out") is None:
            raise TypeError("call takes an operation and its `out=`, since a replay returns nothing")
        if _is_operation(function) and keywords.get("return_lse"):
            raise ValueError("a replay returns nothing, so call cannot take return_lse")
        taken = {name: _recorded_operand(operands, name, value) for name, value in named.items()}
        likes = list(substitute(taken).values())
        check_call(function, tuple(likes[: len(args)]), dict(zip(keywords, likes[len(args) :], strict=True)))
        return taken

    if _is_operation(function):
        # The other PEs learn if this one rejects the call.
        with OperationCall(function.__name__, **substitute(named)):
            named = checked()
    else:
        named = checked()
    args, keywords = tuple(named.values())[: len(args)], {name: named[name] for name in keywords}
    out = substitute(keywords["out"])
    trial = functools.partial(
        function, *substitute(args), **substitute(keywords) | {"out": _scratch_like(out)}
    )
    if _is_operation(function):
        trial()
        operands.used_by_ops.update(leaf._root for leaf in leaves(named) if isinstance(leaf, Slot))
    else:
        dry_run(trial)
    return function, args, keywords


@observed
def dry_run(trial: Callable[[], object]) -> None:
    """Runs `trial`, whose result is discarded, so that the checker does not count what it reads."""
    trial()


def check_call(function: Any, args: tuple[Any, ...], keywords: dict[str, Any], *rest: object) -> None:
    """Checks what a dry run cannot, because it depends on which array the output is."""
    outs = [part_of(out) for out in leaves(keywords["out"])]
    for out in outs:
        if not is_array(out):
            raise TypeError(f"out must be an array, not {type(out).__name__}")
        check_writable(out)
    if _is_operation(function):
        if type(keywords["out"]) is tuple:
            raise TypeError(f"{function.__name__} takes one array as out, not several")
        (out,) = outs
        inputs = (*args, *(value for name, value in keywords.items() if name != "out"))
        overlaps = functools.partial(numpy.may_share_memory, out)
        if any(part_of(x) is out or overlaps(part_of(x)) for x in inputs if is_array(x)):
            raise ValueError(f"out overlaps an input of {function.__name__}")


def _recorded_operand(operands: Operands, name: str, value: Any) -> Any:
    if is_array(value):
        return operands.any_array(value, f"operand '{name}'")
    if type(value) in (tuple, list):
        return tuple(_recorded_operand(operands, name, item) for item in value)
    return value


def _is_operation(function: Any) -> bool:
    return any(function is operation for operation in OPERATIONS.values())


def _scratch_like(out: Any) -> Any:
    """On the host the result has the same gaps, which an operation may reject. A GPU's capture finds that."""
    if type(out) is tuple:
        return tuple(map(_scratch_like, out))
    if is_sharded(out):
        return out.with_local(numpy.empty_like(out.local))
    if on_gpu(out) or is_dense(out):
        return numpy.empty_like(out)  # NumPy dispatches to CuPy for its arrays.
    low, high = byte_bounds(out)
    return numpy.ndarray(
        out.shape, out.dtype, numpy.empty(high - low, "u1"), address_of(out) - low, out.strides
    )
