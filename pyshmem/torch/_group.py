"""The process group, whose methods have the names and arguments that PyTorch calls."""

import datetime
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pyshmem import Team
from pyshmem.torch import _collectives, _dispatcher
from pyshmem.torch import _short_forms as short
from pyshmem.torch._communicator import Communicator
from pyshmem.torch._eager import eager_overrides
from pyshmem.torch._operands import outside_transforms
from pyshmem.torch._session import Session
from pyshmem.torch._work import Timeout, Work

NAME = "pyshmem"

Tensors = list[Tensor]

_DEFAULTS = short.Options()


def register() -> None:
    dist.Backend.register_backend(NAME, create_group, extended_api=True, devices=["cpu", "cuda"])


def create_group(options: Any, _backend_options: object) -> "ProcessGroup":
    """PyTorch calls this on the members of each new group."""
    rank, size = options.group_rank, options.group_size
    pes = list(options.global_ranks_in_group) or list(range(size))
    # The options have only a copy of the timeout, in which PyTorch's default looks like a chosen 30 minutes.
    is_default = sys._getframe(1).f_locals.get("timeout") is dist.default_pg_timeout
    timeout = None if is_default else options.timeout
    if session := Session.running():
        session.check_timeout(timeout)
        return ProcessGroup(options.store, rank, size, session, session.open(pes))
    if dist.is_initialized() and pes != list(range(dist.get_world_size())):
        raise ValueError(f"the first group of the backend 'pyshmem' must have all ranks in order, not {pes}")
    _dispatcher.route_to(ProcessGroup)
    session = Session(options.store, rank, size, timeout)
    return ProcessGroup(options.store, rank, size, session, session.default)


@eager_overrides
class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(
        self, store: dist.Store, rank: int, size: int, session: Session, communicator: Communicator
    ) -> None:
        super().__init__(rank, size)
        self._store, self._session, self._communicator = store, session, communicator
        self._name = self._description = ""
        self._coalesced: list[Work] | None = None

    def team_for(self, device: torch.device) -> Team:
        return self._communicator.team_for(device)

    # ---- Collectives

    @short.accepting(short.allreduce, always=True)
    def allreduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        op, is_lone = opts.reduceOp, len(tensors) == 1 and self._coalesced is None
        if is_lone and not opts.asyncOp and self._communicator.all_reduce_at_once(tensors[0], op):
            return Work(tensors)
        return self._issue(_collectives.all_reduce, tensors, tensors, opts, op)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self._issue(_collectives.all_reduce, tensors, tensors, opts, opts.reduceOp)

    @short.accepting(short.reduce)
    def reduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self._issue(_collectives.reduce, tensors, tensors, opts, opts.reduceOp, opts.rootRank)

    @short.accepting(short.broadcast)
    def broadcast(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self._issue(_collectives.broadcast, tensors, tensors, opts, opts.rootRank)

    @short.accepting(short.allgather)
    def allgather(self, output_tensors: list[Tensors], input_tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self._issue(_collectives.all_gather, _joined(output_tensors), input_tensors, opts)

    def allgather_coalesced(
        self, output_lists: list[Tensors], input_list: Tensors, opts: Any = _DEFAULTS
    ) -> Work:
        """Here the outputs have a list for each rank."""
        return self._issue(
            _collectives.all_gather, _joined(zip(*output_lists, strict=True)), input_list, opts
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self._issue(_collectives.all_gather_single, [output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self._issue(_collectives.all_gather_single, outputs, inputs, opts)

    @short.accepting(short.reduce_scatter)
    def reduce_scatter(
        self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = _DEFAULTS
    ) -> Work:
        return self._issue(
            _collectives.reduce_scatter, output_tensors, _joined(input_tensors), opts, opts.reduceOp
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        return self._issue(_collectives.reduce_scatter_single, [output], [input], opts, opts.reduceOp)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS
    ) -> Work:
        return self._issue(_collectives.reduce_scatter_single, outputs, inputs, opts, opts.reduceOp)

    @short.accepting(short.gather)
    def gather(self, output_tensors: list[Tensors], input_tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self._issue(_collectives.gather, _joined(output_tensors), input_tensors, opts, opts.rootRank)

    @short.accepting(short.scatter)
    def scatter(self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = _DEFAULTS) -> Work:
        return self._issue(_collectives.scatter, output_tensors, _joined(input_tensors), opts, opts.rootRank)

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        return self._issue(_collectives.all_to_all, output_tensors, input_tensors, opts)

    @short.accepting(short.all_to_all_single)
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = _DEFAULTS,
    ) -> Work:
        splits = output_split_sizes, input_split_sizes
        return self._issue(_collectives.all_to_all_single, [output], [input], opts, *splits)

    @short.accepting(short.barrier, always=True)
    def barrier(self, opts: Any = _DEFAULTS) -> Work:
        if opts.asyncOp or opts.timeout.total_seconds() <= 0:
            return self._communicator.barrier(opts.asyncOp)
        work = self._communicator.barrier(async_op=True)
        work.wait(opts.timeout)
        return work

    # These are PyTorch 2.11's names.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _issue(self, plan: Any, outputs: Tensors, inputs: Tensors, opts: Any, *options: Any) -> Work:
        return self._start(self._communicator.collective, plan, outputs, inputs, opts.asyncOp, *options)

    # ---- Messages

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._start(self._communicator.send, tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._start(self._communicator.receive, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._start(self._communicator.receive, tensors, None, tag)

    # ---- Coalescing. Each call starts at once, and one handle then stands for them all.

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced, None
        return _Batch(works or [])

    def _start(self, call: Callable[..., Work], *arguments: Any) -> Work:
        is_transformed = torch._C._are_functorch_transforms_active()
        work = outside_transforms(call, *arguments) if is_transformed else call(*arguments)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    # ---- The group's life

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._session.check_timeout(timeout)

    def shutdown(self) -> None:
        self._session.close(self._communicator)

    def abort(self) -> None:
        """Pending calls cannot be left half way, so this fails the job, which ends them on every rank."""
        self._session.fail()
        self.shutdown()

    # ---- The base class would ask its Backend objects for these, which cannot be written in Python.

    supports_splitting = supports_coalescing = supports_time_estimate = False

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    group_name = property(lambda self: self._name)
    group_desc = property(lambda self: self._description)


@eager_overrides
class _Batch(Work):
    def __init__(self, works: list[Work]) -> None:
        super().__init__(_joined(work.result() for work in works))
        self._works = works

    def wait(self, timeout: Timeout = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> torch.futures.Future:
        self.wait()
        return super().get_future()


def _joined(lists: Iterable[Sequence[Tensor]]) -> Tensors:
    return list(itertools.chain.from_iterable(lists))
