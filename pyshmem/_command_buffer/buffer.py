"""Recording: each command is checked when it is given, and kept only if it is valid."""

import contextlib
import copy
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self, SupportsFloat, SupportsIndex

import numpy

from pyshmem import _core
from pyshmem._api.arrays import resolve_device
from pyshmem._api.teams import TEAM_WORLD
from pyshmem._base.entry import entry
from pyshmem._base.observers import observed
from pyshmem._base.operands import require_array
from pyshmem._base.types import CmpName, DeviceOrAuto
from pyshmem._command_buffer import advice, collectives, launches
from pyshmem._command_buffer.cpu import HostProgram
from pyshmem._command_buffer.events import Event
from pyshmem._command_buffer.operands import (
    Operands,
    check_alive,
    check_writable,
    fitted,
    is_array,
    is_dense,
    pattern_of,
)
from pyshmem._command_buffer.program import Command, Program, Submission, SyncObject, check_operands_alive
from pyshmem._command_buffer.slots import Slot, bind, leaves, match, part_of, substitute
from pyshmem._core import Cmp, SignalOp
from pyshmem._cuda.staging import HOST, dense_copy
from pyshmem._runtime.job import current_job, running_job


class CommandBuffer:
    """Commands that are recorded once, and take effect in that order at each `submit`.

    `device` is "cpu", "cuda" or "auto", as for arrays, and every array that a command names must be there.
    A command that is refused leaves the buffer as it was. One thread records.
    """

    __module__ = "pyshmem"

    def __init__(self, *, device: DeviceOrAuto = "cpu") -> None:
        self._job = current_job()
        self.device = resolve_device(device)
        self._on_gpu, self._operands = self.device == "cuda", Operands(self.device)
        self._commands: list[Command] = []
        self._groups: list[str] = []
        self._semaphores: list[tuple[Any, SupportsIndex | None]] = []  # which may be closed under the graph
        self._program: Program | None = None
        self._closed, self._free_count = False, self._job.free_count
        if self.device == "cuda":
            from pyshmem._command_buffer.gpu import Recorder  # imports CuPy

            self._recorder = Recorder()

    @property
    def _tensor(self) -> Any:
        """With `_on_gpu`, this tells `_base.streams` whose memory the commands touch."""
        return next((tensor for tensor, _ in self._operands.tensors.values()), None)

    def slot(self, like: Any) -> Slot:
        """A stand-in for an array, or a ShardedArray, with the shape, strides and dtype of `like`.

        Commands are checked against `like`, which is never written. It must be symmetric if they need that.
        """
        self._check_recording()
        slot = Slot(substitute(self._operands.any_array(like, "array")))
        self._operands.slots.append(slot)
        return slot

    def event(self) -> Event:
        """A new `Event`. Other command buffers may use it too."""
        return Event()

    # Memory

    def fill(self, target: Any, pattern: Any) -> None:
        """Repeats a NumPy scalar or bytes, 1, 2, 4 or 8 long, or a Python number in the target's dtype."""
        with self._target(target) as array:
            like = substitute(array)
            check_writable(like)
            raw = pattern_of(pattern, like)
            if is_dense(like) and 8 % len(raw) == 0:
                self._record("fill", array, raw, check=check_writable)
            else:
                element = numpy.frombuffer(raw * (like.itemsize // len(raw)), like.dtype).reshape(())
                self.update(array, element)

    @entry
    def update(self, target: Any, data: Any) -> None:
        """Writes the values that `data` has now: an array, a list, a scalar, or the elements' bytes."""
        self.copy(target, self._operands.data(data, self._array(target, "target")))

    def copy(self, target: Any, source: Any) -> None:
        """Assigns `source` to `target`, by put's rules for shapes. They may overlap."""
        with self._target(target) as array:
            source = self._array(source, "source")
            self._record("copy", fitted(array, source), source, check=check_writable)

    def advise(self, array: Any, hint: advice.Hint | int) -> None:
        """Tells Linux how `array` will be used: "normal", "random", "sequential", "willneed" or "dontneed".

        No hint changes a value, and on the GPU none has an effect.
        """
        self._record("advise", self._array(array, "array"), advice.advice_of(hint))

    # Kernels

    def dispatch(
        self, kernel: Any, grid: Any, block: Any, args: Sequence[Any] = (), *, shared_mem: SupportsIndex = 0
    ) -> None:
        """Calls `kernel(grid, block, args)`: a cupy.RawKernel on the GPU, any callable on the CPU.

        Arrays and slots among `args` are buffers, and all else constants. A grid with a 0 runs nothing.
        """
        self._check_recording()
        self._dispatch("dispatch", kernel, launches.grid_of(grid), block, args, shared_mem)

    def dispatch_indirect(
        self,
        kernel: Any,
        grid_array: Any,
        block: Any,
        args: Sequence[Any] = (),
        *,
        shared_mem: SupportsIndex = 0,
    ) -> None:
        """Calls a kernel with the grid that 1 to 3 integers in `grid_array` give when the command runs.

        `kernel` is a cupy.RawKernel on the GPU, and any callable on the CPU. Arrays and slots among `args`
        are buffers, and all else constants.
        """
        grid = self._array(grid_array, "grid array")
        launches.check_grid_array(substitute(grid))
        self._dispatch("dispatch_indirect", kernel, grid, block, args, shared_mem)

    def _dispatch(
        self, method: str, kernel: Any, grid: Any, block: Any, args: Any, shared_mem: SupportsIndex
    ) -> None:
        if not isinstance(args, (tuple, list)):
            raise TypeError(f"args must be a tuple, not {type(args).__name__}")
        block, shared_mem = launches.block_of(block), operator.index(shared_mem)
        if shared_mem < 0:
            raise ValueError(f"shared_mem is {shared_mem}; it cannot be negative")
        args = tuple(self._argument(index, argument) for index, argument in enumerate(args))
        if self.device == "cpu":
            launches.check_callable(kernel)
        else:
            launches.check_kernel(kernel, block, args, shared_mem)
        self._record(method, kernel, grid, block, args, shared_mem, dry_run=True)

    def _argument(self, index: int, argument: Any) -> Any:
        if self.device == "cuda" and isinstance(argument, (numpy.ndarray, numpy.void)) and argument.size == 1:
            return argument.copy()  # CuPy passes it by value.
        return (
            self._operands.array(argument, f"kernel's argument {index}") if is_array(argument) else argument
        )

    @entry
    def call(self, operation: Callable[..., object], /, *args: Any, **keywords: Any) -> None:
        """Records a call of `pyshmem.ops`, NumPy or CuPy, which must have `out=` among its keywords.

        It runs once now, into a spare output. So recording one of `pyshmem.ops` is collective.
        """
        self._check_recording()
        outs = list(leaves(keywords.get("out")))
        operation, args, keywords = collectives.planned_call(self._operands, operation, args, keywords)
        team, choices = collectives.team_among(args, keywords), SimpleNamespace(made={})
        self._record(
            "call", operation, args, keywords, team, choices, check=collectives.check_call, dry_run=True
        )
        for out in outs:
            self._operands.will_write(out)

    # Communication

    def put(self, target: Any, source: Any, pe: SupportsIndex, size: SupportsIndex | None = None) -> None:
        """Assigns `source` to PE `pe`'s copy of `target`. The data has arrived before the next command."""
        pe, size = _numbers(pe, size)
        with self._target(target, pe) as array:
            self._record("put", array, self._operands.source(source, array), pe, size, check=_core.checks.put)

    def get(self, target: Any, source: Any, pe: SupportsIndex, size: SupportsIndex | None = None) -> None:
        """Assigns PE `pe`'s copy of `source` to `target`, where later commands see it."""
        with self._target(target) as array:
            source = self._array(source, "source")
            self._record("get", array, source, *_numbers(pe, size), check=_core.checks.get)

    def put_signal(
        self,
        target: Any,
        source: Any,
        pe: SupportsIndex,
        signal: Any,
        value: SupportsIndex,
        sigop: SignalOp,
        size: SupportsIndex | None = None,
    ) -> None:
        """Records a put of `source` to PE `pe`'s `target`, and then an update of that PE's `signal`.

        `sigop` is SIGNAL_SET to store `value`, or SIGNAL_ADD to add it. A PE that sees the update also sees
        the data.
        """
        pe, value, size = _numbers(pe, value, size)
        with self._target(target, pe) as array:
            signal = self._array(signal, "signal")
            arguments = array, self._operands.source(source, array), pe, signal, value, sigop, size
            self._record("put_signal", *arguments, check=_core.checks.put_signal)

    def wait_until(self, ivar: Any, cmp: Cmp | CmpName, value: SupportsFloat) -> None:
        """Later commands wait until `ivar cmp value` holds for one symmetric element on this PE."""
        self._record(
            "wait_until", self._array(ivar, "variable"), cmp, *_numbers(value), check=_core.checks.wait_until
        )

    def collective(
        self, name: collectives.Name | Callable[..., None], /, *args: Any, **keywords: Any
    ) -> None:
        """Records the collective of that name, such as "sum_reduce" or "barrier_all", with its arguments."""
        self._check_recording()
        name = collectives.name_of(name)
        if name in collectives.SYNC_COLLECTIVES:
            team = collectives.sync_team(name, *args, **keywords)
            self._record(*(("barrier_all",) if name == "barrier_all" else ("sync", team)))
            return
        self._record_data_collective(name, *args, **keywords)

    def _record_data_collective(
        self, name: str, /, target: Any, source: Any, *args: Any, **keywords: Any
    ) -> None:
        with self._target(target) as array:
            args = (array, self._operands.source(source, array), *args)
            named = collectives.team_among(args, keywords)
            team = TEAM_WORLD if named is None else named
            self._record("collective", name, args, keywords, team, check=collectives.check_collective)

    # Order

    def barrier(self) -> None:
        """Completes earlier commands, and all that their kernels posted. It waits for no other PE."""
        self._record("barrier")

    def signal_event(self, event: Event) -> None:
        """Sets `event` once the earlier commands have taken effect."""
        self._record("store_event", _event(event), 1)

    def reset_event(self, event: Event) -> None:
        """Unsets `event` once the earlier commands have taken effect."""
        self._record("store_event", _event(event), 0)

    def wait_events(self, *events: Event) -> None:
        """Later commands wait until each of `events` has been seen set."""
        self._check_recording()
        for event in list(map(_event, events)):
            self._record("wait_event", event)

    def wait_semaphore(self, semaphore: Any, value: SupportsIndex | None = None) -> None:
        """Later commands wait for a semaphore of `pyshmem.external`."""
        self._record_semaphore("wait_semaphore", semaphore, value)

    def signal_semaphore(self, semaphore: Any, value: SupportsIndex | None = None) -> None:
        """Signals a semaphore of `pyshmem.external`."""
        self._record_semaphore("signal_semaphore", semaphore, value)

    def _record_semaphore(self, method: str, semaphore: Any, value: SupportsIndex | None) -> None:
        self._record(method, *self._semaphore(semaphore, value))
        self._semaphores.append((semaphore, value))

    @contextlib.contextmanager
    def debug_group(self, name: str) -> Iterator[None]:
        """Names the commands of a `with` block, as an NVTX range. Groups nest."""
        self.begin_debug_group(name)
        try:
            yield
        finally:
            self.end_debug_group()

    def begin_debug_group(self, name: str) -> None:
        """Opens a group, for code that a `with` block does not suit."""
        if not isinstance(name, str):
            raise TypeError(f"a group's name must be a str, not {type(name).__name__}")
        self._record("begin_group", name.encode(errors="backslashreplace").decode().replace("\0", r"\0"))
        self._groups.append(name)

    def end_debug_group(self) -> None:
        """Closes the innermost group."""
        self._check_recording()
        if not self._groups:
            raise RuntimeError("no debug group is open")
        self._record("end_group")
        self._groups.pop()

    # Submission

    @observed
    def end(self) -> None:
        """Ends the recording. On the GPU, it builds the graph."""
        self._check_recording()
        if self._groups:
            raise RuntimeError(f"the debug group {self._groups[-1]!r} is still open")
        self._check_operands()
        if self.device == "cpu":
            self._program = HostProgram(self._commands)
        else:
            from pyshmem._command_buffer.gpu import GraphProgram

            self._program = GraphProgram(self._recorder, self._commands, self._operands.slots)

    @observed
    def submit(
        self,
        *,
        stream: Any = None,
        bindings: Mapping[Slot, Any] | Sequence[Any] | None = None,
        wait: Sequence[Any] = (),
        signal: Sequence[Any] = (),
    ) -> Submission:
        """Runs the commands, after this buffer's earlier submissions. On the GPU, it only enqueues them.

        `stream` is by default the current one. `bindings` gives each slot's array. The commands come
        after all in `wait` and before all in `signal`: events, semaphores or (semaphore, value) pairs.
        """
        if self._program is None or self._job is not running_job():
            self._check_open()
            raise RuntimeError("call end() before submit()")
        if self._free_count != self._job.free_count:
            self._check_operands()
        for semaphore, value in self._semaphores:
            semaphore._check(value)
        slots = self._operands.slots
        given = match(slots, bindings) if slots or bindings is not None else {}
        bound = bind(given) if given else given
        if self._free_count:
            for array in bound.values():
                check_alive(part_of(array), "bound array")
        if wait != () or signal != ():
            wait, signal = self._sync_objects(wait), self._sync_objects(signal)
        if "torch" not in sys.modules:
            return self._program.submit(stream, bound, wait, signal)
        self._operands.check_tensors(given)
        submission = self._program.submit(stream, bound, wait, signal)
        self._operands.note_writes(given)
        return submission

    def close(self) -> None:
        """Releases the graph and the arrays, once submissions have ended. Dropping the buffer does too."""
        self._closed, self._program, self._commands, self._operands.slots = True, None, [], []
        self._semaphores, self._operands.written, self._operands.tensors = [], [], {}
        self.__dict__.pop("_recorder", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _record(
        self, method: str, *arguments: Any, check: Callable[..., object] | None = None, dry_run: bool = False
    ) -> None:
        self._check_recording()
        if check:
            check(*substitute(arguments))
        command = Command(method, arguments, any(isinstance(leaf, Slot) for leaf in leaves(arguments)), check)
        if dry_run and self.device == "cuda":
            self._recorder.dry_run(command)
        self._commands.append(command)

    def _array(self, obj: Any, role: str) -> Any:
        self._check_recording()
        return self._operands.array(obj, role)

    @contextlib.contextmanager
    def _target(self, obj: Any, pe: Any = None) -> Iterator[Any]:
        """Spans the recording of a command that writes `obj`, or PE `pe`'s copy of it."""
        array = self._array(obj, "target")
        if array is not obj:
            _core.require_writable(obj)  # The converted array may not show that `obj` is read-only.
        yield array
        if pe is None or operator.index(pe) == self._job.me:
            self._operands.will_write(obj)

    def _sync_objects(self, given: Any) -> list[SyncObject]:
        if not isinstance(given, (tuple, list)):
            raise TypeError(f"wait and signal are lists of events and semaphores, not {type(given).__name__}")
        pairs = (item if isinstance(item, (tuple, Event)) else (item, None) for item in given)
        return [item if isinstance(item, Event) else self._semaphore(*item) for item in pairs]

    def _semaphore(self, semaphore: Any, value: Any) -> tuple[Any, int | None]:
        if not hasattr(semaphore, "_check"):
            raise TypeError(f"{type(semaphore).__name__} is not a semaphore of pyshmem.external")
        if self.device == "cpu":
            raise ValueError("only a command buffer on the GPU can use a semaphore")
        semaphore._check(value)
        return semaphore, value

    def _check_operands(self) -> None:
        free_count = self._job.free_count
        for command in self._commands:
            check_operands_alive(command)
        self._free_count = free_count

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the command buffer has been closed")
        if self._job is not current_job():
            raise RuntimeError("the command buffer belongs to a job that has ended")

    def _check_recording(self) -> None:
        self._check_open()
        if self._program is not None:
            raise RuntimeError("the command buffer has ended, and takes no more commands")


def _event(event: Any) -> Event:
    if not isinstance(event, Event):
        raise TypeError(f"an event must be a pyshmem.Event, not {type(event).__name__}")
    return event


def _numbers(*values: Any) -> list[Any]:
    """Copies the values. An array would be read at each submit on the CPU, and break a GPU's capture."""
    return [
        dense_copy(require_array(value, "number"), HOST) if is_array(value) else copy.deepcopy(value)
        for value in values
    ]
