"""Pass a message once round the ring of PEs. Each fills in one element.

pyshmem run -n 4 examples/01_ring.py
"""

import numpy as np

import pyshmem as shmem

shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()

# Symmetric arrays: every PE has its own, and names a peer's by its own and the peer's number.
message = shmem.zeros(n, "int64", device="auto")
arrived = shmem.new_signal(device="auto")

if me != 0:
    shmem.signal_wait_until(arrived, "==", 1)
message[me] = (me + 1) ** 2
# The signal changes only once the data is in place. The receiver makes no matching call.
shmem.put_signal(message, message, (me + 1) % n, arrived, 1, shmem.SIGNAL_SET)

if me == 0:
    shmem.signal_wait_until(arrived, "==", 1)
    np.testing.assert_array_equal(message.tolist(), np.arange(1, n + 1) ** 2)
    print(f"{n} PEs: the message came back as {message}")
