"""The CPU time that a PE uses, over all its threads, while it has nothing to do."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

import pyshmem as shmem
from pyshmem._bench import harness
from pyshmem._bench.harness import WORLD, Case, Options, check, stamp

Device = Literal["cpu", "cuda"]


class IdlePe:
    def __init__(self, device: Device, seconds: float) -> None:
        self._word = shmem.zeros(1, "int64", device=device)
        self._signal = shmem.new_signal(device=device)
        self._seconds = seconds

    def sleeping(self) -> float:
        self._exchange(0)
        return _share_of_core(lambda: time.sleep(self._seconds))

    def waiting(self) -> float:
        self._exchange(0)
        return _share_of_core(lambda: self._exchange(self._seconds))

    def _exchange(self, delay: float) -> None:
        """PE 0 waits for a word that PE 1 sends after `delay`. This also wakes the engines."""
        value = stamp()
        if WORLD.rank == 1:
            time.sleep(delay)
            shmem.put_signal(self._word, value, 0, self._signal, value, shmem.SIGNAL_SET)
        else:
            shmem.signal_wait_until(self._signal, shmem.CMP_EQ, value)
            check(self._word.item() == value, "the word that ended the wait")
        shmem.barrier_all()


def _share_of_core(activity: Callable[[], None]) -> float:
    wall, cpu = time.perf_counter(), time.process_time()
    activity()
    return 100 * (time.process_time() - cpu) / (time.perf_counter() - wall)


def idle(device: Device, options: Options) -> Iterator[Case]:
    for transport in ("direct", "loopback"):
        shmem.init(transport=transport)
        pe = IdlePe(device, 0.01 if options.quick else 1.5)
        for state, trial in (("sleeping", pe.sleeping), ("in a wait", pe.waiting)):
            name = f"idle {transport}, {device} heap: {state}"
            yield Case(name, "% core", trial, goal=2, repeats=3, warm_up=False)
        shmem.finalize()


if __name__ == "__main__":
    harness.main(__doc__, {"cpu": partial(idle, "cpu"), "cuda": partial(idle, "cuda")}, default=["cpu"])
