"""The process group, whose methods have the names and arguments that PyTorch calls."""

import datetime
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from pyshmem.torch import _collectives, _dispatcher
from pyshmem.torch._communicator import Communicator
from pyshmem.torch._session import Session
from pyshmem.torch._work import Timeout, Work

NAME = "pyshmem"

Tensors = list[Tensor]

# PyTorch's own groups use these if a caller passes no options.
_REDUCE, _ROOTED, _PLAIN = c10d.ReduceOptions(), c10d.BroadcastOptions(), c10d.AllgatherOptions()


def register() -> None:
    dist.Backend.register_backend(NAME, create_group, extended_api=True, devices=["cpu", "cuda"])


def create_group(options: Any, _backend_options: object) -> "ProcessGroup":
    """PyTorch calls this on the members of each new group."""
    rank, size = options.group_rank, options.group_size
    pes = list(options.global_ranks_in_group) or list(range(size))
    if session := Session.running():
        session.check_timeout(options.timeout)
        return ProcessGroup(options.store, rank, size, session, session.open(pes))
    if dist.is_initialized() and pes != list(range(dist.get_world_size())):
        raise ValueError(f"the first group of the backend 'pyshmem' must have all ranks in order, not {pes}")
    _dispatcher.route_to(ProcessGroup)
    session = Session(options.store, rank, size, options.timeout)
    return ProcessGroup(options.store, rank, size, session, session.default)


class ProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(
        self, store: dist.Store, rank: int, size: int, session: Session, communicator: Communicator
    ) -> None:
        super().__init__(rank, size)
        self._store, self._session, self._communicator = store, session, communicator
        self._name = self._description = ""
        self._coalesced: list[Work] | None = None

    # ---- Collectives

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = _REDUCE) -> Work:
        if isinstance(tensors, Tensor):
            tensors = [tensors]
        if not hasattr(opts, "asyncOp"):
            return self._issue(_collectives.all_reduce, tensors, tensors, _PLAIN, _as_reduce_op(opts))
        return self._issue(_collectives.all_reduce, tensors, tensors, opts, opts.reduceOp)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _REDUCE) -> Work:
        return self._issue(_collectives.all_reduce, tensors, tensors, opts, opts.reduceOp)

    def reduce(self, tensors: Tensors, opts: Any = _REDUCE) -> Work:
        return self._issue(_collectives.reduce, tensors, tensors, opts, opts.reduceOp, opts.rootRank)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = _ROOTED) -> Work:
        if isinstance(tensors, Tensor):
            tensors = [tensors]
        if isinstance(opts, int):
            return self._issue(_collectives.broadcast, tensors, tensors, _PLAIN, opts)
        return self._issue(_collectives.broadcast, tensors, tensors, opts, opts.rootRank)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = _PLAIN) -> Work:
        return self._issue(_collectives.all_gather, _joined(outputs), inputs, opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = _PLAIN) -> Work:
        """Here `outputs` has a list for each rank."""
        return self._issue(_collectives.all_gather, _joined(zip(*outputs, strict=True)), inputs, opts)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = _PLAIN) -> Work:
        return self._issue(_collectives.all_gather_single, [output], [source], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = _PLAIN) -> Work:
        return self._issue(_collectives.all_gather_single, outputs, inputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = _REDUCE) -> Work:
        return self._issue(_collectives.reduce_scatter, outputs, _joined(inputs), opts, opts.reduceOp)

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = _REDUCE) -> Work:
        return self._issue(_collectives.reduce_scatter_single, [output], [source], opts, opts.reduceOp)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = _REDUCE) -> Work:
        return self._issue(_collectives.reduce_scatter_single, outputs, inputs, opts, opts.reduceOp)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = _ROOTED) -> Work:
        return self._issue(_collectives.gather, _joined(outputs), inputs, opts, opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = _ROOTED) -> Work:
        return self._issue(_collectives.scatter, outputs, _joined(inputs), opts, opts.rootRank)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = _PLAIN) -> Work:
        return self._issue(_collectives.all_to_all, outputs, inputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        source: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = _PLAIN,
    ) -> Work:
        return self._issue(_collectives.all_to_all_single, [output], [source], opts, output_rows, input_rows)

    def barrier(self, opts: Any = _PLAIN) -> Work:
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
        return self._noted(self._communicator.collective(plan, outputs, inputs, opts.asyncOp, *options))

    # ---- Messages

    def send(self, tensors: Tensors, rank: int, tag: int) -> Work:
        return self._noted(self._communicator.send(tensors, rank, tag))

    def recv(self, tensors: Tensors, rank: int, tag: int) -> Work:
        return self._noted(self._communicator.receive(tensors, rank, tag))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._noted(self._communicator.receive(tensors, None, tag))

    # ---- Coalescing. Each call starts at once, and one handle then stands for them all.

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced, None
        return _Batch(works or [])

    def _noted(self, work: Work) -> Work:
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
        self._session.abort()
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


def _as_reduce_op(op: Any) -> dist.ReduceOp:
    return op if type(op) is dist.ReduceOp else dist.ReduceOp(op)
