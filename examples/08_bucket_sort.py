"""Sort keys over the PEs. Each PE reserves room in the buckets, and puts its keys there unsorted.

pyshmem run -n 4 examples/08_bucket_sort.py
"""

import numpy as np

import pyshmem as shmem

KEYS, LIMIT = 100_000, 1 << 30  # KEYS on each PE, below LIMIT


def keys_of(pe):
    return np.random.default_rng(pe).triangular(0, LIMIT / 3, LIMIT, KEYS).astype(np.int32)


shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()
keys = keys_of(me)
owners = keys.astype(np.int64) * n // LIMIT  # PE i's bucket takes the i-th stretch of the range
counts = np.bincount(owners, minlength=n)

filled = shmem.zeros(1, "int64")
starts = shmem.atomic_fetch_add_at(filled, 0, counts, range(n))  # the one word, on every PE
room = np.empty(1, np.int64)
shmem.max_reduce(room, (starts + counts).max())
bucket = shmem.empty(room[0], "int32")

places = np.empty(KEYS, np.int64)
for pe in range(n):
    places[owners == pe] = starts[pe] + np.arange(counts[pe])
shmem.put_at(bucket, places, keys, owners)
shmem.barrier_all()  # every PE's keys have arrived
mine = np.sort(bucket[: filled[0]])

whole = np.empty(n * KEYS, np.int32)
shmem.collect(whole, mine)
np.testing.assert_array_equal(whole, np.sort(np.concatenate([keys_of(pe) for pe in range(n)])))
if me == 0:
    print(f"{n} PEs: {whole.size} keys are in order, and the fullest bucket has {room[0]}")
