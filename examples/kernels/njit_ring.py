"""Pass a token round a ring of PEs, a thousand times, without returning to Python.

pyshmem run -n 3 examples/kernels/njit_ring.py     (needs Numba)
"""

import numba

import pyshmem as shmem
import pyshmem.numba

LAPS = 1000


@numba.njit(nogil=True)
def ring(token, arrived):
    me, n = shmem.my_pe(), shmem.n_pes()
    for lap in range(LAPS):
        # PE 0 starts each lap, so it waits for the one before.
        shmem.wait_until(arrived, shmem.CMP_GE, lap + (me > 0))
        shmem.put_signal(token, token[0] + 1, (me + 1) % n, arrived, 1, shmem.SIGNAL_ADD)
    shmem.barrier_all()


shmem.init()
token, arrived = shmem.zeros(1, "int64"), shmem.new_signal()
ring(token, arrived)
if shmem.my_pe() == 0:
    assert token[0] == LAPS * shmem.n_pes()
    print(f"{shmem.n_pes()} PEs: the token made {token[0]} hops")
