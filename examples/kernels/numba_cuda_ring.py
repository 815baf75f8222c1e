"""Each PE's numba.cuda kernel puts an array into its right neighbour, and doubles the one that it receives.

pyshmem run -n 2 examples/kernels/numba_cuda_ring.py     (needs numba-cuda and a GPU)
"""

import numpy as np
from numba import cuda

import pyshmem as shmem
import pyshmem.numba

SIZE = 256


@cuda.jit
def ring(ctx, inbox, outbox, arrived):
    me, i = ctx.my_pe(), cuda.threadIdx.x
    outbox[i] = me + i
    # Every thread makes these calls, and each call begins by synchronising the block.
    ctx.put_signal(inbox, outbox, arrived, 1, shmem.SIGNAL_ADD, (me + 1) % ctx.n_pes(), scope="block")
    # A wait returns false if the job has failed. The host's next blocking call raises the cause.
    if ctx.wait_until(arrived, shmem.CMP_GE, 1, scope="block"):
        inbox[i] *= 2


shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()
inbox, outbox = (shmem.zeros(SIZE, "int32", device="cuda") for _ in range(2))
ring[1, SIZE](pyshmem.numba.ctx(), inbox, outbox, shmem.new_signal(device="cuda"))
shmem.barrier_all()  # waits for the kernel
np.testing.assert_array_equal(inbox.get(), 2 * ((me - 1) % n + np.arange(SIZE)))
if me == 0:
    print(f"{n} PEs: each has doubled the {SIZE} numbers from its left")
