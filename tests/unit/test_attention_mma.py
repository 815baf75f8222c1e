"""Attention's kernels for Ampere and later compile, and fit every such GPU."""

import itertools
import re

import pytest

from pyshmem.ops._attention import mma
from tests.support import ROOT
from tests.support.nvrtc import compile_source

KERNELS = ROOT / "pyshmem/kernels"
LEAST_SHARED_BYTES = 99 << 10


def test_every_forward_variant_fits():
    for width, value_width, rows in itertools.product(range(8, 257, 8), range(8, 257, 8), (1, 64, 65)):
        assert (
            mma.forward_variant("float16", width, value_width, "Plain", rows).shared_bytes
            <= LEAST_SHARED_BYTES
        )


@pytest.mark.parametrize(
    ("file", "variant", "arch"),
    [
        ("attention_mma", mma.forward_variant("bfloat16", 128, 128, "Plain", 65), "sm_80"),
        ("attention_mma", mma.forward_variant("float16", 72, 256, "Capped", 1), "sm_89"),
        ("attention_backward", mma.backward_variant("bfloat16", 128, 128, "Plain", 163 << 10), "sm_80"),
        (
            "attention_backward",
            mma.backward_variant("float16", 192, 64, "Negated", LEAST_SHARED_BYTES),
            "sm_86",
        ),
    ],
)
def test_it_compiles_with_its_sums_in_registers(file, variant, arch):
    """The kernel asserts the size of its shared memory."""
    defines = (f"-D{define}" for define in variant.defines)
    log = compile_source((KERNELS / f"ops/{file}.cu").read_text(), f"-I{KERNELS}", *defines, arch=arch)
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", log))) < 128, log
