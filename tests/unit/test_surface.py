"""The public interface only grows, and only on purpose. tests/jobs/compat holds shmem4py's."""

import importlib
import inspect

import pytest

from tests.docs import surface
from tests.support import ROOT

PROMISED = set((ROOT / "tests/data/surface.txt").read_text().splitlines())


def test_no_promise_is_broken():
    assert not PROMISED - set(surface.lines()), "programs may use these, so keep them working"


def test_nothing_is_public_by_accident():
    assert not set(surface.lines()) - PROMISED, "make these private, or add them to tests/data/surface.txt"
    others = "pyshmem.compat", "pyshmem.compat.shmem", "pyshmem.torch"
    assert surface.public_modules() == {*surface.MODULES, *surface.COMPILERS, *others}


@pytest.mark.parametrize("name", surface.COMPILERS)
def test_a_compilers_names_are_as_promised(name):
    compiler = name.removeprefix("pyshmem.")
    pytest.importorskip(compiler)
    promised = (ROOT / f"tests/data/surface_{compiler}.txt").read_text().splitlines()
    assert list(surface.lines([name])) == promised


@pytest.mark.parametrize("name", surface.MODULES)
def test_all_lists_every_public_name(name):
    module = importlib.import_module(name)
    public = {key for key, value in vars(module).items() if key[0] != "_" and not inspect.ismodule(value)}
    assert set(module.__all__) == public
