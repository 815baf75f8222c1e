"""The workspace in GPU memory. Each lane is a block of the kernel in ``exchange.cu``."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy

from pyshmem import _core
from pyshmem._api.teams import Team
from pyshmem._base import jit
from pyshmem._cuda.capture import keep
from pyshmem._cuda.gpu import ctx_argument, current_gpu
from pyshmem.ops._cache import plan_cache
from pyshmem.ops._exchange.plan import MAX_FETCHES, Box, Geometry, Step
from pyshmem.ops._exchange.workspace import DeviceMemory, Finish, Workspace
from pyshmem.ops._local.arrays import Array
from pyshmem.ops._local.scratch import upload_table

_THREADS = 1024
_MAX_LANES, _LOCAL_COPY_LANES = 32, 256
_SLOT_BYTES = 256 << 10
# A lane holds an SM while it waits for a queue pair, and a few of them can feed any bus or NIC. The slots
# hold enough to keep that busy while the kernel waits for an SM.
_QUEUE_PAIR_GEOMETRY = Geometry(lanes=4, slot=2 << 20)

_Arguments = numpy.dtype([("words", numpy.int64, 10 + 2 * MAX_FETCHES)])  # `ExchangeArgs` in exchange.cu


class _Program(NamedTuple):
    lanes: int
    tables: list[Array]


class DeviceWorkspace(Workspace):
    def __init__(self, team: Team) -> None:
        # Loading a module can wait for running kernels, so do it before any of ours is waiting.
        self._kernel = jit.load("ops/exchange.cu", "exchange")
        alone = team.n_pes() == 1
        gpu = current_gpu()
        if alone:
            limit = Geometry(_LOCAL_COPY_LANES, _SLOT_BYTES)
        else:
            lanes, slot = Geometry(_MAX_LANES, _SLOT_BYTES) if gpu.direct else _QUEUE_PAIR_GEOMETRY
            limit = Geometry(min(lanes, gpu.waiting_sms), slot)  # Blocks that wait must all be resident.
        super().__init__(team, "cuda", limit)
        addresses = [0] * 3 if alone else [array.data.ptr for array in (self.flags, self.inbox, self.outbox)]
        self._constants = (*addresses, *self.geometry, self.me, len(self.pes))
        # The priority puts an exchange ahead of the arithmetic that it overlaps.
        self._stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
        self._caller, self._event = self._stream, cupy.cuda.Event(disable_timing=True)

    def load(self, lanes: list[list[Step]]) -> _Program:
        steps = [step for lane in lanes for step in lane]
        ends = itertools.accumulate(len(step.boxes) for step in steps)
        tables = (
            [0, *itertools.accumulate(map(len, lanes))],
            [
                (step.action, step.peer, self.pes[step.peer], step.size, end - len(step.boxes), end)
                for step, end in zip(steps, ends, strict=True)
            ],
            [_flat(box) for step in steps for box in step.boxes],
        )
        return _Program(len(lanes), [upload_table(numpy.array(rows, numpy.int64)) for rows in tables])

    def begin(self, program: _Program, arrays: Sequence[Array], overlap: bool) -> Finish:
        caller = self._caller = cupy.cuda.get_current_stream()
        if not (overlap and program.lanes):
            self._launch(program, arrays, caller)
            return lambda then: then() if then else None
        self._stream.wait_event(caller.record(self._event))
        with self._stream:
            self._launch(program, arrays, self._stream)
        done = self._stream.record(cupy.cuda.Event(disable_timing=True))
        # The pool would give this memory to the caller's next kernel, so it lives until the caller waits.
        return functools.partial(self._join, caller, done, (program, arrays))

    def _launch(self, program: _Program, arrays: Sequence[Array], stream: Any) -> None:
        if program.lanes:
            addresses = [_address(array) for array in (*keep(program).tables, *arrays)]
            words = (*self._constants, *addresses, *[0] * (2 * MAX_FETCHES - len(arrays)))
            arguments = (program.lanes,), (_THREADS,), (ctx_argument(), _arguments(words))
            _core.launch_attended(stream.ptr, functools.partial(self._kernel, *arguments))

    def _join(self, caller: Any, done: Any, in_use: object, then: Callable[[], None] | None) -> None:
        if then:
            with self._stream:
                then()
            self._stream.record(done)
        caller.wait_event(done)

    def close(self) -> None:
        with self._caller:  # The last exchange ran there, or was joined to it.
            super().close()


def _address(array: Array | DeviceMemory) -> int:
    return array.address if isinstance(array, DeviceMemory) else int(array.data.ptr)


@plan_cache  # A loop's calls mostly get the same memory from the pool.
def _arguments(words: tuple[int, ...]) -> Any:
    return numpy.array((words,), _Arguments)[()]


def _flat(box: Box) -> tuple[int, ...]:
    sides = ((side.array, side.offset, *side.strides) for side in (box.source, box.target))
    return (box.width, *box.lines, *itertools.chain(*sides))
