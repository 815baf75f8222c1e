"""The scope of one collective operation: agreement at its start, and error handling at its end."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy

from pyshmem import _core
from pyshmem._api import query
from pyshmem._api.teams import TEAM_WORLD, Team
from pyshmem._base.errors import Error, MismatchError
from pyshmem._base.operands import address_of
from pyshmem._base.tensors import check_unmoved, note_write, refuse_gradient, reserve, tensor_behind
from pyshmem._cuda.capture import capture_resources, capturing, graph_allocator
from pyshmem._runtime.job import JobLocal, current_job
from pyshmem.ops._cache import MAX_KNOWN_CALLS
from pyshmem.ops._local.arrays import Array, dtype_name
from pyshmem.ops._local.own_gpu import own_gpu_current
from pyshmem.ops._sharding import agreement, replicas

# The teams other than the world that have sharded arrays.
sharding_teams: JobLocal[weakref.WeakSet[Team]] = JobLocal(lambda _: weakref.WeakSet())


class CollectiveCall:
    """A collective call, in a `with` block that checks the arguments, calls `agree`, and then does the work.

    If every PE raises before `agree`, the job goes on. If only some do, or any does after it, the job fails.
    """

    def __init__(self, name: str, team: Team | None, device: str, /, **operands: object) -> None:
        self.name, self.device, self._operands = name, device, operands
        self.team = TEAM_WORLD if team is None else team
        self._member = self.team._member()
        self.me, self.n = self._member.rank, len(self._member.pes)
        self.captured = device == "cuda" and capturing()
        self.agreed = False
        # With no sharded operand, the call may have been meant for a smaller team. The rest of the world
        # would then not be waiting to be told of a bad argument.
        self._team_is_ambiguous = team is None and any(sharding_teams.get())
        self._cleanups: list[Callable[[], object]] = []  # An ExitStack costs as much as a kernel's launch.

    def __enter__(self) -> Self:
        try:
            self._prepare()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            _run_in_reverse(self._cleanups)
        except BaseException as cleanup_error:
            self._report_to_peers(cleanup_error)
            raise
        if error is not None:
            self._report_to_peers(error)
        elif self.agreed and "torch" in sys.modules:
            note_write(self._operands.get("out"))

    def _prepare(self) -> None:
        # An error that depended on one PE's values, such as a softmax's underflow, would fail the job.
        self._enter(numpy.errstate(all="ignore"))
        if self.device == "cuda":
            self._enter(own_gpu_current())
        if self.captured:
            self._enter(graph_allocator())
        for role, operand in self._operands.items() if "torch" in sys.modules else ():
            prepare_tensor(role, operand)

    def _enter(self, scope: contextlib.AbstractContextManager[object]) -> None:
        scope.__enter__()
        self._cleanups.append(functools.partial(scope.__exit__, None, None, None))

    def _report_to_peers(self, error: BaseException) -> None:
        if self.agreed and self.n > 1:
            current_job().runtime.fail(
                f"PE {query.my_pe()} failed in {self.name}: {type(error).__name__}: {error}"
            )
        elif isinstance(error, Exception) and not (
            isinstance(error, Error) or self.captured or self._team_is_ambiguous or self.n == 1
        ):
            with contextlib.suppress(MismatchError):
                self._agree_on_host(f"{self.name}() with a bad argument ({type(error).__name__})", {})

    def agree(self, arguments: str, *results: Array, plan: object = None, **replicated: Any) -> None:
        """Check that all members make this call. Collective.

        ``arguments`` must describe all that decides who sends what. ``results`` are poisoned if the job fails
        on the GPU. A graph can capture the call only if its ``plan`` is the object that it last ran with. The
        ordinary arrays among ``replicated`` must hold the same values on every PE.
        """
        description, calls = f"{self.name}({arguments})", self._member.calls
        # All PEs ran a command buffer's call once when they recorded it. This PE may now be capturing it
        # again alone, so `calls` must not change.
        in_command_buffer = self.captured and capture_resources() is not None
        known = in_command_buffer or (self.device == "cuda" and description in calls)
        if self.captured and not (in_command_buffer or (known and calls[description]() is plan)):
            raise RuntimeError(
                f"run {self.name} once with such arguments, shortly before a graph captures it"
            )
        if self.n == 1:
            current_job().runtime.check()
        else:
            arrays = {role: x for role, x in replicated.items() if hasattr(x, "strides")}
            self._compare(description, known, results, arrays)
        self.agreed = not in_command_buffer
        if self.device == "cuda" and not in_command_buffer:
            _lru_insert(calls, description, weakref.ref(plan) if plan else type(None))

    def _compare(
        self, description: str, known: bool, results: Sequence[Array], replicated: Mapping[str, Array]
    ) -> None:
        on_gpu, checked = self.device == "cuda", current_job().settings.check and not self.captured
        if not self.captured:
            self._cleanups.append(_core.TeamLock(self.name, self.team, on_gpu).end)
        if known and not (checked and replicated):
            self._cleanups.append(functools.partial(_poison_on_failure, results))
            return agreement.compare_on_stream(self.team, description, replicated, self._cleanups)

        unseen = not self._agree_on_host(description, replicated)
        self.agreed = True
        if on_gpu:
            agreement.acquire_load_lock(self.team, description, self._cleanups)
        if replicated:
            # A full checksum can take as long as the call, so it is computed only for new operands.
            kinds = ", ".join(f"{role} {x.shape} {dtype_name(x.dtype)}" for role, x in replicated.items())
            whole = _lru_insert(self._member.replicas, f"{self.name}: {kinds}", None) or checked or unseen
            if whole or not on_gpu:
                agreement.compare_values(self.team, self.name, replicated, self.device, whole)
        if on_gpu:
            self._cleanups.append(functools.partial(_poison_on_failure, results))

    def _agree_on_host(self, description: str, replicated: Mapping[str, Array]) -> bool:
        """Returns False if some PE passes one of these arrays for the first time, on the CPU."""
        if self.device == "cuda":
            agreement.agree_on_host_and_stream(self.team, description, replicated)
            return True
        seen = [replicas.seen_before(array) for array in replicated.values()]
        return bool(agreement.agree_on_host(self.team, description, all(seen)))


def prepare_tensor(role: str, operand: Any) -> None:
    """If a PyTorch tensor is behind the operand, check it and record its use on the current stream."""
    if (tensor := tensor_behind(operand)) is None:
        return
    refuse_gradient(tensor, role)
    if tensor is not operand:
        check_unmoved(tensor, address_of(operand.local))
        reserve(tensor)


def _run_in_reverse(steps: list[Callable[[], object]]) -> None:
    """Run and remove all the steps, the last first, even if one raises."""
    try:
        while steps:
            steps.pop()()
    finally:
        if steps:
            _run_in_reverse(steps)


def _lru_insert(recent: dict[str, Any], key: str, value: Any) -> bool:
    """Returns whether ``key`` is new. Every PE makes the same calls, so all evict the same keys."""
    new = recent.pop(key, recent) is recent
    recent[key] = value
    if len(recent) > MAX_KNOWN_CALLS:
        del recent[next(iter(recent))]
    return new


def _poison_on_failure(results: Sequence[Array]) -> None:
    """The host may read a result before it learns of a failure. It then finds NaN, or a huge number."""
    for result in results:
        _core.poison_on_failure(result.data.ptr, result.nbytes, 0x80 if result.dtype.kind in "iu" else 0xFF)
