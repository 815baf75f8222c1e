"""A dispatcher in GPU memory. The kernels in kernels/moe/ do the work, and the host waits for none."""

import contextlib
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import numpy

from pyshmem import _core
from pyshmem._api.teams import Team
from pyshmem._base import jit
from pyshmem._base.errors import Error
from pyshmem._base.operands import Array, address_of
from pyshmem._base.tensors import is_tensor, reserve
from pyshmem._cuda.capture import capturing, keep
from pyshmem._cuda.gpu import by_value, ctx_argument, current_gpu
from pyshmem._runtime.job import current_job, failing_job_on_error
from pyshmem.moe._exchange import Dispatched, Exchange, Routing, T
from pyshmem.moe._geometry import GpuGeometry, Shape, gpu_geometry
from pyshmem.moe._gpu_order import Launch, kernel_order
from pyshmem.moe._rows import FLOAT32, FLOAT64, INT32, INT64, DType, Part, Results, Rows, data_type

_KERNELS = {
    "dispatch": "moe/dispatch.cu",
    "combine": "moe/combine.cu",
    "refuse": "moe/small.cu",
    "dots": "moe/small.cu",
}
_THREADS, _SMALL_THREADS, _WARP_THREADS = 1024, 256, 32
# One in this many of the PE's SMs go to a call that overlaps the caller's work, and to a call's keepers.
_BACKGROUND_FRACTION, _KEEPER_FRACTION = 4, 16

# The kernels' structs. A Routing is "3Q2I", and a RowPart "4Q2I".
_GEOMETRY = struct.Struct("4i2Q4I?7x8I")
_DISPATCH = struct.Struct("3Q2I 4Q2I 4Q2I 3Q 7I4x")
_COMBINE = struct.Struct("3Q2I 4Q2I 3Q 3I4x")
_DOTS = struct.Struct("3Q2I 5Q 3I4x")
_NO_PART = Part(0, 0, 0, 0, 0)


class DeviceExchange(Exchange):
    @staticmethod
    def memory_bytes(shape: Shape, pes: Sequence[int]) -> int:
        geometry = _geometry(shape, len(pes))
        return geometry.channels * geometry.channel_bytes

    def __init__(self, shape: Shape, team: Team, memory: Array, number: int) -> None:
        super().__init__(shape, team, memory, number)
        gpu, pes, rank = current_gpu(), self.member.pes, self.member.rank
        self.device, self._geometry = gpu.ordinal, _geometry(shape, len(pes))
        self._experts = len(shape.experts_of(rank, len(pes)))
        self._room = shape.room(len(pes)) if self._experts else 0
        keepers = max(min(gpu.sm_share // _KEEPER_FRACTION, gpu.waiting_sms), 1)
        background = keepers * max(gpu.sm_share // _BACKGROUND_FRACTION // keepers, 1)
        self._background_blocks = min(self._geometry.channels, background)
        # PEs that take turns on a GPU answer late, and cannot hold each other's SMs.
        self._keepers = self._geometry.channels if gpu.time_sliced else min(self._geometry.channels, keepers)
        self._kernels, self._lock = _load_kernels(gpu.ordinal), threading.RLock()
        # Of the call that holds the lock: its fingerprint and grid, and the launches that it has asked for.
        self._fingerprint = self._blocks = 0
        self._launches: list[Launch] = []
        with cupy.cuda.Device(gpu.ordinal):
            self._order = kernel_order.get()
            self._pes = cupy.asarray(numpy.array(pes, numpy.uint16))
            current_job().runtime.synchronize("Dispatcher")
        self._constants = ctx_argument(), by_value(self._pack_geometry(address_of(memory)))

    def _pack_geometry(self, memory: int) -> bytes:
        pes, rank, shape = self.member.pes, self.member.rank, self.shape
        stride = pes[1] - pes[0] if len(pes) > 1 else 1
        if pes == tuple(range(pes[0], pes[0] + stride * len(pes), stride)):
            members = pes[0], stride, len(pes), rank, 0  # With no list, the kernels are spared a load.
        else:
            members = 0, 1, len(pes), rank, address_of(self._pes)
        channels, channel_bytes, slot_bytes, slot_head_bytes, round_tokens, lag, log_words = self._geometry
        team = *members, memory, channels, channel_bytes, 0, slot_bytes, _is_direct(len(pes))
        sizes = shape.n_experts, shape.top_k, round_tokens, lag, log_words
        return _GEOMETRY.pack(*team, *sizes, slot_head_bytes, shape.token_head_bytes, self._keepers)

    @contextlib.contextmanager
    def checking(self, call: str) -> Iterator[None]:
        with self._own_gpu():
            try:
                yield
            except Exception as error:
                if not isinstance(error, Error):
                    self._refuse(f"{call}() with a bad argument ({type(error).__name__})")
                raise

    def start(self, call: str, operands: str, work: Callable[[], T], wait: bool) -> Callable[[], T]:
        with self._own_gpu(), self._alone(call):
            self._begin(f"{call}({operands}) {self._name}", wait)
            try:
                result = work()
            except _TooManyTokensError as error:
                self._refuse(f"{call}() with more tokens than max_tokens")
                raise ValueError(str(error)) from None
            except Exception as error:
                self._refuse(f"{call}(), which raised {type(error).__name__}")
                raise
            launches, self._launches = self._launches, []
            keep(self._pes), keep(self.memory)
            with failing_job_on_error(call):
                if wait:
                    self._order.launch(launches)
                    return lambda: result
                background = self._order.launch_in_background(launches, (self, work, result))

        def finish() -> T:
            with self._own_gpu():
                self._order.finish(background)
            return result

        return finish

    def expert_dtype(self, given: DType) -> DType:
        return INT32 if given == INT32 else INT64

    def weight_dtype(self, rows: DType) -> DType:
        return FLOAT64 if rows == FLOAT64 else FLOAT32

    def dispatch(self, experts: Array, sources: Sequence[Rows], results: Results, clears: bool) -> Dispatched:
        tokens, shape = len(experts), self.shape
        if tokens > shape.max_tokens:
            raise _TooManyTokensError(
                f"dispatch on PE {current_job().me} has {tokens} tokens, "
                f"more than max_tokens, which is {shape.max_tokens}"
            )
        log_words, choices = self._geometry.channels * self._geometry.log_words, tokens * shape.top_k
        memory = results.empty((log_words + 2 * choices,), INT32)
        chosen = memory.address + 4 * log_words
        words = memory.address, chosen, chosen + 4 * choices, tokens, -(-tokens // self._geometry.channels)
        routing = Routing(tokens, None, "", (memory.array, words))
        offsets = results.empty((self._experts + 1,), INT32)
        targets = [results.empty((self._room, *source.shape[1:]), source.dtype) for source in sources]
        first, *rest = self._dispatch_passes(sources, targets)
        self._send(routing, first, self._room, clears, experts=experts, offsets=offsets.address)
        for parts in rest:
            self._send(routing, parts, self._room, clears)
        return Dispatched(routing, offsets, targets)

    def scatter(self, routing: Routing, source: Rows, weights: Array, target: Rows) -> None:
        for parts in self._dispatch_passes([source], [target]):
            self._send(routing, parts, target.shape[0], True, weights=weights, dtype=source.dtype)

    def gather(
        self, routing: Routing, source: Rows, weights: Array | None, target: Rows, kept: Rows | None
    ) -> None:
        factors, kind = 0 if weights is None else address_of(weights), data_type(source.dtype)
        rows = min(source.shape[0], self._room)
        for part, address, pitch in self._combine_passes(source, target, kept):
            operands = *_use(routing), *part, _unit(*part, address, pitch), factors, address, pitch
            self._add("combine", _COMBINE.pack(*operands, self._fingerprint, rows, kind))

    def dots(self, routing: Routing, kept: Rows, source: Rows, target: Rows) -> None:
        operands = kept.address, source.address, source.pitch, target.address, kept.row_bytes
        unit = _unit(kept.address, source.address, source.pitch, kept.row_bytes)
        args = by_value(_DOTS.pack(*_use(routing), *operands, self.shape.top_k, unit, data_type(kept.dtype)))
        if blocks := -(-kept.shape[0] * _WARP_THREADS // _SMALL_THREADS):
            self._append("dots", blocks, _SMALL_THREADS, args)

    def _send(
        self,
        routing: Routing,
        parts: list[Part],
        rows: int,
        clears: bool,
        *,
        experts: Array | None = None,
        offsets: int = 0,
        weights: Array | None = None,
        dtype: DType = FLOAT32,
    ) -> None:
        """Without `experts`, it repeats the dispatch that `routing` is of."""
        addresses, (one, other) = _use(routing), [*parts, _NO_PART][:2]
        repeats, weighted = experts is None, weights is not None
        operands = *addresses, *one, _unit(*one), *other, _unit(*other)
        arrays = (
            addresses[1] if repeats else address_of(experts),
            address_of(weights) if weighted else 0,
            offsets,
        )
        wide = experts is not None and experts.dtype == INT64
        options = data_type(dtype), wide, repeats, clears, weighted
        self._add("dispatch", _DISPATCH.pack(*operands, *arrays, self._fingerprint, rows, *options))

    @contextlib.contextmanager
    def _alone(self, call: str) -> Iterator[None]:
        """Two threads' calls would match the other PEs' calls in no fixed order, and mix their data."""
        if not self._lock.acquire(blocking=False):
            job = current_job()
            job.runtime.fail_with_mismatch(f"PE {job.me} called {call} {self._name} from two threads at once")
            job.runtime.check()
        try:
            yield
        finally:
            self._lock.release()

    def _begin(self, description: str, wait: bool) -> None:
        self._fingerprint, self._launches = _core.announce_kernel(description), []
        self._blocks = self._geometry.channels if wait else self._background_blocks

    def _add(self, kernel: str, args: bytes) -> None:
        self._append(kernel, self._blocks, _THREADS, *self._constants, by_value(args))

    def _append(self, name: str, blocks: int, threads: int, *args: Any) -> None:
        self._launches.append(functools.partial(self._kernels[name], (blocks,), (threads,), args))

    def _refuse(self, description: str) -> None:
        """If every member refuses the call in the same way, the job goes on."""
        if capturing():
            return
        with self._lock:
            self._begin(description, wait=True)
            self._append(
                "refuse", self._keepers, _WARP_THREADS, *self._constants, numpy.uint32(self._fingerprint)
            )
            self._order.launch(self._launches)

    def _own_gpu(self) -> contextlib.AbstractContextManager[object]:
        """A new thread, for one, starts on device 0."""
        current = cupy.cuda.runtime.getDevice() == self.device
        return contextlib.nullcontext() if current else cupy.cuda.Device(self.device)


class _TooManyTokensError(Exception):
    pass


def _use(routing: Routing) -> tuple[int, ...]:
    """Returns the fields of the kernels' Routing, for a launch on the current stream."""
    memory, words = routing.details
    if is_tensor(memory):
        reserve(memory)  # The dispatch may have been on another stream.
    return tuple(words)


def _is_direct(members: int) -> bool:
    return members == 1 or current_gpu().direct


def _geometry(shape: Shape, members: int) -> GpuGeometry:
    engine = current_job().network != "mlx5"
    return gpu_geometry(shape, members, _is_direct(members), current_gpu().sm_share, engine)


def _unit(*sizes: int) -> int:
    """The widest access that suits all these addresses and sizes."""
    bits = functools.reduce(int.__or__, sizes)
    return 16 if bits % 16 == 0 else 4 if bits % 4 == 0 else 2 if bits % 2 == 0 else 1


@functools.cache
def _load_kernels(ordinal: int) -> dict[str, Any]:
    """Loads all now, since a later module load could wait for a kernel that waits for its caller."""

    def load(file: str) -> dict[str, Any]:
        cupy.cuda.runtime.setDevice(ordinal)
        kernels = {name: jit.load(file, f"moe_{name}") for name in _KERNELS if _KERNELS[name] == file}
        for kernel in kernels.values():
            _ = kernel.kernel  # This loads it.
        return kernels

    with ThreadPoolExecutor() as pool:  # The first time, each takes seconds to compile.
        return {
            name: kernel
            for loaded in pool.map(load, set(_KERNELS.values()))
            for name, kernel in loaded.items()
        }
