"""How PEs first find each other. This is all that MPI does for a job."""

import contextlib
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from . import _core
from ._errors import TransportError

T = TypeVar("T")

# Where launchers give the job's size, and the rank. Slurm's count only in a step, not in the batch script.
_SIZE_VARIABLES = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}


@dataclass(frozen=True)
class World:
    me: int
    n: int
    comm: Any  # None for a lone PE that has no MPI

    def gather(self, compute: Callable[[], T]) -> list[T]:
        """Every PE's result. If `compute` raises on any PE, this does on all, and none is left waiting."""
        if self.comm is None:
            return [compute()]
        try:
            mine = compute()
        except Exception as error:
            self.comm.allgather((False, (type(error).__name__, str(error))))
            raise
        outcomes = self.comm.allgather((True, mine))
        for pe, (succeeded, outcome) in enumerate(outcomes):
            if not succeeded:
                name, text = outcome
                if shared := {"TransportError": TransportError, "MemoryError": MemoryError}.get(name):
                    raise shared(f"on PE {pe}: {text}")
                raise RuntimeError(f"PE {pe} could not start: {name}: {text}")
        return [outcome for _, outcome in outcomes]


def _size_variable() -> str | None:
    return next((name for name in _SIZE_VARIABLES if name in os.environ), None)


def launcher_rank() -> str | None:
    """The rank that a launcher has given this process, if one started it."""
    variable = _size_variable()
    return os.environ.get(_SIZE_VARIABLES[variable], "0") if variable else os.environ.get("PMIX_RANK")


def join(comm: Any, awaited: Callable[[int], None]) -> World:
    """The PEs of `comm`; by default, of the launcher's job, or this process alone.

    Calls `awaited` with this one's rank as soon as it is clear that there are other processes.
    """
    if comm is not None:
        from mpi4py import MPI

        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise TypeError(f"comm must be an mpi4py intracommunicator, not {comm!r}")
        if _shared_world():
            awaited(comm.rank)
        return World(comm.rank, comm.size, comm)

    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise RuntimeError(
            f"torchrun started {os.environ['WORLD_SIZE']} processes, and pyshmem cannot join them. "
            "Start the job with `pyshmem run`, or pass comm=MPI.COMM_SELF to make each a job of one PE."
        )
    variable = _size_variable()
    launched = int(os.environ[variable]) if variable else None
    if launched in (None, 1) and "PMIX_RANK" not in os.environ and "mpi4py.MPI" not in sys.modules:
        return World(0, 1, None)

    if launched and launched > 1 and (rank := os.environ.get(_SIZE_VARIABLES[str(variable)])):
        awaited(int(rank))  # MPI takes long enough to start for a Ctrl-C to come meanwhile.
    world = _comm_world()
    if world.size > 1:
        awaited(world.rank)
    if launched is not None and world.size < launched:
        from mpi4py import MPI

        raise RuntimeError(
            f"the launcher started {launched} processes ({variable}), but MPI sees a job of {world.size}: "
            f"that launcher does not belong to the MPI that mpi4py loaded ({MPI.get_vendor()[0]}). "
            "Start the job with `pyshmem run`, which finds the right one."
        )
    world.Barrier()
    _unlink_mpich_memory()
    return World(world.rank, world.size, world)


def _unlink_mpich_memory() -> None:
    """MPICH removes these files only in its finalize. Once all ranks have mapped them, they need no name."""
    with open("/proc/self/maps", "rb") as maps:
        for path in set(re.findall(rb" (/dev/shm/mpich_\w+)$", maps.read(), re.MULTILINE)):
            with contextlib.suppress(OSError):
                os.unlink(path)


def _comm_world() -> Any:
    from mpi4py import MPI

    if MPI.Is_finalized():
        raise RuntimeError("MPI has been finalized, so no job can start")
    if not MPI.Is_initialized():
        MPI.Init_thread()
    return MPI.COMM_WORLD


def _shared_world() -> Any:
    """MPI's world, if it is running and has other processes."""
    mpi = sys.modules.get("mpi4py.MPI")
    running = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
    return mpi.COMM_WORLD if mpi is not None and running and mpi.COMM_WORLD.size > 1 else None


def abort(status: int) -> NoReturn:
    """Ends the whole job. An ordinary exit would wait in MPI for the other PEs."""
    _core.limit_life(status)  # MPI waits to be killed by the launcher, which a broken link prevents.
    if (first := _core.life_limited()) is not None:
        status = first
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    if world := _shared_world():
        world.Abort(status)
    os._exit(status)


def abort_at_exit(status: int) -> None:
    """The same, but only once Python has run its other exit handlers and closed its files."""
    if _shared_world():
        from mpi4py.run import set_abort_status

        set_abort_status(status)
