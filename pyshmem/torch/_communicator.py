"""What lies behind a process group: its team, and the order of its calls on each device."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import pyshmem as shmem
from pyshmem import _core
from pyshmem._runtime.job import Job, failing_job_on_error
from pyshmem.torch._collectives import Collective
from pyshmem.torch._gpu_messages import GpuMessages
from pyshmem.torch._gpu_queue import GpuQueue
from pyshmem.torch._gpu_start import GpuStart, check_device
from pyshmem.torch._host_messages import HostMessages
from pyshmem.torch._host_queue import HostQueue
from pyshmem.torch._messages import Route
from pyshmem.torch._operands import Operands
from pyshmem.torch._work import Work

_CPU = torch.device("cpu")


class Communicator:
    """The default group has a team of its own at first, which leaves TEAM_WORLD free for the thread that may
    have to start the GPU. At its first call on the GPU it moves to TEAM_WORLD, which has the most scratch.
    """

    def __init__(
        self, job: Job, pes: list[int], messages: HostMessages, gpu: GpuStart, *, default: bool
    ) -> None:
        """Collective over `pes`."""
        self._messages, self._gpu, self._is_default = messages, gpu, default
        self._pes = tuple(pes)
        self._team = self._own_team = shmem.Team.of(pes)
        # The members agree on a team's slot, whereas their names for a group may differ.
        self._number = self._own_team._member().slot
        self._host = HostQueue(job.backlog)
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
        device = (inputs or outputs)[0].device if inputs or outputs else _CPU
        streams = self.use_gpu(device) if device.type == "cuda" else None
        try:
            if streams:
                check_device(device, streams.device)
            else:
                _check_on_cpu(device)
            operands = Operands(outputs, inputs, device)
            steps = operands.around(plan(self._team, operands.outputs, operands.inputs, *options))
        except (TypeError, ValueError):
            self._refuse(plan.__name__, streams)
            raise
        collective = functools.partial(_to_the_end, plan.__name__, steps)
        if not async_op:
            (streams or self._host).run(collective)
            return Work(outputs)
        if streams:
            return _registered(streams.submit(collective, operands, outputs))
        return _registered(self._host.submit(collective, outputs, self._team._member().slot))

    def barrier(self, async_op: bool) -> Work:
        """As with NCCL, a group that has used the GPU first waits for the work that is queued there."""
        self._check_open()
        team, events = self._team, self._streams.events() if self._streams else []

        def barrier() -> None:
            for event in events:
                event.synchronize()
            shmem.sync(team)

        if async_op:
            return self._host.submit(barrier, [], team._member().slot)
        self._host.run(barrier)
        return Work([])

    def send(self, tensors: list[torch.Tensor], rank: int, tag: int) -> Work:
        route = self._route(rank, tag)
        return _registered(self._messages_for(tensors, route).send(tensors, route))

    def receive(self, tensors: list[torch.Tensor], rank: int | None, tag: int) -> Work:
        route = self._route(rank, tag)
        return _registered(self._messages_for(tensors, route).receive(tensors, route))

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
        return self._streams

    def close(self) -> None:
        """Destroying the team would wait for its members. Once all have dropped it, it is reclaimed."""
        self._host.close()
        if self._streams:
            self._streams.close()
        self._team = self._own_team = shmem.Team()
        self._closed = True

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

    def _messages_for(self, tensors: list[torch.Tensor], route: Route) -> HostMessages | GpuMessages:
        if len(tensors) != 1:
            raise ValueError(f"a message is one tensor, not {len(tensors)}")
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


def _to_the_end(name: str, collective: Collective) -> None:
    """A rank that left a call of several steps half way would be out of step for good."""
    try:
        collective()
    except BaseException:
        with failing_job_on_error(name):
            raise


def _check_on_cpu(device: torch.device) -> None:
    if device != _CPU:
        raise TypeError(f"the backend 'pyshmem' takes tensors on the CPU or a CUDA GPU, not on {device}")


def _registered(work: Work) -> Work:
    """Lets a compiled graph wait for an eager call, if the program has asked for that."""
    if torch._C._distributed_c10d._allow_inflight_collective_as_graph_input():
        for tensor in work.result():
            torch._C._distributed_c10d._register_work(tensor, work)
    return work
