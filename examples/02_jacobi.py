"""Jacobi sweeps over a grid that is split by columns, with no barrier and no packing of halos.

pyshmem run -n 4 examples/02_jacobi.py
"""

import numpy as np

import pyshmem as shmem

ROWS, COLUMNS, SWEEPS = 48, 16, 50  # COLUMNS on each PE


def sweep(new, old):
    new[1:-1, 1:-1] = (old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:]) / 4


shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()
whole = np.random.default_rng(0).random((ROWS + 2, n * COLUMNS + 2))  # its rim stays fixed
mine = np.s_[:, me * COLUMNS : (me + 1) * COLUMNS + 2]  # with a halo column on each side

old, new = (shmem.array(whole[mine], device="auto") for _ in range(2))
from_left, from_right = (shmem.new_signal(device="auto") for _ in range(2))

for step in range(1, SWEEPS + 1):
    sweep(new, old)
    # A neighbour has finished reading this halo: its signal from the step before said so.
    if me > 0:
        shmem.put_signal(new[:, -1], new[:, 1], me - 1, from_right, step, shmem.SIGNAL_SET)
    if me < n - 1:
        shmem.put_signal(new[:, 0], new[:, -2], me + 1, from_left, step, shmem.SIGNAL_SET)
        shmem.signal_wait_until(from_right, ">=", step)
    if me > 0:
        shmem.signal_wait_until(from_left, ">=", step)
    old, new = new, old

change = np.empty(1)
shmem.max_reduce(change, float(abs(old - new).max()))

for _ in range(SWEEPS):
    previous = whole.copy()
    sweep(whole, previous)
np.testing.assert_allclose(old.tolist(), whole[mine])
np.testing.assert_allclose(change, abs(whole - previous).max())
if me == 0:
    print(f"{n} PEs: sweep {SWEEPS} changed no cell by more than {change[0]:.4f}")
