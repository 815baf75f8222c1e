"""Search a graph whose vertices are dealt to the PEs in turn. PEs claim vertices by compare-and-swap.

pyshmem run -n 4 examples/09_breadth_first_search.py
"""

import math

import numpy as np

import pyshmem as shmem

VERTICES, EDGES, ROOT = 20_000, 60_000, 0
UNSEEN = -1

shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()
ends = (VERTICES * np.random.default_rng(0).random((2, EDGES)) ** 2).astype(int)  # low numbers are hubs
tails, heads = ends.ravel(), ends[::-1].ravel()  # every edge, in both directions
# Vertex v is number v // n on PE v % n, which also has the edges that leave it.
own_tails, own_heads = tails[tails % n == me], heads[tails % n == me]

parents = shmem.full(math.ceil(VERTICES / n), UNSEEN)
levels = shmem.full(parents.size, UNSEEN)
if me == ROOT % n:
    parents[ROOT // n], levels[ROOT // n] = ROOT, 0

level, found = 0, np.ones(1, np.int64)
while found[0]:
    leaving = levels[own_tails // n] == level  # the edges from this PE's part of the frontier
    shmem.barrier_all()  # no PE writes the levels while another reads its own
    slots, owners = np.divmod(own_heads[leaving], n)
    # Of all the edges that reach a new vertex, from whichever PEs, exactly one finds it unseen.
    won = shmem.atomic_compare_swap_at(parents, slots, UNSEEN, own_tails[leaving], owners) == UNSEEN
    level += 1
    shmem.put_at(levels, slots[won], level, owners[won])
    shmem.barrier_all()
    shmem.sum_reduce(found, won.sum())

slots, owners = np.divmod(np.arange(VERTICES), n)
all_levels, all_parents = shmem.get_at(levels, slots, owners), shmem.get_at(parents, slots, owners)
expected = np.where(np.arange(VERTICES) == ROOT, 0, UNSEEN)
for step in range(level):
    expected[heads[(expected[tails] == step) & (expected[heads] == UNSEEN)]] = step + 1
np.testing.assert_array_equal(all_levels, expected)
reached = np.flatnonzero(expected > 0)
np.testing.assert_array_equal(expected[all_parents[reached]], expected[reached] - 1)
assert np.isin(all_parents[reached] * VERTICES + reached, tails * VERTICES + heads).all()
if me == 0:
    print(f"{n} PEs: {1 + reached.size} of {VERTICES} vertices are within {level - 1} steps of vertex {ROOT}")
