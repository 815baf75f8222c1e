"""The kernels of test_numba_cuda.py, which test_kernels.py also compiles without a GPU."""

import pyshmem as shmem
from tests.support.numba_cuda import cuda


@cuda.jit
def transfer(ctx, rows, arrived, results):
    """Row 0 goes to the right as rows 1 and 2, and comes back as row 3."""
    right, thread = (ctx.my_pe() + 1) % ctx.n_pes(), cuda.threadIdx.x
    if thread < 32:
        ctx.put(rows[1], rows[0], right, scope="warp")
    ctx.fence(scope="block")
    ctx.put_signal(rows[2], rows[0], arrived, 5, shmem.SIGNAL_SET, right, scope="block")
    ctx.quiet(scope="block")
    ctx.get(rows[3], rows[1], right, scope="block")
    if ctx.wait_until(arrived, shmem.CMP_EQ, 5, scope="block") and thread == 0:
        results[0], results[1] = rows[2, -1], rows[3, -1]


@cuda.jit
def elements(ctx, table, fetched, reached, arrived):
    right, i = (ctx.my_pe() + 1) % ctx.n_pes(), cuda.threadIdx.x
    ctx.p(table[i : i + 1], 1j * i + ctx.my_pe(), right)
    ctx.barrier_all(scope="block")
    fetched[i] = ctx.g(table[i : i + 1], right)
    theirs = ctx.ptr(table, right)
    reached[i] = theirs[i] if theirs.size else -1
    ctx.signal(arrived, i, shmem.SIGNAL_ADD, right)


@cuda.jit
def update(ctx, table, values, old, pe):
    """Row r is for the r-th of atomics.UPDATES."""
    i = cuda.threadIdx.x
    old[0, i] = ctx.atomic_compare_swap(table[0, i : i + 1], old[0, i], values[0, i], pe)
    old[1, i] = ctx.atomic_fetch_add(table[1, i : i + 1], values[1, i], pe)
    ctx.atomic_min(table[2, i : i + 1], values[2, i], pe)
    ctx.atomic_max(table[3, i : i + 1], values[3, i], pe)


@cuda.jit
def collectives(ctx, source, sums, gathered, dealt):
    ctx.reduce(sums, source, op="max")
    ctx.fcollect(gathered, source)
    ctx.alltoall(dealt, source)
    ctx.broadcast(source, source, 0)


@cuda.jit
def poll(flags, seen):
    for _ in range(10**7):
        if flags[0]:
            seen[0] = flags[1]
            break


@cuda.jit
def work_until_told(flags, seen):
    total = 0.0
    for turn in range(10**9):
        if flags[0]:
            seen[0] = flags[1] if total >= 0 else -1
            break
        total += turn


@cuda.jit
def poll_for_ever(ctx, flags):
    while flags[0] == 0:
        pass


@cuda.jit
def put(ctx, target, source, pe):
    ctx.put(target, source, pe, scope="warp")
