"""A queue pair that the user posts to, from the host or from kernels."""

import operator
import weakref
from typing import Any, Literal, Self, SupportsIndex, TypeAlias

import numpy

from pyshmem import _core
from pyshmem._base.entry import entry
from pyshmem._base.observers import observed
from pyshmem._base.operands import Array
from pyshmem._base.types import Device
from pyshmem._cuda.gpu import by_value, current_gpu
from pyshmem._runtime.job import Job, JobLocal, current_job, running_job
from pyshmem.qp._wqe import Wqe, decode_wqe

AtomicOp: TypeAlias = Literal[
    "add", "and", "or", "xor", "min", "max", "swap", "set", "compare_swap", "fetch",
    "fetch_add", "fetch_and", "fetch_or", "fetch_xor", "fetch_min", "fetch_max",
]  # fmt: skip

_OPS = {name.lower(): op for name, op in _core.Atomic.__members__.items()} | {"set": _core.Atomic.SWAP}

_MAX_OPEN = 4096  # The engine polls each in turn.
# The host's open queue pairs, each with the object whose loss closes it.
_owners: "JobLocal[dict[_core.QueuePair, weakref.ref[QueuePair]]]" = JobLocal(lambda _: {})


class QueuePair:
    """A ring of `depth` 64-byte WQE blocks to PE `pe`, which the engine serves on any transport.

    With device="cpu", the methods here post. With device="cuda", kernels do, through `handle`; making
    one is then collective if the job has not used the GPU yet. It stays open until `close` or finalize;
    one for the host, only until it has been dropped and its place is needed.

    A post waits for room when the ring is full. At least every `depth / 2` blocks a WQE is signalled,
    whatever `signaled` says, so that the ring drains.
    """

    @observed
    def __init__(self, pe: SupportsIndex, *, depth: SupportsIndex = 1024, device: Device = "cpu") -> None:
        job = current_job()
        self.pe, self.depth, self.device = job.runtime.check_pe(pe), operator.index(depth), device
        if not _core.MIN_DEPTH <= self.depth <= _core.MAX_DEPTH or self.depth & (self.depth - 1):
            raise ValueError(
                f"depth is {depth}; it must be a power of two from {_core.MIN_DEPTH} to {_core.MAX_DEPTH}"
            )
        if device not in ("cpu", "cuda"):
            raise ValueError(f"device is {device!r}; it must be 'cpu' or 'cuda'")
        if len(job.queue_pairs) >= _MAX_OPEN:
            _close_dropped(job)
        if len(job.queue_pairs) >= _MAX_OPEN:
            raise MemoryError(f"a PE can have at most {_MAX_OPEN} queue pairs open; close some")
        if device == "cuda":
            current_gpu()
        self._pair = _core.QueuePair(self.pe, self.depth, device == "cuda")
        job.queue_pairs.add(self._pair)
        if device == "cpu":  # Kernels may go on using a handle.
            _owners.get(job)[self._pair] = weakref.ref(self)

    @property
    @entry
    def handle(self) -> numpy.void:
        """The `pyshmem::QueuePair` argument for a kernel."""
        return by_value(self._pair.handle())

    @entry
    def put_nbi(self, target: Array, source: Any, *, signaled: bool = False, ring: bool = True) -> None:
        """Posts a write of `source` to the peer's copy of `target`. The data has arrived after `quiet`.

        `signaled` asks for a CQE; without `ring`, the WQE waits for a later doorbell.

        A local operand that is not contiguous, as a scalar is not when it fills the target, passes through a
        buffer. The call then rings and waits.
        """
        self._pair.transfer(True, target, source, bool(signaled), bool(ring))

    @entry
    def get_nbi(self, target: Array, source: Array, *, signaled: bool = False, ring: bool = True) -> None:
        """Posts a read of the peer's copy of `source` into `target`, which holds the data after `quiet`.

        `signaled` asks for a CQE; without `ring`, the WQE waits for a later doorbell. A target that is not
        contiguous passes through a buffer. The call then rings and waits.
        """
        self._pair.transfer(False, target, source, bool(signaled), bool(ring))

    @entry
    def ring_doorbell(self) -> None:
        """Hands over all WQEs posted so far."""
        self._pair.ring_doorbell()

    @entry
    def zero_byte_read(self) -> None:
        """Posts and rings a signalled read of nothing: a round trip that moves no data."""
        self._pair.zero_byte_read()

    @entry
    def atomic_fetch(self, target: Array, op: AtomicOp, value: Any, compare: Any = 0) -> int | float:
        """Applies `op` to one element, waits, and returns the value that it had.

        `op` is add, and, or, xor, min, max, swap (or set), compare_swap or fetch.
        """
        old: int | float = self._pair.atomic(target, _operation(op), value, compare, True)
        return old

    @entry
    def atomic(self, target: Array, op: AtomicOp, value: Any, compare: Any = 0) -> None:
        """Posts `op` on one element of the peer's, and does not wait for a result.

        `op` is add, and, or, xor, min, max, swap (or set), compare_swap or fetch.
        """
        self._pair.atomic(target, _operation(op), value, compare, False)

    @entry
    def fence(self) -> None:
        """Asks for strong ordering on the next WQE, so that it and all later ones follow all earlier ones."""
        self._pair.fence()

    @entry
    def quiet(self) -> None:
        """Waits for all WQEs posted so far. Posts a signalled NOP if the last did not ask for a CQE."""
        self._pair.quiet()

    @entry
    def stats(self) -> dict[str, int]:
        """This queue pair's share of `pyshmem.stats()`."""
        return self._pair.stats()

    @entry
    def dump(self) -> list[Wqe]:
        """The WQEs that are still in the ring, complete or not, the oldest first."""
        return [decode_wqe(data) for data in self._pair.dump()]

    @entry
    def close(self) -> None:
        """Completes what was posted, and releases the rings. Does nothing the second time."""
        if job := running_job():
            _close(job, self._pair)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _close(job: Job, pair: _core.QueuePair) -> None:
    if pair not in job.queue_pairs:
        return
    try:
        if not job.runtime.reported:
            pair.seal()
            pair.quiet()
    finally:
        job.queue_pairs.discard(pair)
        _owners.get(job).pop(pair, None)
        pair.close()


def _close_dropped(job: Job) -> None:
    for pair, owner in list(_owners.get(job).items()):
        if owner() is None:
            _close(job, pair)


def _operation(name: str) -> _core.Atomic:
    if not isinstance(name, str):
        raise TypeError(f"op must be a name such as 'add', not {name!r}")
    if (op := _OPS.get(name.removeprefix("fetch_"))) is None:
        raise ValueError(f"op is {name!r}; it must be one of {', '.join(_OPS)}")
    return op
