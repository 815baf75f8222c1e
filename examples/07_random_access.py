"""GUPS: every PE XORs random numbers into random words of a table that is spread over the PEs.

pyshmem run -n 4 examples/07_random_access.py
"""

import time

import numpy as np

import pyshmem as shmem

WORDS, BATCHES, BATCH = 1 << 18, 4, 1 << 17  # on each PE


def numbers_of(pe):
    return np.random.default_rng(pe).integers(2**63, size=(BATCHES, BATCH))


shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()
table = shmem.array(np.arange(me * WORDS, (me + 1) * WORDS), device="auto")
numbers = numbers_of(me)
owners, slots = np.divmod(numbers % (n * WORDS), WORDS)

shmem.barrier_all()
start = time.perf_counter()
for batch in range(BATCHES):
    shmem.atomic_xor_at(table, slots[batch], numbers[batch], owners[batch])
shmem.barrier_all()  # every PE's updates have landed
seconds = time.perf_counter() - start

# The updates are atomic, so none is lost, although HPC Challenge's benchmark would allow that for 1%.
everyones = np.concatenate([numbers_of(pe) for pe in range(n)]).ravel()
expected = np.arange(n * WORDS)
np.bitwise_xor.at(expected, everyones % (n * WORDS), everyones)
whole = np.empty_like(expected)
shmem.fcollect(whole, table)
np.testing.assert_array_equal(whole, expected)
if me == 0:
    print(f"{n} PEs: {everyones.size} updates at {everyones.size / seconds / 1e9:.3f} GUPS")
