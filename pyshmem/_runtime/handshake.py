"""What PEs tell each other before a job starts, and what follows from it."""

import dataclasses
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import SupportsFloat

from pyshmem import _core
from pyshmem._base import settings
from pyshmem._base.errors import MismatchError, TransportError
from pyshmem._base.jit import headers_digest
from pyshmem._base.settings import Settings
from pyshmem._bootstrap import Bootstrap
from pyshmem._memory.heap import GRANULE
from pyshmem._system import host
from pyshmem._version import __version__

# Settings on which PEs must agree, and what users call them.
_SHARED = {
    "transport": "transport",
    "network": "PYSHMEM_NETWORK",
    "connection": "PYSHMEM_CONNECTION",
    "provider": "PYSHMEM_PROVIDER",
    "check": "PYSHMEM_CHECK",
    "trace": "PYSHMEM_TRACE",
    "first_index": "PYSHMEM_TEST_FIRST_INDEX",
}


@dataclass(frozen=True)
class _PeInfo:
    settings: Settings
    host: tuple[str, str, int]  # the machine, the network namespace, and which part of it tests pretend
    cores: set[int]
    gpus: str | None
    addresses: tuple[int, int]  # wanted for each PE's heap, and available for all
    secret: int


@dataclass(frozen=True)
class JobTopology:
    """The PEs of a job, as one of them sees them."""

    settings: Settings  # On one host, `auto` has become `direct`.
    transport_named: bool  # Some PE asked for a transport by name.
    hosts: list[int]  # for each PE, the first PE of its host
    machines: list[int]  # likewise; hosts in one machine's namespaces share its cores, memory and GPUs
    neighbours: list[int]  # the PEs of this one's host, itself included
    launcher_chose: bool  # The launcher chose their GPUs, by giving them different CUDA_VISIBLE_DEVICES.
    interface: str  # to use; empty for whichever is best
    oversubscribed: bool  # The machine has fewer cores than the job has busy threads on it.
    stride: int  # addresses for each PE's CPU heap
    secret: int

    @property
    def direct(self) -> bool:
        """Whether neighbours use loads and stores."""
        return self.settings.transport in ("auto", "direct")


def discover_topology(
    bootstrap: Bootstrap, transport: str | None, timeout: SupportsFloat | None
) -> JobTopology:
    """Collective. Raises on every PE unless all can make one job."""
    # Versions travel as plain text, since another release may be unable to unpickle our classes.
    for pe, theirs in enumerate(versions := bootstrap.gather(version)):
        if theirs != versions[0]:
            raise MismatchError(
                f"PE 0 runs pyshmem {versions[0]} and PE {pe} runs {theirs}; install the same on all hosts"
            )
    infos = bootstrap.gather(lambda: _describe_pe(bootstrap.me, settings.read(transport, timeout)))
    hosts, machines = _first_pes([h.host for h in infos]), _first_pes([h.host[0] for h in infos])
    all_settings = [h.settings if any(hosts) else settings.on_one_host(h.settings) for h in infos]
    _check_compatible(all_settings, hosts)

    own = all_settings[bootstrap.me]
    same_machine = [
        info for info, machine in zip(infos, machines, strict=True) if machine == machines[bootstrap.me]
    ]
    busy_threads = len(same_machine) * (1 if own.transport == "direct" else 2)
    max_neighbours = max(map(hosts.count, set(hosts)))
    return JobTopology(
        settings=own,
        transport_named=any(info.settings.transport != "auto" for info in infos),
        hosts=hosts,
        machines=machines,
        neighbours=[pe for pe, first in enumerate(hosts) if first == hosts[bootstrap.me]],
        launcher_chose=len({h.gpus for h in infos if h.host == infos[bootstrap.me].host}) > 1,
        # PEs that can all use the loopback interface open no port on any other.
        interface=own.interface or ("lo" if len({h.host[:2] for h in infos}) == 1 else ""),
        oversubscribed=busy_threads > len(set.union(*(info.cores for info in same_machine))),
        stride=min(min(h.addresses[0], h.addresses[1] // max_neighbours) for h in infos) // GRANULE * GRANULE,
        secret=infos[0].secret,
    )


def version() -> str:
    """The release, and a digest of what PEs must lay out alike."""
    return f"{__version__} ({headers_digest()[:8]}-{_core.team_offset(_core.MAX_TEAMS):x})"


def _describe_pe(me: int, own: Settings) -> _PeInfo:
    host_key = (*host.identity(), me // own.host_pes if own.host_pes else 0)
    return _PeInfo(
        own,
        host_key,
        os.sched_getaffinity(0),
        os.environ.get("CUDA_VISIBLE_DEVICES"),
        host.address_budget(),
        secrets.randbits(64),
    )


def _first_pes(keys: Sequence[object]) -> list[int]:
    seen: dict[object, int] = {}
    return [seen.setdefault(key, pe) for pe, key in enumerate(keys)]


def _check_compatible(all_settings: list[Settings], hosts: list[int]) -> None:
    first = dataclasses.asdict(all_settings[0])
    for pe, theirs in enumerate(all_settings):
        for field, name in _SHARED.items():
            if (value := getattr(theirs, field)) != first[field]:
                raise MismatchError(f"PE 0 asked for {name} {first[field]!r} and PE {pe} for {value!r}")
    if any(hosts) and first["transport"] in ("direct", "loopback"):
        raise TransportError(
            f"PE 0 and PE {min(filter(None, hosts))} are on different hosts, which "
            f"{first['transport']!r} cannot join; 'auto' can"
        )
