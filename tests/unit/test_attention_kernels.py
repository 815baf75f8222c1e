"""Attention's kernels for the tensor cores compile well, and Ampere's fit every such GPU."""

import itertools
import re

import pytest

from pyshmem.ops._attention import backward, hopper, mma
from pyshmem.ops._attention.launch import HOPPER_ARCH, defines_of
from tests.support import ROOT
from tests.support.nvrtc import compile_source

KERNELS = ROOT / "pyshmem/kernels"
LEAST_SHARED_BYTES = 99 << 10


def test_every_forward_variant_fits():
    for width, value_width, rows in itertools.product(range(8, 257, 8), range(8, 257, 8), (1, 64, 65)):
        assert (
            mma.choose_variant("float16", width, value_width, "Plain", rows).shared_bytes
            <= LEAST_SHARED_BYTES
        )


@pytest.mark.parametrize(
    ("file", "variant", "arch"),
    [
        ("attention_mma", mma.choose_variant("bfloat16", 128, 128, "Plain", 65), "sm_80"),
        ("attention_mma", mma.choose_variant("float16", 72, 256, "Capped", 1), "sm_89"),
        ("attention_backward_mma", backward.mma_variant("bfloat16", 128, 128, "Plain", 163 << 10), "sm_80"),
        (
            "attention_backward_mma",
            backward.mma_variant("float16", 192, 64, "Negated", LEAST_SHARED_BYTES),
            "sm_86",
        ),
    ],
)
def test_it_compiles_with_its_sums_in_registers(file, variant, arch):
    assert stack_bytes(compiled(file, variant, arch)) < 128


@pytest.mark.parametrize(
    ("file", "variant"),
    [
        ("attention_hopper", hopper.choose_variant("float16", 64, 64, False)),
        ("attention_hopper", hopper.choose_variant("bfloat16", 128, 128, False)),
        ("attention_hopper", hopper.choose_variant("bfloat16", 192, 128, True)),
        ("attention_hopper", hopper.choose_variant("float16", 256, 256, False)),
        ("attention_backward_hopper", backward.hopper_variant("bfloat16", 128, 128, "Plain")),
        ("attention_backward_hopper", backward.hopper_variant("float16", 40, 64, "Capped")),
    ],
)
def test_hoppers_products_are_not_serialized(file, variant):
    log = compiled(file, variant, HOPPER_ARCH)
    most_spilt = 64 if "Capped" in variant else 32  # A softcap's derivative takes more registers.
    assert "Performance Loss" not in log and stack_bytes(log) <= most_spilt, log


def test_blending_compiles():
    source = (KERNELS / "ops/attention_blend.cu").read_text()
    assert stack_bytes(compile_source(source, f"-I{KERNELS}", "-DELEMENT=BFloat16", arch="sm_80")) == 0


def compiled(file, variant, arch):
    """The kernel asserts the size of its shared memory."""
    defines = (f"-D{define}" for define in defines_of(variant._asdict()))
    return compile_source((KERNELS / f"ops/{file}.cu").read_text(), f"-I{KERNELS}", *defines, arch=arch)


def stack_bytes(log):
    return max(map(int, re.findall(r"(\d+) bytes stack frame", log)))
