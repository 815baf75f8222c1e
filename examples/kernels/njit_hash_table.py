"""Count keys in a hash table that is spread over all PEs. Any PE inserts anywhere, with no locks.

pyshmem run -n 3 examples/kernels/njit_hash_table.py     (needs Numba)
"""

import numba
import numpy as np

import pyshmem as shmem
import pyshmem.numba

SLOTS, KEYS = 4096, 5000  # on each PE
EMPTY = 0


@numba.njit(nogil=True)
def count(keys, counts, mine):
    n = shmem.n_pes()
    for key in mine:
        start = key * 2654435761 % (n * SLOTS)
        for probe in range(n * SLOTS):
            pe, slot = divmod((start + probe) % (n * SLOTS), SLOTS)
            # This claims the slot if it is empty, and otherwise says whose it is.
            owner = shmem.atomic_compare_swap(keys[slot : slot + 1], EMPTY, key, pe)
            if owner in (EMPTY, key):
                shmem.atomic_inc(counts[slot : slot + 1], pe)
                break
        else:
            raise MemoryError("the table is full")
    shmem.barrier_all()


shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()
random = np.random.default_rng(0)
every = random.choice(random.integers(1, 2**30, n * SLOTS // 2), (n, KEYS))
keys, counts = shmem.zeros(SLOTS, "int64"), shmem.zeros(SLOTS, "int64")
count(keys, counts, every[me])

all_keys, all_counts = np.empty((2, n * SLOTS), "int64")
shmem.fcollect(all_keys, keys)
shmem.fcollect(all_counts, counts)
order = np.argsort(all_keys)[np.count_nonzero(all_keys == EMPTY) :]
np.testing.assert_array_equal((all_keys[order], all_counts[order]), np.unique(every, return_counts=True))
if me == 0:
    print(f"{n} PEs: {every.size} keys, of which {order.size} are distinct")
