"""Ends a process without waiting in MPI_Finalize for PEs that will never call it.

This depends on whether the process runs MPI, not on how its job started.
"""

import sys
from typing import NoReturn

from pyshmem import _core
from pyshmem._base import launcher


def find_library() -> bool:
    """Lets the core abort MPI without Python's help. Returns whether MPI is running."""
    if world := launcher.mpi_world():
        _core.find_mpi_library(sys.modules["mpi4py.MPI"].__file__ or "", world.handle)
    return bool(world)


def postpone_finalize() -> bool:
    """Returns whether mpi4py will now let Python end without waiting for the other processes."""
    return not find_library() or _core.postpone_mpi_finalize()


def abort(status: int) -> NoReturn:
    """Ends the whole job. An ordinary exit would wait in MPI for the other PEs."""
    _core.set_exit_deadline(status)  # MPI waits to be killed by the launcher, which a broken link prevents.
    if (first := _core.pending_exit_status()) is not None:
        status = first
    if world := launcher.own_mpi_world():
        _core.exit_if_launcher_follows(status)
        world.Abort(status)
    _core.exit_now(status)


def abort_at_exit(status: int) -> None:
    """As `abort`, but only once Python has run its other exit handlers and closed its files."""
    _core.set_exit_deadline(status)
    _core.take_over_exit(False)
    if launcher.own_mpi_world() and not postpone_finalize():
        from mpi4py.run import set_abort_status

        set_abort_status(status)
