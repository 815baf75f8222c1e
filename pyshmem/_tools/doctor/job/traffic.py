"""Checked and timed transfers, made by host calls or by kernels."""

import time
from abc import ABC, abstractmethod
from collections.abc import Set
from pathlib import Path
from typing import Any

import numpy

import pyshmem as shmem
from pyshmem._base.types import Device
from pyshmem._tools.doctor.job.records import FAULTS, Fault

TRIALS = 6  # This many try each way to announce data, with a short payload and a long one.
SHORT_WORDS, LONG_WORDS, BULK_WORDS = 2, 1 << 14, 1 << 19
_THREADS = 256  # as in exchange.cu


class Traffic(ABC):
    device: Device

    def __init__(self) -> None:
        """Collective."""
        self.inbox, self.outbox = (shmem.zeros(BULK_WORDS, "int64", device=self.device) for _ in range(2))
        self.fetched = shmem.zeros(LONG_WORDS, "int64", device=self.device)
        self.counter = shmem.zeros(1, "int64", device=self.device)
        self.flag = shmem.new_signal(device=self.device)

    @abstractmethod
    def exchange(self, receiver: int, sender: int, trials: range) -> Set[Fault]:
        """Collective. Trials are numbered from 0, through all calls.

        In each, a PE puts data and then a flag, and looks at its sender's data as soon as that one's flag
        shows. Data that is wrong then, but right after a barrier, was overtaken. The PE also gets its own
        data back, and counts the trial with an atomic.
        """

    @abstractmethod
    def time_puts(self, pe: int, words: int, count: int) -> float:
        """Returns the seconds for `count` puts, each with a quiet."""


class HostTraffic(Traffic):
    device = "cpu"

    def exchange(self, receiver: int, sender: int, trials: range) -> Set[Fault]:
        faults: set[Fault] = set()
        for trial in trials:
            words = LONG_WORDS if trial % 2 else SHORT_WORDS
            inbox, outbox, fetched = self.inbox[:words], self.outbox[:words], self.fetched[:words]
            outbox[:], expected = _payload(shmem.my_pe(), trial, words), _payload(sender, trial, words)
            shmem.barrier_all()
            self._send(inbox, outbox, receiver, trial)
            shmem.wait_until(self.flag, ">", trial)
            in_time = inbox[-1] == expected[-1] and numpy.array_equal(inbox, expected)
            shmem.barrier_all()
            if not numpy.array_equal(inbox, expected):
                faults.add("put")
            elif not in_time:
                faults.add("order")
            shmem.get(fetched, inbox, receiver)
            if not numpy.array_equal(fetched, outbox):
                faults.add("get")
            if shmem.atomic_fetch_add(self.counter, 1, receiver) != trial:
                faults.add("atomic")
        return faults

    def time_puts(self, pe: int, words: int, count: int) -> float:
        inbox, outbox = self.inbox[:words], self.outbox[:words]
        start = time.perf_counter()
        for _ in range(count):
            shmem.put_nbi(inbox, outbox, pe)
            shmem.quiet()
        return time.perf_counter() - start

    def _send(self, inbox: Any, outbox: Any, pe: int, trial: int) -> None:
        way = trial % TRIALS // 2
        if way == 0:
            return shmem.put_signal_nbi(inbox, outbox, pe, self.flag, trial + 1, shmem.SIGNAL_SET)
        shmem.put_nbi(inbox, outbox, pe)
        shmem.fence()
        if way == 1:
            shmem.put(self.flag, trial + 1, pe)
        else:
            shmem.atomic_set(self.flag, trial + 1, pe)


class KernelTraffic(Traffic):
    device = "cuda"

    def __init__(self) -> None:
        import cupy

        super().__init__()
        source = Path(__file__).with_name("exchange.cu").read_text()
        module = cupy.RawModule(code=source, options=shmem.kernel_options())
        self._exchange, self._time_puts = module.get_function("exchange"), module.get_function("time_puts")
        self._faults, self._nanoseconds = cupy.zeros(len(FAULTS), "int32"), cupy.zeros(1, "int64")

    def exchange(self, receiver: int, sender: int, trials: range) -> Set[Fault]:
        arrays = self.inbox, self.outbox, self.fetched, self.flag, self.counter, self._faults
        numbers = map(numpy.int32, (receiver, sender, trials.start, trials.stop, SHORT_WORDS, LONG_WORDS))
        self._exchange((1,), (_THREADS,), (shmem.device_ctx(), *arrays, *numbers))
        shmem.quiet()  # This waits for the kernel, and raises whatever has stopped it.
        return {kind for kind, count in zip(FAULTS, self._faults.get(), strict=True) if count}

    def time_puts(self, pe: int, words: int, count: int) -> float:
        arrays, numbers = (self.inbox, self.outbox, self._nanoseconds), map(numpy.int32, (pe, words, count))
        self._time_puts((1,), (_THREADS,), (shmem.device_ctx(), *arrays, *numbers))
        shmem.quiet()
        return max(int(self._nanoseconds.get()[0]), 1) / 1e9  # The GPU's clock may tick only every 32 us.


def _payload(pe: int, trial: int, words: int) -> Any:
    """No two words are alike, among all PEs and trials."""
    return numpy.arange(words) + ((trial + 1) << 40 | pe << 20)
