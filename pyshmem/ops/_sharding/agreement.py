"""How the PEs of an operation make sure that they are making the same call.

On the CPU, every call is compared in a barrier. On the GPU, only a new call is compared on the host. A known
call is compared by a kernel, which a graph can capture.
"""

import functools
import random
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from pyshmem import _core
from pyshmem._api.teams import Team
from pyshmem._cuda.gpu import current_gpu
from pyshmem._runtime.job import JobLocal
from pyshmem.ops._local.arrays import Array, namespace
from pyshmem.ops._sharding import replicas

# A new call may load kernels, and a load waits for all that are running. If two threads did that on two PEs,
# each could wait for a kernel that waits for the other.
_load_lock = threading.RLock()
_backoff = random.Random()
_MAX_BACKOFF_SECONDS = 0.002
# A stream and an event for each team, by the team's slot.
_side_streams: JobLocal[dict[int, tuple[Any, Any]]] = JobLocal(lambda _: {})


def agree_on_host(team: Team, description: str, flags: int = 0) -> int:
    """A barrier that compares ``description``, and returns the bitwise AND of all members' ``flags``."""
    return team._member().handle.agree(description, flags)


def agree_on_host_and_stream(team: Team, description: str, replicated: Mapping[str, Array]) -> None:
    """Compare a call that is new on the GPU.

    A peer that is repeating a known call compares only on its stream, so this one is offered there too. No
    kernel of this PE waits until all have arrived on the host.
    """
    sampled = replicas.kernel_arguments(replicated)
    _core.agree_on_stream(team, description, _core.Stage.OFFER, *sampled)
    agree_on_host(team, description)
    _core.agree_on_stream(team, description, _core.Stage.FINISH, *sampled)


def acquire_load_lock(team: Team, description: str, cleanups: list[Callable[[], object]]) -> None:
    """Returns once every member holds its own load lock.

    Unless all of them get it, all release it and try again, so no PE holds the lock while it waits for
    another's.
    """
    while not agree_on_host(team, description, acquired := _load_lock.acquire(blocking=False)):
        if acquired:
            _load_lock.release()
        time.sleep(_backoff.uniform(0, _MAX_BACKOFF_SECONDS))
    cleanups.append(_load_lock.release)


def compare_on_stream(
    team: Team, description: str, replicated: Mapping[str, Array], cleanups: list[Callable[[], object]]
) -> None:
    """Compare a known call in a kernel.

    Through queue pairs that takes a round trip, so it runs on a side stream, beside the call's own work.
    """
    arguments = team, description, _core.Stage.WHOLE, *replicas.kernel_arguments(replicated)
    if current_gpu().direct:
        return _core.agree_on_stream(*arguments)
    caller = namespace("cuda").cuda.get_current_stream()
    side_stream, event = _get_side_stream(team)
    _core.follow_team(team)  # The team's last operation may still be using the workspace, on another stream.
    side_stream.wait_event(caller.record(event))
    with side_stream:
        _core.agree_on_stream(*arguments)
    cleanups.append(functools.partial(_core.follow_team, team))


def _get_side_stream(team: Team) -> tuple[Any, Any]:
    streams, slot = _side_streams.get(), team._member().slot
    if slot not in streams:
        cuda = namespace("cuda").cuda
        streams[slot] = cuda.Stream(non_blocking=True, priority=-1), cuda.Event(disable_timing=True)
    return streams[slot]


def compare_values(team: Team, name: str, replicated: Mapping[str, Array], device: str, whole: bool) -> None:
    """Compare checksums of the replicated operands on the host: of all their values, or of a sample."""
    sums = (
        f"{role} {replicas.checksum(array, device) if whole else replicas.sampled_checksum(array):x}"
        for role, array in replicated.items()
    )
    agree_on_host(
        team, f"{name}() with the checksums {', '.join(sums)} (these operands must be the same on every PE)"
    )
