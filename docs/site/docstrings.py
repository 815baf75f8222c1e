"""Tells Griffe, which reads sources without running them, what exists only once pyshmem is imported."""

import importlib
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import griffe

import pyshmem

# Calls return the other classes, whose constructors are private.
MADE_BY_USERS = {"CommandBuffer", "Ctx", "Dispatcher", "Event", "KeyRanges", "Lock", "QueuePair"}


def import_triton_calls() -> ModuleType:
    """Only signatures and docstrings are wanted, so a mock stands in for Triton, a large download."""
    sources = "".join(path.read_text() for path in Path(pyshmem.__file__).parent.glob("triton/*.py"))
    names = re.findall(r"^(?:from|import) (triton[\w.]*)", sources, re.M)
    sys.modules.update({name: mock.MagicMock(__version__="99.0") for name in names})
    return importlib.import_module("pyshmem.triton")


def described(call: object, parent: griffe.Module) -> griffe.Function:
    """Without annotations, which for Triton's values say nothing."""
    parameters = [
        griffe.Parameter(
            name,
            kind=griffe.ParameterKind[given.kind.name.lower()],
            default=None if given.default is given.empty else repr(given.default),
        )
        for name, given in inspect.signature(call).parameters.items()
        if not name.startswith("_")
    ]
    function = griffe.Function(call.__name__, parameters=griffe.Parameters(*parameters), parent=parent)
    function.docstring = griffe.Docstring(call.__doc__, parent=function)
    return function


class RunTimeNames(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        if cls.name not in MADE_BY_USERS and ".compat." not in cls.path:
            cls.members.pop("__init__", None)

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        if pkg.name != "pyshmem":
            return
        # Calls come first, then classes, and then constants.
        pkg.exports = sorted(pyshmem.__all__, key=lambda name: (name.isupper(), name[0].isupper(), name))
        for name in pyshmem.__all__:
            # A compiled call has its types in _core.pyi, and its docstring in the core.
            if inspect.isbuiltin(call := getattr(pyshmem, name)):
                stub = pkg["_core"][name]
                stub.docstring = griffe.Docstring(call.__doc__, parent=stub)

        # Many of Triton's calls are made by functions.
        triton = import_triton_calls()
        pkg["triton"].exports = sorted(triton.__all__, key=str.isupper)
        for name in triton.__all__:
            if getattr(call := getattr(triton, name), "__triton_builtin__", False):
                pkg["triton"].set_member(name, described(call, pkg["triton"]))
