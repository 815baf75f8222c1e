"""Every public call, class and method has a docstring and types, and is named in the manual."""

import ast
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

import pyshmem
from pyshmem import _core
from pyshmem.compat import rc
from tests.support import ROOT

PAGES = {
    "pyshmem": ["reference", "commands"],
    "pyshmem.ops": ["ops"],
    "pyshmem.moe": ["moe"],
    "pyshmem.qp": ["reference"],
    "pyshmem.external": ["vulkan"],
    "pyshmem.torch": ["pytorch", "training"],
    "pyshmem.triton": ["kernels"],
    "pyshmem.numba": ["kernels"],
    "pyshmem.compat": ["migrating"],
    "pyshmem.compat.shmem": ["migrating", "reference"],
}


def members(cls):
    """The methods and properties that pyshmem gives a class, as functions."""
    for base in cls.__mro__:
        if base.__module__.startswith("pyshmem"):
            for name, member in vars(base).items():
                if isinstance(member, property):
                    member = member.fget
                elif isinstance(member, functools.cached_property):
                    member = member.func
                elif isinstance(member, staticmethod | classmethod):
                    member = member.__func__
                if callable(member) and not name.startswith("_"):
                    yield name, member


@pytest.fixture(params=PAGES)
def module(request, monkeypatch):
    monkeypatch.setitem(vars(rc), "initialize", False)  # or importing compat's shmem would start a job
    if (library := request.param.removeprefix("pyshmem.")) in ("torch", "triton", "numba"):
        pytest.importorskip(library)
    return importlib.import_module(request.param)


@pytest.fixture
def public(module):
    """The module's calls and classes, and the classes' members, by dotted name."""
    names = getattr(module, "__all__", None) or [name for name in vars(module) if not name.startswith("_")]
    found = {}
    for name in names:
        thing = getattr(module, name)
        if inspect.isclass(thing):
            found |= {name: thing} | {f"{name}.{key}": member for key, member in members(thing)}
        elif inspect.isroutine(thing):
            found[name] = thing
    assert found
    return found


@functools.cache
def stubs():
    """The functions that _core.pyi declares."""
    tree = ast.parse(Path(_core.__file__).with_name("_core.pyi").read_text())
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    functions = {}
    exec("from __future__ import annotations\n" + ast.unparse(tree), functions)
    return functions


def has_docstring(thing):
    # A dataclass or a named tuple without one is given its signature.
    return bool(thing.__doc__) and not thing.__doc__.startswith(f"{thing.__name__}(")


def has_types(thing):
    if inspect.isclass(thing):
        ours = getattr(thing.__init__, "__module__", "").startswith("pyshmem")
        return not ours or has_types(thing.__init__)
    signature = inspect.signature(stubs()[thing.__name__] if inspect.isbuiltin(thing) else thing)
    untyped = {name for name, p in signature.parameters.items() if p.annotation is p.empty}
    returns = signature.return_annotation is not signature.empty or thing.__name__ == "__init__"
    return returns and untyped <= {"self", "cls"}


def test_each_has_a_docstring(public):
    assert [name for name, thing in public.items() if not has_docstring(thing)] == []


def test_each_has_types(public):
    assert [name for name, thing in public.items() if not has_types(thing)] == []


def test_each_is_named_in_the_manual(module, public):
    text = "".join((ROOT / f"docs/{page}.md").read_text() for page in PAGES[module.__name__])
    in_code = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]*`", text, re.S))))
    assert [name for name in public if name.rpartition(".")[2] not in in_code] == []


def test_the_stubs_have_the_compiled_calls_parameters():
    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    compiled = {name: call for name, call in vars(pyshmem).items() if inspect.isbuiltin(call)}
    assert {"put", "atomic_fetch_add", "sum_reduce"} <= compiled.keys()
    assert {name: parameters(stubs()[name]) for name in compiled} == {
        name: parameters(call) for name, call in compiled.items()
    }
