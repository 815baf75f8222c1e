"""Count every PE's keys into bins that are spread over the PEs, in one call.

pyshmem run -n 4 examples/03_histogram.py
"""

import math

import numpy as np

import pyshmem as shmem

KEYS, BINS = 100_000, 101  # KEYS on each PE


def keys_of(pe):
    return np.random.default_rng(pe).binomial(BINS - 1, 0.5, KEYS)


shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()
share = math.ceil(BINS / n)
bins = shmem.zeros(share, "int64", device="auto")

owner, slot = np.divmod(keys_of(me), share)
shmem.atomic_add_at(bins, slot, 1, owner)  # as numpy.add.at, with a PE for each index
shmem.barrier_all()  # every PE's additions have landed

counts = np.empty(n * share, np.int64)  # a collective's operands need not be symmetric
shmem.fcollect(counts, bins)

all_keys = np.concatenate([keys_of(pe) for pe in range(n)])
np.testing.assert_array_equal(counts, np.bincount(all_keys, minlength=counts.size))
if me == 0:
    print(f"{n} PEs: of {counts.sum()} keys, {counts.max()} fell into the fullest bin, {counts.argmax()}")
