"""Starting and ending a job."""

import atexit
import os
import sys
import time
import traceback
from dataclasses import dataclass
from typing import Any, NoReturn

from . import _bootstrap, _core, _host, _job, _settings, _teams
from ._chunks import add_chunk
from ._errors import MismatchError, SharedFailure, TransportError
from ._heap import GRANULE, SymmetricHeap
from ._mesh import Mesh

# How long a failing PE lets the others report before it has the launcher kill them.
_GRACE_SECONDS = 1.0


@dataclass(frozen=True)
class _Hello:
    settings: _settings.Settings
    host: str
    cores: set[int]
    address_budget: int


def init(comm: Any = None, *, transport: str | None = None, timeout: float | None = None) -> None:
    """Starts this PE, together with all others. Does nothing if it is running with these settings.

    `comm` is an mpi4py communicator; by default, the whole job. `transport` and `timeout` (in seconds, 0
    for no limit) override PYSHMEM_TRANSPORT and PYSHMEM_TIMEOUT.
    """
    if job := _job.running():
        asked = _settings.read(
            transport or job.settings.transport, job.settings.timeout if timeout is None else timeout
        )
        if comm is not None or asked != job.settings:
            raise RuntimeError(
                "pyshmem is already running; call finalize() before init() with other settings"
            )
        return

    world = _bootstrap.join(comm)
    if world.n > _core.MAX_PES:
        raise ValueError(f"a job may have at most {_core.MAX_PES} PEs, not {world.n}")
    hellos = world.gather(
        lambda: _Hello(
            _settings.read(transport, timeout),
            _host.identity(),
            os.sched_getaffinity(0),
            _host.address_budget(world.n),
        )
    )
    _check_compatible(hellos)
    _job.activate(_start(world, hellos))
    _teams.start()
    atexit.unregister(_finalize_at_exit)
    atexit.register(_finalize_at_exit)


def _check_compatible(hellos: list[_Hello]) -> None:
    transport = hellos[0].settings.transport
    for pe, hello in enumerate(hellos):
        if (theirs := hello.settings.transport) != transport:
            raise MismatchError(f"PE 0 asked for transport {transport!r} and PE {pe} for {theirs!r}")
        if hello.host != hellos[0].host:
            raise TransportError(f"PE 0 and PE {pe} are on different hosts, which {transport!r} cannot join")


def _start(world: _bootstrap.World, hellos: list[_Hello]) -> _job.Job:
    settings = hellos[world.me].settings
    direct = settings.transport == "direct"
    busy_threads = world.n * (1 if direct else 2)
    stride = min(hello.address_budget for hello in hellos) // GRANULE * GRANULE

    mesh = Mesh(world, settings.timeout and max(settings.timeout, 60))
    memory = _core.Heap(world.me, world.n, stride, None)
    try:
        add_chunk(memory, mesh, _core.CPU_RESERVED_BYTES, commits_ram=False)
    except SharedFailure as failure:
        raise failure.error from None
    runtime = _core.Runtime(
        memory,
        me=world.me,
        direct=direct,
        timeout_ns=settings.timeout_ns,
        crowded=busy_threads > len(set.union(*(hello.cores for hello in hellos))),
        sockets=mesh.descriptors(),
        hosts=[pe // (settings.host_pes or world.n) for pe in range(world.n)],
        first_index=settings.first_index,
        seed=settings.unruly_seed,
    )
    heap = SymmetricHeap(memory, runtime, mesh, _core.CPU_RESERVED_BYTES, on_gpu=False)
    return _job.Job(world.me, world.n, settings, mesh, runtime, {"cpu": heap})


def finalize() -> None:
    """Completes all pending work and ends this PE's part in the job, together with all others.

    Runs at exit too. Symmetric arrays stay readable, as private ones. Does nothing if no job is running.
    """
    job = _job.running()
    if job is None:
        return
    try:
        if not job.runtime.reported:
            with _job.committed("finalize"):
                job.quiet_all()
                job.runtime.leave()
    finally:
        _close(job)


def _close(job: _job.Job) -> None:
    job.runtime.close()
    for queue_pair in job.queue_pairs:
        queue_pair.close()
    _job.activate(None)
    job.cache.clear()
    job.mesh.close()


def _finalize_at_exit() -> None:
    job = _job.running()
    if job is None or job.pid != os.getpid():
        return
    if uncaught := _uncaught():
        job.runtime.fail(f"PE {job.me} ended with {traceback.format_exception_only(uncaught)[-1].strip()}")
        _close(job)
        _await_peers(job)
        _bootstrap.abort_at_exit(1)
        return
    try:
        finalize()
    except BaseException:
        traceback.print_exc(limit=0)
        _await_peers(job)
        _bootstrap.abort(1)


def _uncaught() -> BaseException | None:
    """The exception that is ending the program. Shells and test runners record ones that they survive."""
    error: BaseException | None = getattr(sys, "last_value", None)
    trace = getattr(sys, "last_traceback", None)
    reached_the_top = trace is not None and trace.tb_frame.f_back is None
    return error if reached_the_top and not hasattr(sys, "ps1") else None


def _await_peers(job: _job.Job) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while not job.runtime.all_closed and time.monotonic() < deadline:
        time.sleep(0.01)


def global_exit(status: int = 0) -> NoReturn:
    """Ends every PE of the job now, with this exit status."""
    if job := _job.running():
        job.runtime.fail(f"PE {job.me} called global_exit({status})")  # releases waiting kernels
    _bootstrap.abort(status)
