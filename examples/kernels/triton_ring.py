"""Each PE's Triton kernel stores a block into its right neighbour, and sums the one that it receives.

pyshmem run -n 2 examples/kernels/triton_ring.py                      (needs Triton, PyTorch and a GPU)
TRITON_INTERPRET=1 pyshmem run -n 2 examples/kernels/triton_ring.py   (needs only Triton)
"""

import triton
import triton.language as tl

import pyshmem as shmem
import pyshmem.triton as pt


@pt.jit
def ring(ctx, inbox, arrived, total, count, BLOCK: tl.constexpr):
    me, i = pt.my_pe(ctx), tl.arange(0, BLOCK)
    right = (me + 1) % pt.n_pes(ctx)
    pt.store(ctx, inbox + i, me + i, right, mask=i < count)
    pt.fence(ctx)  # The signal must not overtake the stores.
    pt.signal(ctx, arrived, 1, pt.SIGNAL_ADD, right)
    # A wait returns false if the job has failed. The host's next blocking call raises the cause.
    if pt.wait_until(ctx, arrived, pt.CMP_GE, 1):
        tl.store(total, tl.sum(tl.load(inbox + i)))


shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()
device = "cpu" if triton.knobs.runtime.interpret else "cuda"
inbox, total = shmem.zeros(128, "int32", device=device), shmem.zeros(1, "int32", device=device)
ring[(1,)](pt.ctx(), inbox, shmem.new_signal(device=device), total, 100, 128)
shmem.barrier_all()  # waits for the kernel
assert total.item() == 100 * ((me - 1) % n) + sum(range(100))
if me == 0:
    print(f"{n} PEs: the block from the left adds up to {total.item()}")
