"""Which PEs' GPU memory this one maps, and how it reaches the neighbours' that it cannot."""

import os
import socket
import sys
from collections.abc import Sequence
from typing import NamedTuple

from pyshmem import _core
from pyshmem._base.errors import TransportError
from pyshmem._cuda import peer_test
from pyshmem._cuda.placement import Placement
from pyshmem._runtime.job import Job


class Routes(NamedTuple):
    kind: _core.GpuRoute
    mapped: list[int]  # the PEs whose heaps this one maps
    cliques: list[int]  # a number for each PE, the same for those that all reach each other by stores


def plan(job: Job, device: _core.Device, placements: list[Placement]) -> Routes:
    """Collective."""
    topology, transport = job.topology, job.settings.transport
    if transport == job.network:
        return Routes(_core.GpuRoute.QUEUED, [job.me], list(range(job.n)))

    group = job.settings.peer_pes or job.n
    candidates = [pe for pe in topology.neighbours if pe // group == job.me // group]
    reach = {pe: _reach(device, placements[job.me], placements[pe]) for pe in candidates}
    reached, atomic = zip(
        *job.gather([[pe for pe in reach if reach[pe][0]], all(a for _, a in reach.values())]), strict=True
    )
    if any(
        pe != other and (placements[pe].separate or placements[pe].uuid != placements[other].uuid)
        for pe, theirs in enumerate(reached)
        for other in theirs
    ):
        reached = _tested(job, device, reached)
    mapped = _mutual(job.me, reached)
    if transport == "direct" and topology.transport_named:
        for pe, theirs in enumerate(reached):
            if len(theirs) < job.n:
                other = min(set(range(job.n)) - set(theirs))
                raise TransportError(
                    f"'direct' cannot carry this job: the GPU of PE {pe} has no peer access to that of "
                    f"PE {other}, or cannot see it; 'auto' uses 'loopback' between such GPUs"
                )
    if job.network != "mlx5" and any(
        len(theirs) < topology.hosts.count(host) for theirs, host in zip(reached, topology.hosts, strict=True)
    ):
        _open_local_link(job, [pe for pe in topology.neighbours if pe not in mapped])

    if not topology.direct:
        return Routes(_core.GpuRoute.QUEUED, mapped, list(range(job.n)))
    all_direct = all(atomic) and not job.settings.peer_pes and all(len(theirs) == job.n for theirs in reached)
    return Routes(_core.GpuRoute.DIRECT if all_direct else _core.GpuRoute.MIXED, mapped, _cliques(reached))


def _reach(device: _core.Device, own: Placement, other: Placement) -> tuple[bool, bool]:
    """Whether the driver offers access to the other GPU, and atomics there. MIG instances have neither."""
    if own.address == other.address and own.uuid != other.uuid:
        return False, False
    return device.reach(other.address)


def _mutual(me: int, reached: Sequence[list[int]]) -> list[int]:
    return [pe for pe in reached[me] if me in reached[pe]]


def _cliques(reached: Sequence[list[int]]) -> list[int]:
    """PEs that reach the same PEs, themselves included, all reach each other."""
    firsts: dict[frozenset[int], int] = {}
    return [firsts.setdefault(frozenset([pe, *theirs]), pe) for pe, theirs in enumerate(reached)]


def _tested(job: Job, device: _core.Device, reached: Sequence[list[int]]) -> tuple[list[int], ...]:
    """Collective. Returns the PEs that each PE reaches, less those with which it loses data either way."""
    failed = job.gather(peer_test.failures(job, device, _mutual(job.me, reached)))
    pairs = sorted({(min(pe, other), max(pe, other)) for pe, theirs in enumerate(failed) for other in theirs})
    if pairs and job.me == 0:
        print(
            f"pyshmem: peer access loses data between the GPUs of PE {pairs[0][0]} and PE {pairs[0][1]} "
            f"(faulty pairs: {len(pairs)}), so it is not used there. An IOMMU or PCI access control (ACS) "
            "is the usual cause.",
            file=sys.stderr,
            flush=True,
        )
    return tuple(
        [other for other in theirs if other not in failed[pe] and pe not in failed[other]]
        for pe, theirs in enumerate(reached)
    )


def _open_local_link(job: Job, pes: list[int]) -> None:
    """Collective. Opens unnamed sockets to `pes`, whose engines then serve their own GPU memory."""
    inbox, sender = socket.socketpair(type=socket.SOCK_DGRAM)
    with inbox, sender:
        outboxes = {pe: os.dup(fd) for pe, fd in job.mesh.exchange(sender.fileno()) if pe in pes}
        if outboxes:
            job.runtime.open_local_link(job.topology.secret, inbox.detach(), outboxes)
