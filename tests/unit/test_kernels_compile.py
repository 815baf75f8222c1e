"""Kernels compile without warnings, and misuse of the device interface does not. No GPU is needed."""

import re
import shutil

import pytest

from pyshmem import _kernels
from tests.nvrtc import compile_source
from tests.support import ROOT

OURS = ROOT / "pyshmem/kernels"
# These need definitions, with which the tests of their operations compile them.
TEMPLATES = {OURS / f"{name}.cu" for name in ("attention_hopper", "conv_mma", "linear", "norm")}
FILES = {*OURS.glob("*.cu"), *ROOT.glob("tests/spmd/kernels/*.cu"), ROOT / "benchmarks/queue_pair.cu"}

RING = """
#include <pyshmem/device.cuh>
extern "C" __global__ void ring(pyshmem::Ctx ctx, float* dst, const float* src, long n,
                                unsigned long long* ready) {
  int right = (ctx.my_pe() + 1) % ctx.n_pes();
  ctx.put_signal<pyshmem::Block>(dst, src, n, ready, 1, pyshmem::Signal::Add, right);
  ctx.wait_until(ready, pyshmem::Cmp::Ge, 1ull);
}
"""


@pytest.mark.parametrize("file", sorted(FILES - TEMPLATES), ids=lambda file: str(file.relative_to(ROOT)))
def test_compiles(file):
    options = [f"-I{OURS}"] if file.parent == OURS else []
    assert "Compiling entry function" in compile_source(file.read_text(), *options)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_steps_on_direct_need_no_stack(arch):
    assert "steps\nptxas         .     0 bytes stack frame" in compile_source(
        (OURS / "steps.cu").read_text(), "-DDIRECT", arch=arch
    )


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_100"])
def test_ring_example_can_run_in_a_full_block(arch):
    (registers,) = re.findall(r"Used (\d+) registers", compile_source(RING, arch=arch))
    assert int(registers) <= 65536 // 1024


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
        monkeypatch.setattr(_kernels, name, shutil.copytree(getattr(_kernels, name), tmp_path / name))
    monkeypatch.setattr(_kernels, "headers_digest", _kernels.headers_digest.__wrapped__)
    uncached = _kernels.kernel_options
    headers = [file for file in tmp_path.rglob("*.*") if file.suffix != ".cu"]
    seen = {uncached(), uncached()}
    for header in headers:
        header.write_text(header.read_text() + "\n")
        seen.add(uncached())
    assert headers and len(seen) == 1 + len(headers)
