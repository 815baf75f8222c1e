"""What libmlx5 wrote and accepted. The file's `meta` explains each field."""

import json

import pytest

from tests.support import ROOT


def _convert(fields):
    """Turns hexadecimal into bytes and numbers."""

    def value(name, text):
        if name.endswith("_hex") and " " not in text:  # `meta` has prose under the same names.
            return bytes.fromhex(text)
        return int(text, 16) if isinstance(text, str) and text.startswith("0x") else text

    return {name.removesuffix("_hex"): value(name, text) for name, text in fields.items()}


GOLDEN = json.loads((ROOT / "tests/data/mlx5_golden.json").read_text(), object_hook=_convert)
WQES = {vector["name"]: vector for vector in GOLDEN["wqe"]}
CQES = {vector["name"]: vector for vector in GOLDEN["cqe"]}


def each(vectors):
    return pytest.mark.parametrize("vector", vectors.values(), ids=vectors.keys())
