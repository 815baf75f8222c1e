"""The last PE ends badly while the others are busy. Arguments: a folder, the ending, and the activity."""

import ctypes
import os
import resource
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import pyshmem as shmem
from tests.jobs.failures.records import note_ending, note_shared_files

folder, ending, activity = Path(sys.argv[1]), *sys.argv[2:]
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
shmem.init(timeout=0)
me, last = shmem.my_pe(), shmem.n_pes() - 1
on_gpu = activity.startswith("gpu")
word, block = (shmem.zeros(size, int, device="cuda" if on_gpu else "cpu") for size in (1, 4096))

if on_gpu:
    import cupy

    stream = cupy.cuda.get_current_stream()
    kernel = cupy.RawKernel(
        """#include <pyshmem/device.cuh>
        extern "C" __global__ void wait(pyshmem::Ctx ctx, long* word) {
          ctx.wait_until(word, pyshmem::Cmp::Eq, 1l);
        }""",
        "wait",
        options=shmem.kernel_options(),
    )
    kernel.compile()


def send(number):
    os.kill(os.getpid(), number)
    time.sleep(60)


def in_thread():
    threading.Thread(target=lambda: (shmem.quiet(), 1 / 0), name="loader").start()
    time.sleep(60)


def beside_thread():
    threading.Thread(target=time.sleep, args=(60,)).start()
    raise KeyError("it\x1b\nand more")


def with_child():
    warnings.simplefilter("ignore", DeprecationWarning)
    if os.fork() == 0:
        os.closerange(0, 3)
        time.sleep(1)
        os._exit(0)
    send(signal.SIGKILL)


def raise_exit():
    raise SystemExit("no input")


def repeat(activity):
    while True:
        activity()


def launch():
    kernel((1,), (32,), (shmem.device_ctx(), word))


ENDINGS = {
    "exception": lambda: 1 / 0,
    "in-thread": in_thread,
    "beside-thread": beside_thread,
    "return": lambda: None,
    "exit-0": lambda: sys.exit(0),
    "exit-3": lambda: sys.exit(3),
    "exit-text": raise_exit,
    "_exit-0": lambda: os._exit(0),
    "_exit-3": lambda: os._exit(3),
    "global_exit": lambda: shmem.global_exit(7),
    "segv": lambda: ctypes.string_at(8),
    "abort": os.abort,
    "kill": lambda: send(signal.SIGKILL),
    "kill-parent": with_child,
    "term": lambda: send(signal.SIGTERM),
    "ctrl-c": lambda: send(signal.SIGINT),
}
ACTIVITIES = {
    "barrier": shmem.barrier_all,
    "wait": lambda: shmem.wait_until(word, "==", 1),
    "put": lambda: repeat(lambda: (shmem.put(block, 1, last), shmem.quiet())),
    "indexed": lambda: repeat(lambda: shmem.get_at(block, block.repeat(100), last)),
    "sleep": lambda: time.sleep(60),
    "compute": lambda: sum(range(1 << 33)),  # It holds the GIL and answers no signal.
    "gpu-kernel": lambda: (launch(), shmem.quiet()),
    "gpu-copy": lambda: (launch(), word.get(), shmem.quiet()),
    "gpu-stream": lambda: (shmem.barrier_all(stream=stream), stream.synchronize(), shmem.quiet()),
}

note_shared_files(folder, me)
shmem.barrier_all()
if me == last:
    time.sleep(0.2)
    note_ending(folder)
    ENDINGS[ending]()
else:
    ACTIVITIES[activity]()
    print("passed")
