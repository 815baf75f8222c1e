"""The core's folders include only those below them. `.importlinter` holds the Python package to the same."""

import re

from tests.support import ROOT

CSRC = ROOT / "csrc"
BOTTOM_UP = [
    "common",
    "ops",
    "failure",
    "trace",
    "cuda",
    "memory",
    "engine",
    "transport",
    "rma",
    "collectives",
    "messages",
    "runtime",
    "bindings",
]


def test_every_folder_has_a_layer():
    assert {path.name for path in CSRC.iterdir()} == set(BOTTOM_UP)


def test_includes_go_down():
    included = [
        (path.relative_to(CSRC), name)
        for path in CSRC.rglob("*.*")
        for name in re.findall(r'^#include "(.+?)"', path.read_text(), re.MULTILINE)
    ]
    assert not [(user, name) for user, name in included if ".." in name]
    across = [(user, name.split("/")[1]) for user, name in included if name.startswith("csrc/")]
    assert len(across) > 50
    assert not [
        (user, used) for user, used in across if BOTTOM_UP.index(user.parts[0]) < BOTTOM_UP.index(used)
    ]
