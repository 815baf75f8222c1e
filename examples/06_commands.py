"""A Jacobi step on a ring of PEs, recorded once and replayed. The same commands run on the CPU and the GPU.

pyshmem run -n 2 examples/06_commands.py
"""

import numpy as np

import pyshmem as shmem

CELLS, STEPS = 256, 200  # CELLS on each PE
SOURCE = """
extern "C" __global__ void sweep(double* next, const double* last) {
  const int i = threadIdx.x + 1;
  next[i] = (last[i - 1] + last[i + 1]) / 2;
}"""


def sweep(grid, block, args):
    new, old = args
    new[1:-1] = (old[:-2] + old[2:]) / 2


shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()
whole = np.random.default_rng(0).random(n * CELLS)
mine = np.arange(me * CELLS - 1, (me + 1) * CELLS + 1) % whole.size  # with a halo cell on each side
a, b, total = (shmem.array(whole[mine], device="auto") for _ in range(3))
arrived = shmem.new_signal(device="auto")

commands = shmem.CommandBuffer(device="auto")
if commands.device == "cuda":
    import cupy

    sweep = cupy.RawKernel(SOURCE, "sweep")
new, old = commands.slot(a), commands.slot(a)
commands.dispatch(sweep, (1,), (CELLS,), (new, old))
with commands.debug_group("halos"):
    commands.put_signal(new[-1:], new[1:2], (me - 1) % n, arrived, 1, shmem.SIGNAL_ADD)
    commands.put_signal(new[:1], new[-2:-1], (me + 1) % n, arrived, 1, shmem.SIGNAL_ADD)
    commands.wait_until(arrived, "==", 2)
    commands.fill(arrived, 0)
commands.collective("sum_reduce", total, new)  # It also keeps the next step's signals behind that fill.
commands.end()

for _ in range(STEPS):
    submission = commands.submit(bindings={new: b, old: a})
    a, b = b, a
    whole = (np.roll(whole, 1) + np.roll(whole, -1)) / 2
submission.wait()

np.testing.assert_allclose(a.tolist(), whole[mine])
np.testing.assert_allclose(total[1:-1].tolist(), whole.reshape(n, CELLS).sum(0))
if me == 0:
    print(f"{n} PEs: {STEPS} replays on the {commands.device} device agree with NumPy")
