"""Keeps a parallel loop's loads behind its waits.

Numba assumes that nothing else writes an array while such a loop reads it. It moves loads out of the loop,
and tells LLVM that no call can change the arrays. Neither has a hook, so two of its functions are wrapped.
Loops that do not communicate are compiled as before.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from numba import types
from numba.parfors import parfor_lowering
from numba.parfors.parfor import Parfor

from pyshmem.numba._host_api import SYMBOL_PREFIX
from pyshmem.numba._lowering import Type

Arguments = dict[str, Any]
_calls: set[Type] = set()


def add_call(function: Type) -> None:
    _calls.add(function)


def register() -> None:
    _edit_arguments("hoist", _keep_loads)
    _edit_arguments("_create_gufunc_for_parfor_body", _allow_aliases)


def _edit_arguments(name: str, edit: Callable[[Arguments], None]) -> None:
    original = getattr(parfor_lowering, name)
    signature = inspect.signature(original)

    def wrapper(*args: Any, **keywords: Any) -> Any:
        arguments = signature.bind(*args, **keywords).arguments
        edit(arguments)
        return original(**arguments)

    setattr(parfor_lowering, name, wrapper)


def _keep_loads(given: Arguments) -> None:
    """Numba moves only what depends on nothing but the loop's parameters."""
    if _communicates(given["loop_body"], given["typemap"]):
        given["parfor_params"] = []


def _allow_aliases(given: Arguments) -> None:
    given["has_aliases"] |= _communicates(given["parfor"].loop_body, given["typemap"])


def _communicates(blocks: Mapping[int, Any], typemap: Mapping[str, Type]) -> bool:
    callees = [typemap.get(name) for name in _callees(blocks)]
    return not _calls.isdisjoint(callees) or any(
        function.name.startswith(SYMBOL_PREFIX)
        for callee in callees
        if isinstance(callee, types.Dispatcher)
        for compiled in callee.dispatcher.overloads.values()
        for function in compiled.library._get_module_for_linking().functions
    )


def _callees(blocks: Mapping[int, Any]) -> Iterator[str]:
    for block in blocks.values():
        yield from (call.func.name for call in block.find_exprs("call"))
        for nested in block.find_insts(Parfor):
            yield from _callees(nested.loop_body)
