"""What lies behind a process group: its team, and the order of its calls on each device."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch.distributed import ReduceOp

import pyshmem as shmem
from pyshmem import _core
from pyshmem._cuda.gpu import gpu_if_started
from pyshmem._runtime.job import Job, failing_job_on_error, running_job
from pyshmem.torch import _collectives
from pyshmem.torch._callback_threads import CallbackThreads
from pyshmem.torch._collectives import Collective
from pyshmem.torch._gpu_messages import GpuMessages
from pyshmem.torch._gpu_queue import GpuQueue
from pyshmem.torch._gpu_start import GpuStart, check_device
from pyshmem.torch._host_messages import HostMessages
from pyshmem.torch._host_queue import HostQueue
from pyshmem.torch._messages import Route
from pyshmem.torch._operands import Operands, is_abstract, is_plain
from pyshmem.torch._turns import in_callback
from pyshmem.torch._work import Work

_CPU = torch.device("cpu")


class Shared:
    """What all groups of a session use."""

    def __init__(self, job: Job) -> None:
        """Collective."""
        self.job, self.threads = job, CallbackThreads()
        self.retirements = shmem.zeros((_core.MAX_TEAMS, 1), "uint64")  # by slot, for `Membership.retire`
        self.messages, self.gpu = HostMessages(job, self.threads), GpuStart(job)
        self._generations: collections.Counter[int] = collections.Counter()  # by slot

    def number_for(self, team: shmem.Team) -> int:
        """Returns a number that no member has had for another group, as it may the slot. Collective."""
        slot = team._member().slot
        generation = numpy.array([self._generations[slot]])
        _core.call_as(
            "new_group", "new_group()", lambda: shmem.max_reduce(generation, generation, None, team)
        )
        self._generations[slot] = generation.item() + 1
        return int(generation.item() * _core.MAX_TEAMS + slot)


class Communicator:
    """The default group has a team of its own at first, which leaves TEAM_WORLD free for the thread that may
    have to start the GPU. At its first call on the GPU it moves to TEAM_WORLD, which has the most scratch.
    """

    def __init__(self, shared: Shared, pes: list[int], *, default: bool) -> None:
        """Collective over `pes`."""
        self._shared, self._messages, self._gpu = shared, shared.messages, shared.gpu
        self._pes, self._is_default = tuple(pes), default
        self._team = self._own_team = shmem.Team.of(pes)
        self._number = shared.number_for(self._team)  # The members' names for a group may differ.
        self._host = HostQueue(shared.job.backlog, shared.threads, self._team._member().slot)
        self._streams: GpuQueue | None = None
        self._closed = False

    @property
    def uses_gpu(self) -> bool:
        return self._streams is not None

    def collective(
        self,
        plan: Callable[..., Collective],
        outputs: list[torch.Tensor],
        inputs: list[torch.Tensor],
        async_op: bool,
        *options: Any,
    ) -> Work:
        """Makes the call that `plan`, a function of `_collectives`, describes."""
        self._check_open()
        first = (inputs or outputs)[0] if inputs or outputs else None
        if first is not None and is_abstract(first):
            return Work(outputs)
        device = _CPU if first is None else first.device
        streams = self.use_gpu(device) if device.type == "cuda" else None
        try:
            if streams:
                check_device(device, streams.device)
            else:
                _check_on_cpu(device)
            if plan is _collectives.all_reduce and first is not None and first.is_sparse:
                operands = Operands((), (), device)
                steps, terms = _collectives.sparse_all_reduce(self._team, outputs, inputs, *options)
                async_op = async_op and not streams  # The host must wait for the number of entries anyway.
            else:
                operands = Operands(outputs, inputs, device)
                steps, terms = plan(self._team, operands.outputs, operands.inputs, *options)
        except (TypeError, ValueError):
            self._refuse(plan.__name__, streams)
            raise
        collective = _as_one_call(plan.__name__, terms, operands.around(steps))
        if not async_op:
            (streams or self._host).run(collective)
            return Work(outputs)
        if streams:
            return _registered(streams.submit(collective, operands, outputs))
        return _registered(self._host.submit(collective, outputs))

    def all_reduce_at_once(self, tensor: torch.Tensor, op: ReduceOp) -> bool:
        """Makes a blocking call on a plain tensor, or returns False.

        Tensor parallelism is bound by this call's latency, to which the general steps would add a half.
        """
        if self._closed or not is_plain(tensor):
            return False
        if tensor.is_cpu:
            queue: HostQueue | GpuQueue = self._host
        elif self._streams and tensor.device == self._streams.device:
            queue = self.use_gpu(self._streams.device)
        else:
            return False
        if not (plan := _collectives.plain_all_reduce(op.op.value, tensor.dtype, tensor.numel())):
            return False
        name, terms = plan
        alias = tensor.data  # It has a version of its own, as in `Operands`.
        steps = functools.partial(shmem.reduce, alias, alias, name, None, self._team)
        queue.run(_as_one_call("all_reduce", terms, steps))
        return True

    def barrier(self, async_op: bool) -> Work:
        """It completes this rank's puts too. As with NCCL, that takes a wait for the current stream."""
        self._check_open()
        team, events = self._team, [self._streams.event()] if self._streams else []
        job = self._shared.job
        job.runtime.quiet_host()
        if gpu := gpu_if_started(job):
            stream = torch.cuda.current_stream(gpu.ordinal)
            shmem.quiet(stream=stream)
            events.append(stream.record_event())
        else:
            shmem.quiet()

        def steps() -> None:
            for event in events:
                event.synchronize()
            shmem.sync(team)

        barrier = _as_one_call("barrier", "", steps)
        if async_op:
            return self._host.submit(barrier, [])
        self._host.run(barrier)
        return Work([])

    def send(self, tensors: list[torch.Tensor], rank: int, tag: int) -> Work:
        route = self._route(rank, tag)
        messages = self._messages_for(tensors, route)
        return _registered(messages.send(tensors, route)) if messages else Work(tensors)

    def receive(self, tensors: list[torch.Tensor], rank: int | None, tag: int) -> Work:
        route = self._route(rank, tag)
        messages = self._messages_for(tensors, route)
        return _registered(messages.receive(tensors, route)) if messages else Work(tensors)

    def meet(self, description: str) -> None:
        """Waits for all members, which must give the same description."""
        self._host.run(functools.partial(self._team._handle.agree, description, 0))

    def use_gpu(self, device: torch.device) -> GpuQueue:
        """Readies the group for a collective on the GPU."""
        # The core takes a rank that is on the GPU, while another is still on the CPU, for a disagreement.
        self._host.drain()
        if not self._streams:
            if self._is_default:
                self.meet("the default group's first collective on the GPU")
            self._streams = GpuQueue(self._gpu.require(device, summon=not self._is_default).device)
            if self._is_default:
                self._team = shmem.TEAM_WORLD
                self._host.slot = self._team._member().slot
        return self._streams

    def team_for(self, device: torch.device) -> shmem.Team:
        """For calls of pyshmem's own, which then keep their order with the group's."""
        self._check_open()
        if device != _CPU:
            check_device(device, self.use_gpu(device).device)
        return self._team

    def close(self) -> None:
        """Completes the group's calls, and takes no more. The session can still `meet` in it."""
        try:
            self._host.close()  # Callbacks may make calls until this returns.
            if self._streams:
                self._streams.close()
        finally:
            self._closed = True
            self._messages.close_group(self._number)
            self._gpu.close_group(self._number)

    def retire(self) -> None:
        """Gives up the team of a closed group. Destroying it would wait for its members."""
        team, self._team, self._own_team = self._own_team, shmem.Team(), shmem.Team()
        job = self._shared.job
        if team and job is running_job() and not (job.runtime.reported or job.runtime.ending):
            member = team._member()
            member.retire(self._shared.retirements[member.slot])

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the process group has been destroyed")

    def _route(self, rank: int | None, tag: int) -> Route:
        self._check_open()
        if rank is not None and not 0 <= rank < len(self._pes):
            raise ValueError(f"rank {rank} is out of range: the group has {len(self._pes)} ranks")
        if not -(2**31) <= tag < 2**31:
            raise ValueError(f"the tag {tag} does not fit in 32 bits")
        return Route(self._pes, rank, self._number, tag)

    def _messages_for(self, tensors: list[torch.Tensor], route: Route) -> HostMessages | GpuMessages | None:
        if len(tensors) != 1:
            raise ValueError(f"a message is one tensor, not {len(tensors)}")
        if is_abstract(tensors[0]):
            return None
        if (device := tensors[0].device).type != "cuda":
            _check_on_cpu(device)
            return self._messages
        if route.rank is None:
            raise ValueError("a receive into a CUDA tensor must name its source")
        messages = self._gpu.require(device, summon=True)
        check_device(device, messages.device)
        return messages

    def _refuse(self, name: str, streams: GpuQueue | None) -> None:
        """Takes this rank's part in a call that it refuses, so that members that made it do not wait."""
        witness = torch.empty(1, device=streams.device if streams else _CPU)
        refusal = functools.partial(_core.refuse_collective, name, self._team, witness, witness)
        (streams or self._host).run(refusal)


def _as_one_call(name: str, terms: str, steps: Callable[[], None]) -> Callable[[], None]:
    """Returns the steps as a call that the ranks compare, and that errors name.

    Only a callback's own group keeps a turn for it. On another, it may race with the program's calls, so the
    ranks also compare who makes a call.
    """
    description = f"{name}({terms}) in a future's callback" if in_callback() else f"{name}({terms})"

    def call() -> None:
        try:
            _core.call_as(name, description, steps)
        except BaseException:
            with failing_job_on_error(name):  # A rank that left half way would be out of step for good.
                raise

    return call


def _check_on_cpu(device: torch.device) -> None:
    if device != _CPU:
        raise TypeError(f"the backend 'pyshmem' takes tensors on the CPU or a CUDA GPU, not on {device}")


def _registered(work: Work) -> Work:
    """Lets a compiled graph wait for an eager call, if the program has asked for that."""
    if torch._C._distributed_c10d._allow_inflight_collective_as_graph_input():
        for tensor in work.result():
            torch._C._distributed_c10d._register_work(tensor, work)
    return work
