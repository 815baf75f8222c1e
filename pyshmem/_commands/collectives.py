"""Collectives and tensor operations as commands."""

import functools
from collections.abc import Callable
from typing import Any

import numpy

from .. import _core, _strided
from .._teams import TEAM_WORLD, Team, require_team
from .operands import Operands, check_writable, is_array
from .slots import is_sharded, part_of, substitute

_REDUCTIONS = [f"{op}_reduce" for op in ("sum", "prod", "min", "max", "and", "or", "xor")]
_COMPILED = ["broadcast", "collect", "fcollect", "alltoall", "reduce", "reduce_scatter", *_REDUCTIONS]
# Each with its twin that only checks the arguments.
MOVING: dict[str, tuple[Callable[..., None], Callable[..., object]]] = {
    **{name: (getattr(_core, name), getattr(_core.checks, name)) for name in _COMPILED},
    "alltoalls": (_strided.alltoalls, _strided.check_alltoalls),
}
MEETING = ("barrier_all", "sync_all", "sync")


def name_of(collective: Any) -> str:
    name = getattr(collective, "__name__", collective)
    if not isinstance(name, str) or (name not in MOVING and name not in MEETING):
        raise ValueError(f"{collective!r} is no collective; there are {', '.join([*MOVING, *MEETING])}")
    return name


def meeting_team(name: str, /, team: Team | None = None) -> Team:
    if team is not None and name != "sync":
        raise TypeError(f"{name} takes no team")
    team = TEAM_WORLD if team is None else require_team(team)
    team._member()
    return team


def with_operands(
    operands: Operands, /, target: Any, source: Any, *args: Any, **keywords: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    target = operands.array(target, "target")
    return (target, operands.source(source, target), *args), keywords


def check_collective(name: str, args: tuple[Any, ...], keywords: dict[str, Any], team: Team) -> None:
    MOVING[name][1](*args, **keywords)


def team_among(args: tuple[Any, ...], keywords: dict[str, Any]) -> Team | None:
    """The team that a call's arguments name, or whose sharded arrays they hold."""
    given = substitute((*args, *keywords.values()))
    return next((a.team if is_sharded(a) else a for a in given if is_sharded(a) or isinstance(a, Team)), None)


def rehearsed(
    operands: Operands, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Callable[..., object], tuple[Any, ...], dict[str, Any]]:
    """Runs an operation once into a spare output, which checks, plans and compiles all that it needs."""
    from ..ops._operands import collective  # That package imports this one's parent.

    if is_sharded(owner := getattr(function, "__self__", None)):
        function, args = function.__func__, (owner, *args)
    named = {**{f"argument {index}": arg for index, arg in enumerate(args)}, **keywords}
    is_ours = getattr(function, "__module__", "").startswith("pyshmem.ops")

    def checked() -> dict[str, Any]:
        if not callable(function) or keywords.get("out") is None:
            raise TypeError("call takes an operation and its `out=`, since a replay returns nothing")
        taken = {name: _frozen(operands, name, value) for name, value in named.items()}
        likes = list(substitute(taken).values())
        check_call(function, tuple(likes[: len(args)]), dict(zip(keywords, likes[len(args) :], strict=True)))
        return taken

    if is_ours:
        with collective(function.__name__, **substitute(named)):  # The others hear if this PE refuses.
            named = checked()
    else:
        named = checked()
    args, keywords = tuple(named.values())[: len(args)], {name: named[name] for name in keywords}
    out = substitute(keywords["out"])
    spare = numpy.empty_like(part_of(out))  # CuPy's arrays answer for themselves.
    function(
        *substitute(args),
        **substitute(keywords) | {"out": out.with_local(spare) if is_sharded(out) else spare},
    )
    return function, args, keywords


def check_call(function: Any, args: tuple[Any, ...], keywords: dict[str, Any], *rest: object) -> None:
    """What a rehearsal cannot find, because it depends on which array the output is."""
    out = part_of(keywords["out"])
    check_writable(out)
    if getattr(function, "__module__", "").startswith("pyshmem.ops"):
        inputs = (*args, *(value for name, value in keywords.items() if name != "out"))
        overlaps = functools.partial(numpy.may_share_memory, out)
        if any(part_of(x) is out or overlaps(part_of(x)) for x in inputs if is_array(x)):
            raise ValueError(f"out overlaps an input of {function.__name__}")


def _frozen(operands: Operands, name: str, value: Any) -> Any:
    if is_array(value):
        return operands.any_array(value, f"operand '{name}'")
    return tuple(value) if isinstance(value, list) else value
