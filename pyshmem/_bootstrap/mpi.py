"""The bootstrap over MPI. A job uses MPI for nothing else."""

import contextlib
import os
import re
import sys
from collections.abc import Callable
from typing import Any, Self, SupportsFloat

from pyshmem._base import launcher
from pyshmem._bootstrap import deadline
from pyshmem._bootstrap.interface import MIN_START_SECONDS, Bootstrap
from pyshmem._system import limits

_MPI_DESCRIPTORS = 24  # about as many as MPI opens when it starts


class MpiBootstrap(Bootstrap):
    def __init__(self, comm: Any) -> None:
        """`comm` is None for a job of one PE, which then needs no MPI library."""
        self._comm = comm
        if comm is None:
            super().__init__(0, 1, launcher_rank=0)
        else:
            super().__init__(comm.rank, comm.size, sys.modules["mpi4py.MPI"].COMM_WORLD.rank)

    @classmethod
    def from_communicator(cls, comm: Any, on_peers: Callable[[int], None]) -> Self:
        from mpi4py import MPI

        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise TypeError(f"comm must be an mpi4py intracommunicator, not {comm!r}")
        if launcher.own_mpi_world():
            on_peers(comm.rank)
        return cls(comm)

    @classmethod
    def from_launcher(cls, timeout: SupportsFloat | None, on_peers: Callable[[int], None]) -> Self:
        """Starts MPI, unless this process is alone and has not imported it."""
        names, launched = launcher.variables(), launcher.size()
        if launched in (None, 1) and "PMIX_RANK" not in os.environ and "mpi4py.MPI" not in sys.modules:
            return cls(None)
        if names and launched != 1 and (rank := os.environ.get(names.rank)):
            on_peers(int(rank))  # MPI takes long enough to start for a Ctrl-C to come meanwhile.
        if "mpi4py.MPI" not in sys.modules and (advice := limits.descriptor_advice(_MPI_DESCRIPTORS)):
            # MPI itself would abort without naming the limit.
            print(f"pyshmem: MPI may not start: {advice}", file=sys.stderr, flush=True)
        with limits.annotating_errors(), deadline.watching_launch(timeout, MIN_START_SECONDS):
            world = _comm_world()
            launcher.claim()  # MPI sets variables of its own, even without a launcher.
            if world.size > 1:
                on_peers(world.rank)
            world.Barrier()
        if names and launched and world.size < launched:
            from mpi4py import MPI

            raise RuntimeError(
                f"the launcher started {launched} processes ({names.size}), "
                f"but MPI sees a job of {world.size}: "
                f"that launcher does not belong to the MPI that mpi4py loaded ({MPI.get_vendor()[0]}). "
                "Start the job with `pyshmem run`, which finds the right one."
            )
        _unlink_mpich_memory()
        return cls(world)

    def _allgather(self, value: Any) -> list[Any]:
        return list(self._comm.allgather(value))

    def _deadline(
        self, timeout: SupportsFloat | None, at_least: float
    ) -> contextlib.AbstractContextManager[None]:
        everyone = sys.modules["mpi4py.MPI"].COMM_WORLD
        awaited = self._comm.group.Translate_ranks(None, everyone.group)
        return deadline.watching(timeout, at_least, everyone.rank, awaited)


def _unlink_mpich_memory() -> None:
    """MPICH removes these files only in its finalize. Once all ranks have mapped them, they need no name."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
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
