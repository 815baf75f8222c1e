"""Diffuse heat round a ring of cells. One launch does every step, halo exchange and the final sum.

pyshmem run -n 2 examples/05_kernel.py     (needs a GPU, which the PEs may share)
"""

import cupy
import numpy as np

import pyshmem as shmem

CELLS, STEPS = 1000, 100  # CELLS on each PE

SOURCE = r"""
#include <pyshmem/device.cuh>
using pyshmem::Block, pyshmem::Cmp, pyshmem::Reduce, pyshmem::Signal;

// `rows` holds two rows, which take turns as old and new. Each has a halo cell at both ends.
extern "C" __global__ void diffuse(pyshmem::Ctx ctx, double* rows, int cells, int steps,
                                   unsigned long long* from_left, unsigned long long* from_right,
                                   double* squares) {
  const int me = ctx.my_pe(), n = ctx.n_pes();
  const int left = (me + n - 1) % n, right = (me + 1) % n;
  auto row = [&](int step) { return rows + step % 2 * (cells + 2); };

  for (int step = 0; step < steps; ++step) {
    double *u = row(step), *next = row(step + 1);
    // Every thread makes these calls, and each call begins by synchronising the block.
    ctx.put_signal<Block>(u + cells + 1, u + 1, 1, from_right, 1, Signal::Add, left);
    ctx.put_signal<Block>(u, u + cells, 1, from_left, 1, Signal::Add, right);
    // A wait returns false if the job has failed. The host's next blocking call raises the cause.
    if (!ctx.wait_until<Block>(from_left, Cmp::Gt, step)) return;
    if (!ctx.wait_until<Block>(from_right, Cmp::Gt, step)) return;
    for (int i = 1 + threadIdx.x; i <= cells; i += blockDim.x) next[i] = (u[i - 1] + 2 * u[i] + u[i + 1]) / 4;
  }

  const double* u = row(steps);
  for (int i = 1 + threadIdx.x; i <= cells; i += blockDim.x) atomicAdd(squares, u[i] * u[i]);
  __syncthreads();
  ctx.reduce(squares, squares, 1, Reduce::Sum);
}
"""

shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()
whole = np.random.default_rng(0).random(n * CELLS)
mine = np.s_[me * CELLS : (me + 1) * CELLS]

rows = shmem.full((2, CELLS + 2), np.pad(whole[mine], 1), device="cuda")
from_left, from_right = (shmem.new_signal(device="cuda") for _ in range(2))
squares = cupy.zeros(1)

diffuse = cupy.RawKernel(SOURCE, "diffuse", options=shmem.kernel_options())
sizes = np.int32(CELLS), np.int32(STEPS)
diffuse((1,), (256,), (shmem.device_ctx(), rows, *sizes, from_left, from_right, squares))
shmem.quiet()  # waits for the kernel

for _ in range(STEPS):
    whole = (np.roll(whole, 1) + 2 * whole + np.roll(whole, -1)) / 4
np.testing.assert_allclose(rows.get()[STEPS % 2, 1:-1], whole[mine])
np.testing.assert_allclose(squares.get(), whole @ whole)
if me == 0:
    print(f"{n} PEs: after {STEPS} steps in one launch, the sum of squares is {squares.item():.3f}")
