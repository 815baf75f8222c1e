"""Kernels compile without warnings, and misuse of the device interface does not. No GPU is needed."""

import re
import shutil

import pytest

from pyshmem._base import jit
from tests.support import ROOT, with_whole
from tests.support.nvrtc import compile_source, compile_to_ptx

OURS = ROOT / "pyshmem/kernels"
# These need definitions, with which the tests of their operations compile them.
TEMPLATES = {
    OURS / f"ops/{name}.cu"
    for name in (
        *("attention_hopper", "attention_mma", "attention_backward_hopper", "attention_backward_mma"),
        *("attention_blend", "conv_mma", "linear", "norm"),
    )
}
FILES = with_whole(sorted({*OURS.rglob("*.cu")} - TEMPLATES), sorted(ROOT.glob("tests/spmd/kernels/*.cu")))


@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(ROOT)))
def test_compiles(file):
    options = [f"-I{OURS}"] if file.is_relative_to(OURS) else []
    assert "Compiling entry function" in compile_source(file.read_text(), *options)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_steps_on_direct_leave_out_the_queue_pairs(arch):
    log = compile_source((OURS / "shmem/steps.cu").read_text(), "-DDIRECT", arch=arch)
    assert "entry function 'steps'" in log and "queue_" not in log and "complete_rings" not in log, log


def first_fence_or_effect(ptx, kernel):
    """A kernel's first fence of system scope, or else whatever another GPU could see before one."""
    body = ptx.partition(f".entry {kernel}(")[2].partition("\n}")[0]
    return re.search(r"membar\.sys|fence\.\w+\.sys|\b(st|atom|red)\.(?!local|param)|\bcall", body)[0]


def test_a_hosts_signal_or_atomic_first_releases_earlier_kernels_stores():
    """One GPU cannot show that this fence is missing."""
    ptx = compile_to_ptx((OURS / "shmem/words.cu").read_text())
    for name in ("word_atomic", "word_signal"):
        assert first_fence_or_effect(ptx, name).endswith(".sys"), name


def test_a_first_step_releases_earlier_kernels_stores_to_other_gpus():
    """The kernel is inlined with one known step, so that only what it would execute is left in the PTX."""
    source = (OURS / "shmem/steps.cu").read_text()
    source, found = re.subn(r'extern "C" __global__ void \S+', "__device__ __forceinline__ void", source)
    assert found == 1
    source = source.replace("__grid_constant__", "").replace("Step steps[16];", "Step steps[1];")
    for scope in ("Gpu", "System"):
        source += f"""
            extern "C" __global__ void fill_{scope}(DeviceHandle handle, char* target) {{
              handle.fence_scope = FenceScope::{scope};
              steps(handle, {{{{{{Action::Fill, 0, target, nullptr, 4}}}}}});
            }}"""
    ptx = compile_to_ptx(f"#define DIRECT\n{source}")
    assert first_fence_or_effect(ptx, "fill_System").endswith(".sys")
    assert first_fence_or_effect(ptx, "fill_Gpu") == "st."


@pytest.mark.parametrize(
    ("element", "call", "message"),
    [
        ("float", "atomic_xor(p, 1, 0)", "bitwise atomics take integers"),
        ("double", "atomic_fetch_and(p, 1, 0)", "bitwise atomics take integers"),
        ("short", "atomic_add(p, 1, 0)", "atomics and waits take 32- and 64-bit numbers"),
        ("char", "wait_until(p, pyshmem::Cmp::Eq, 1)", "atomics and waits take 32- and 64-bit numbers"),
        ("int", "signal(p, 1, pyshmem::Signal::Set, 0)", "a signal is an unsigned 64-bit integer"),
        ("float3", "p(p, {}, 0)", "elements have 1, 2, 4, 8 or 16 bytes"),
    ],
)
def test_misuse_is_explained(element, call, message):
    source = f"#include <pyshmem/device.cuh>\n__global__ void f(pyshmem::Ctx c, {element}* p) {{ c.{call}; }}"
    with pytest.raises(AssertionError, match=f'static assertion failed with "{message}"'):
        compile_source(source)


def test_options_change_with_every_header(tmp_path, monkeypatch):
    for name in ("_INCLUDE", "_SOURCES"):
        monkeypatch.setattr(jit, name, shutil.copytree(getattr(jit, name), tmp_path / name))
    monkeypatch.setattr(jit, "headers_digest", jit.headers_digest.__wrapped__)
    uncached = jit.kernel_options
    headers = [file for file in tmp_path.rglob("*.*") if file.suffix != ".cu"]
    seen = {uncached(), uncached()}
    for header in headers:
        header.write_text(header.read_text() + "\n")
        seen.add(uncached())
    assert headers and len(seen) == 1 + len(headers)
