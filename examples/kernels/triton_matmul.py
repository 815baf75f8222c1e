"""A matrix product whose rows are split over the PEs. Each tile goes to all of them once it is finished.

pyshmem run -n 2 examples/kernels/triton_matmul.py                      (needs Triton, PyTorch and a GPU)
TRITON_INTERPRET=1 pyshmem run -n 2 examples/kernels/triton_matmul.py   (needs only Triton)
"""

import numpy as np
import triton
import triton.language as tl

import pyshmem as shmem
import pyshmem.triton as pt

ROWS, DEPTH, COLUMNS = 100, 96, 192  # ROWS on each PE
TILE = 64


@pt.jit
def product(ctx, whole, a, b, arrived, rows, depth, columns, TILE: tl.constexpr):
    me, n = pt.my_pe(ctx), pt.n_pes(ctx)
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    j = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    tile = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, depth, TILE):
        k = first + tl.arange(0, TILE)
        left = tl.load(a + i * depth + k[None, :], (i < rows) & (k[None, :] < depth), 0)
        right = tl.load(b + k[:, None] * columns + j, (k[:, None] < depth) & (j < columns), 0)
        tile = tl.dot(left, right, tile)

    for step in range(n):  # Each PE starts with another, so that they do not all send to the same one.
        pt.store(
            ctx, whole + (me * rows + i) * columns + j, tile, (me + step) % n, (i < rows) & (j < columns)
        )
    pt.fence(ctx)
    for step in range(n):
        pt.signal(ctx, arrived, 1, pt.SIGNAL_ADD, (me + step) % n)


shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()
device = "cpu" if triton.knobs.runtime.interpret else "cuda"
random = np.random.default_rng(0)
a, b = (random.integers(-4, 5, shape).astype("float16") for shape in ((n, ROWS, DEPTH), (DEPTH, COLUMNS)))

whole, arrived = shmem.zeros((n * ROWS, COLUMNS), "float32", device=device), shmem.new_signal(device=device)
operands = shmem.array(a[me], device=device), shmem.array(b, device=device)
grid = triton.cdiv(ROWS, TILE), triton.cdiv(COLUMNS, TILE)
product[grid](pt.ctx(), whole, *operands, arrived, ROWS, DEPTH, COLUMNS, TILE)
tiles = n * grid[0] * grid[1]
shmem.wait_until(arrived, shmem.CMP_EQ, tiles)

np.testing.assert_array_equal(whole.tolist(), a.reshape(-1, DEPTH).astype("float32") @ b)
if me == 0:
    print(f"{n} PEs: each has all {tiles} tiles of the product")
