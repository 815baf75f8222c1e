"""Count primes in tasks of uneven cost. A PE that has emptied its own queue steals from the others'.

pyshmem run -n 4 examples/04_work_queue.py
"""

import math

import numpy as np

import pyshmem as shmem

TASKS, SPAN = 100, 2_000  # a task counts the primes among SPAN numbers


def count_primes(start, stop):
    numbers = np.arange(max(start, 2), stop)
    for divisor in range(2, math.isqrt(stop) + 1):
        numbers = numbers[(numbers % divisor != 0) | (numbers == divisor)]
    return numbers.size


shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()
queues = np.array_split(range(TASKS), n)  # the last PE's tasks cost the most
taken = shmem.zeros(1, "int64")  # how many tasks have left this PE's queue

primes, stolen = np.zeros(TASKS, np.int64), np.zeros(1, np.int64)
for owner in [*range(me, n), *range(me)]:
    # Each ticket goes to exactly one PE, and the owner is not interrupted to hand it out.
    while (ticket := shmem.atomic_fetch_inc(taken, owner)) < len(queues[owner]):
        task = queues[owner][ticket]
        primes[task] += count_primes(task * SPAN, (task + 1) * SPAN)
        stolen += owner != me

shmem.sum_reduce(primes, primes)
shmem.sum_reduce(stolen, stolen)

sieve = np.arange(TASKS * SPAN) >= 2
for factor in range(2, math.isqrt(sieve.size) + 1):
    sieve[factor * factor :: factor] = False
np.testing.assert_array_equal(primes, sieve.reshape(TASKS, SPAN).sum(axis=1))
if me == 0:
    print(f"{n} PEs: {primes.sum()} primes below {sieve.size}; {stolen[0]} of {TASKS} tasks were stolen")
