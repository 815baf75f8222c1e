"""What the device header costs the kernel that includes it, by the compiler's own report."""

import re

import pytest

from pyshmem import kernel_options
from tests.support import ROOT, whole, with_whole
from tests.support.nvrtc import compile_source

FULL_BLOCK = 65536 // 1024  # the registers that each of 1,024 threads can have
ARCHS = ["sm_75", "sm_80", "sm_90", "sm_100"]
OPTIONS = {"plain": (), "observed": ("-DPYSHMEM_CHECK", "-DPYSHMEM_TRACE")}
# All the calls take 15 s to compile, so most cases get the README's kernel alone.
QUICK = [("sm_90", "all", "plain"), *((arch, "ring", form) for arch in ARCHS for form in OPTIONS)]
MORE = [("sm_90", "all", "observed"), *((arch, "all", "plain") for arch in ARCHS)]

CALLS = {
    "words": "c.p(a + i, c.g(b + i, pe) + 1, pe)",
    "thread": "c.put(a + i, b + i, n, pe); c.get(b + i, a + i, n, pe)",
    "rows": "for (long k = i / 32; k < n; k += gridDim.x) c.put_nbi<Warp>(a + k * n, b + k * n, n, k % pe)",
    "ring": "c.put_signal<Block>(a, b, n, s, 1, Signal::Add, pe); c.wait_until(s, Cmp::Ge, 1)",
    "steps": """for (int k = 1; k < n; ++k) {
        a[i] += b[i];
        c.put_signal<Block>(b, a, n, s, k, Signal::Set, pe);
        if (!c.wait_until<Block>(s, Cmp::Ge, k)) return;
    }""",
    "atomics": """c.atomic_add(a + i, b[i], pe);
        s[i] = c.atomic_compare_swap(s, c.atomic_fetch_max(s, i, pe), 2, pe)""",
    "ordering": """c.p(a + i, 1, pe); c.fence<Warp>(); c.signal(s, 1, Signal::Add, pe);
        c.quiet(); c.barrier_all<Block>()""",
    "moves": "c.broadcast(a, b, n, pe); c.fcollect(b, a, n); c.alltoall(a, b, n)",
    "sums": "a[i] *= 2; c.reduce(b, a, n); c.reduce((double*)a, (double*)b, n); b[i] /= n",
    "bytes": "c.reduce((signed char*)a, (signed char*)b, n, Reduce(pe))",
    "queue_pair": "q.put_nbi(a + i, b + i, n); q.fence(); s[i] = q.atomic_fetch(s, Atomic(pe), 1); q.quiet()",
}

PRODUCT = """
#define ELEMENT BFloat16
#include <pyshmem/device.cuh>
#include <common/wgmma.cuh>
extern "C" __global__ void product(pyshmem::Ctx c, float* out, unsigned long long* done, int depth, int n) {
  extern __shared__ char shared[];
  const Operand tile(__cvta_generic_to_shared(shared));
  for (int t = 0; t < n; ++t) {
    float sums[64];
    for (int k = 0; k < depth; ++k) {
      begin_product();
      multiply_transposed<1>(sums, tile.at(64 * k), tile.at(4096 + 64 * k), k);
      commit_product();
      await_product<1>(sums);
    }
    await_product<0>(sums);
    for (int i = 0; i < 64; ++i) out[threadIdx.x + 128 * i] = sums[i];
    c.put_signal<pyshmem::Block>(out + 8192, out, 8192, done, 1, pyshmem::Signal::Add, 1);
    c.atomic_max(out, c.g(out, 1), 1);
  }
  c.reduce(out, out, 8192);
  c.broadcast(out, out, 8192, 0);
  c.barrier_all<pyshmem::Block>();
}
"""


def registers(source, *options, arch="sm_90"):
    log = compile_source(source, *options, arch=arch)
    return {name: int(used) for name, used in re.findall(r"entry function '(\w+)'.*?Used (\d+)", log, re.S)}


@pytest.mark.parametrize(("arch", "kernels", "form"), with_whole(QUICK, MORE))
def test_simple_kernels_can_run_in_a_full_block(arch, kernels, form):
    calls = CALLS if kernels == "all" else {kernels: CALLS[kernels]}
    source = "#include <pyshmem/device.cuh>\nusing namespace pyshmem;\n" + "".join(
        f'extern "C" __global__ void {name}(Ctx c, QueuePair q, float* a, float* b, unsigned long long* s, '
        f"long n, int pe) {{ [[maybe_unused]] int i = blockIdx.x * blockDim.x + threadIdx.x; {body}; }}\n"
        for name, body in calls.items()
    )
    used = registers(source, *OPTIONS[form], arch=arch)
    assert used.keys() == calls.keys() and max(used.values()) <= FULL_BLOCK, used


def test_a_kernel_may_have_all_the_registers_that_it_needs():
    source = """extern "C" __global__ void spin(float* a, int n) {
      float v[100];
      for (int i = 0; i < 100; ++i) v[i] = a[i];
      while (n--) for (int i = 0; i < 100; ++i) v[i] *= v[(i + 1) % 100];
      for (int i = 0; i < 100; ++i) a[i] = v[i];
    }"""
    assert registers(source)["spin"] > 100
    assert not any("ptxas" in option or "maxr" in option for option in kernel_options())


@whole
def test_calls_leave_a_kernels_matrix_products_asynchronous():
    log = compile_source(PRODUCT, f"-I{ROOT / 'pyshmem/kernels'}", arch="sm_90a")
    assert "entry function 'product'" in log and "serialized" not in log, log
