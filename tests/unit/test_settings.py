import re

import pytest

from pyshmem._base import settings
from tests.support import ROOT


def test_a_trace_is_a_file_and_no_switch(monkeypatch):
    for value, file in {
        "": "",
        " ": "",
        "0": "",
        "false": "",
        " Off\r": "",
        "a b.json": "a b.json",
        "./1": "./1",
    }.items():
        monkeypatch.setenv("PYSHMEM_TRACE", value)
        assert settings.read(None, None).trace == file
    for value in ("1", "True"):
        monkeypatch.setenv("PYSHMEM_TRACE", value)
        with pytest.raises(ValueError, match="must name a file"):
            settings.read(None, None)


@pytest.mark.parametrize(
    ("value", "on"), [("1", True), ("TRUE", True), ("yes ", True), ("no", False), ("", False)]
)
def test_a_switch_takes_the_usual_words(value, on, monkeypatch):
    monkeypatch.setenv("PYSHMEM_CHECK", value)
    assert settings.read(None, None).check is on


def test_no_documented_variable_is_taken_for_a_misspelling(monkeypatch):
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    macros = (ROOT / "pyshmem/include/pyshmem/host.h").read_text()
    for variable in re.findall(r"PYSHMEM_[A-Z_]*[A-Z]", manual):
        if variable not in macros:
            monkeypatch.setenv(variable, "1")
    assert list(settings.misspellings()) == []
