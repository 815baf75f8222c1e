"""Keeps a parallel loop's loads behind its waits.

Numba assumes that nothing else writes an array while such a loop reads it. It moves loads out of the loop,
and tells LLVM that no call can change the arrays. Neither has a hook, so two of its functions are wrapped.
Loops that surely do not communicate are compiled as before.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from numba import types
from numba.parfors import parfor_lowering
from numba.parfors.parfor import Parfor

from pyshmem.numba._host_api import SYMBOL_PREFIX
from pyshmem.numba._lowering import Type

Arguments = dict[str, Any]
_SILENT_PACKAGES = {"numba", "numpy", *sys.stdlib_module_names}
# A function pointer may lead anywhere, and so may the operators and attributes of a user's class.
_OPAQUE = (types.FunctionType, types.ExternalFunctionPointer, types.ClassInstanceType, types.StructRef)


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
    if _may_communicate(given["loop_body"], given["typemap"]):
        given["parfor_params"] = []


def _allow_aliases(given: Arguments) -> None:
    given["has_aliases"] |= _may_communicate(given["parfor"].loop_body, given["typemap"])


def _may_communicate(blocks: Mapping[int, Any], typemap: Mapping[str, Type]) -> bool:
    return any(map(_may_lead_to_a_call, {typemap.get(name) for name in _variables(blocks)}))


def _may_lead_to_a_call(given: Type) -> bool:
    if isinstance(given, types.Dispatcher):
        libraries = (compiled.library for compiled in given.dispatcher.overloads.values())
        functions = (each for library in libraries for each in library._get_module_for_linking().functions)
        return any(function.name.startswith(SYMBOL_PREFIX) for function in functions)
    if isinstance(given, types.Function | types.BoundFunction):
        # Numba keeps no code for an overload, so any that is not its own counts, as our calls do.
        templates = given.templates if isinstance(given, types.Function) else [given.template]
        sources = [given.typing_key, *(getattr(each, "_overload_func", each) for each in templates)]
        modules = (getattr(source, "__module__", None) or "numba" for source in sources)
        return any(module.partition(".")[0] not in _SILENT_PACKAGES for module in modules)
    return isinstance(given, _OPAQUE)


def _variables(blocks: Mapping[int, Any]) -> Iterator[str]:
    for block in blocks.values():
        for statement in block.body:
            if isinstance(statement, Parfor):
                yield from _variables(statement.loop_body)
            else:
                yield from (variable.name for variable in statement.list_vars())
