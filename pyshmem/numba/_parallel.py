"""Keeps a parallel loop's loads behind its waits.

Numba assumes that nothing else writes an array while such a loop reads it. It moves loads out of the loop
and past it, fuses it with the next, and tells LLVM that no call can change the arrays. None of that has a
hook, so its functions are wrapped. Loops that surely neither communicate nor wait are left alone.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from numba import types
from numba.parfors import parfor, parfor_lowering
from numba.parfors.parfor import Parfor

from pyshmem.numba._host_api import SYMBOL_PREFIX, HostApi
from pyshmem.numba._lowering import Type
from pyshmem.numba._wait_loops import has_wait_loop

Arguments = dict[str, Any]
Original = Callable[..., Any]
_SILENT_PACKAGES = {"numba", "numpy", *sys.stdlib_module_names}
_POINTERS = (types.FunctionType, types.ExternalFunctionPointer)  # They may lead anywhere.
_CLASSES = (types.ClassInstanceType, types.StructRef)  # So may their operators and attributes.


def register() -> None:
    _wrap(parfor_lowering, "hoist", _keep_loads)
    _wrap(parfor_lowering, "_create_gufunc_for_parfor_body", _allow_aliases)
    _wrap(parfor, "maximize_fusion", _keep_order)
    _wrap(parfor, "try_fuse", _keep_apart)


def _wrap(module: ModuleType, name: str, instead: Callable[[Original, Arguments], Any]) -> None:
    original = getattr(module, name)
    signature = inspect.signature(original)

    def wrapper(*args: Any, **keywords: Any) -> Any:
        return instead(original, signature.bind(*args, **keywords).arguments)

    setattr(module, name, wrapper)


def _keep_loads(hoist: Original, given: Arguments) -> Any:
    """Numba moves only what depends on nothing but the loop's parameters."""
    if _may_communicate(given["loop_body"], given["typemap"]):
        given["parfor_params"] = []
    return hoist(**given)


def _allow_aliases(create: Original, given: Arguments) -> Any:
    given["has_aliases"] |= _may_communicate(given["parfor"].loop_body, given["typemap"])
    return create(**given)


def _keep_order(reorder: Original, given: Arguments) -> None:
    loops = (each for block in given["blocks"].values() for each in block.find_insts(Parfor))
    if not any(_may_communicate(loop.loop_body, given["typemap"]) for loop in loops):
        reorder(**given)


def _keep_apart(fuse: Original, given: Arguments) -> Any:
    first, second = given["parfor1"], given["parfor2"]
    if any(_may_communicate(loop.loop_body, given["typemap"]) for loop in (first, second)):
        return None, parfor.FusionReport(first.id, second.id, "- fusion failed: a loop may communicate")
    return fuse(**given)


def _may_communicate(blocks: Mapping[int, Any], typemap: Mapping[str, Type]) -> bool:
    used = {typemap.get(name) for name in _variables(blocks)}
    return (
        any(isinstance(each, _POINTERS) for each in used)
        or (HostApi.in_use and any(map(_may_lead_to_a_call, used)))
        or has_wait_loop(blocks, typemap)
    )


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
    return isinstance(given, _CLASSES)


def _variables(blocks: Mapping[int, Any]) -> Iterator[str]:
    for block in blocks.values():
        for statement in block.body:
            if isinstance(statement, Parfor):
                yield from _variables(statement.loop_body)
            else:
                yield from (variable.name for variable in statement.list_vars())
