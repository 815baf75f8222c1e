"""Every public call, class and method has a docstring of its own and types, and is named in the manual."""

import ast
import collections
import functools
import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest

import pyshmem
from pyshmem import _core
from pyshmem._base import settings, types
from pyshmem._command_buffer import advice, collectives
from pyshmem.compat import rc
from tests.docs import surface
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


def summary(thing):
    """The docstring's first paragraph, which is all that a list of calls or a tooltip shows."""
    return " ".join(inspect.getdoc(thing).partition("\n\n")[0].split())


def says_what_it_does(text):
    """Whether the first sentence has words of its own, and does not send the reader to another call."""
    sentence = re.split(r"\.(?: |$)", re.sub(r"`+[^`]+`+", "@", text))[0]
    refers = re.search(
        r"^(as|like|see|the same|an? (@|put|get|quiet|reduce|alltoall))(?!\w)|\b(as|like) @", sentence, re.I
    )
    return not refers and len(re.findall("[A-Za-z]+", sentence)) >= 2 + sentence.startswith("@") * 6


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


def test_each_docstring_describes_its_own_call(public):
    assert {
        name: summary(thing) for name, thing in public.items() if not says_what_it_does(summary(thing))
    } == {}


@pytest.mark.parametrize(
    "text",
    ["As put, but later.", "`pyshmem.get`.", "Posts a read, as `put_nbi` does.", "A reduce with op='sum'."],
)
def test_a_reference_is_no_description(text):
    assert not says_what_it_does(text)


def test_no_two_calls_share_a_description(public):
    things = collections.defaultdict(dict)
    for name, thing in public.items():
        things[summary(thing)][thing] = name  # A call may have two names.
    assert [list(names.values()) for names in things.values() if len(names) > 1] == []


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


def test_no_parameter_refuses_numpy_numbers_or_takes_any_name(public):
    loose = []
    for name, thing in public.items():
        if inspect.isclass(thing):
            if name not in surface.MADE_BY_USERS:
                continue
            thing = thing.__init__
        signature = inspect.signature(stubs()[thing.__name__] if inspect.isbuiltin(thing) else thing)
        for key, parameter in signature.parameters.items():
            annotation = parameter.annotation
            text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
            if re.fullmatch(r"(int|float|str|.*\[int\])( \| None)?", text) and (text, key) != ("str", "name"):
                loose.append(f"{name}({key}: {text})")
    assert loose == []


@pytest.mark.parametrize(
    ("alias", "accepted"),
    [
        (types.Transport, settings.TRANSPORTS),
        (advice.Hint, advice._HINTS),
        (collectives.Name, [*collectives.DATA_COLLECTIVES, *collectives.SYNC_COLLECTIVES]),
    ],
    ids=["transports", "hints", "collectives"],
)
def test_a_literal_lists_what_the_call_accepts(alias, accepted):
    assert set(typing.get_args(alias)) == set(accepted)
