"""Each PE puts frames straight into a Vulkan buffer of its neighbour's, whose Vulkan queue consumes them.

pyshmem run -n 2 examples/vulkan/frames.py     (needs g++, Vulkan's headers and a driver)

On a GPU, a timeline semaphore orders the stream and the queue, and the host waits only for the last frame.
Without one, Mesa's lavapipe reads the symmetric array in place, and the host plays the stream's part.
"""

import os

import numpy as np
from renderer import Renderer

import pyshmem as shmem
from pyshmem import external

FRAMES, SHAPE = 8, (240, 320)

shmem.init()
me, n = shmem.my_pe(), shmem.n_pes()
inbox = shmem.empty(SHAPE, "uint32", device="auto")
on_gpu = not isinstance(inbox, np.ndarray)


def draw(xp, pe, frame):
    return xp.arange(inbox.size, dtype="uint32").reshape(SHAPE) * (frame + 1) + pe


with Renderer(external.device_uuid() if on_gpu else None) as vulkan:
    film = vulkan.mapped_buffer(FRAMES * inbox.nbytes)
    timeline = vulkan.semaphore("timeline")  # 2k + 1: frame k has arrived; 2k + 2: it has been consumed
    if on_gpu:
        import cupy as xp

        shared = vulkan.buffer_from_descriptor(inbox.nbytes, *external.export_memory(inbox))
        fd = timeline.descriptor()
        ours = external.import_semaphore(fd, "timeline")
        os.close(fd)
        stream = xp.cuda.get_current_stream()
    else:
        shared = vulkan.buffer_from_host(
            inbox.nbytes, external.export_host_memory(inbox, vulkan.host_alignment)
        )
        xp, ours, stream = np, timeline, None

    for k in range(FRAMES):
        ours.wait(2 * k)
        shmem.barrier_all(stream=stream)  # Every inbox is free.
        shmem.put(inbox, draw(xp, me, k), (me + 1) % n)
        shmem.barrier_all(stream=stream)  # Every inbox is full.
        ours.signal(2 * k + 1)
        vulkan.copy(film, shared, k * inbox.nbytes, wait=(timeline, 2 * k + 1), signal=(timeline, 2 * k + 2))

    timeline.wait(2 * FRAMES)
    expected = [draw(np, (me - 1) % n, k) for k in range(FRAMES)]
    np.testing.assert_array_equal(film.array("uint32").reshape(FRAMES, *SHAPE).copy(), expected)

if me == 0:
    print(
        f"{n} PEs: Vulkan consumed {FRAMES} frames from each neighbour, on the {'GPU' if on_gpu else 'CPU'}"
    )
