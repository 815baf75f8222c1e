"""How PEs first find each other, and the sockets that then connect them.

Start-up uses only the `Bootstrap` interface, and `join` alone chooses its implementation.
"""

from collections.abc import Callable
from typing import Any, SupportsFloat, SupportsIndex

from pyshmem._base import launcher
from pyshmem._bootstrap.interface import Bootstrap
from pyshmem._bootstrap.mpi import MpiBootstrap
from pyshmem._bootstrap.store import Store, StoreBootstrap

__all__ = ["Bootstrap", "Store", "join"]


def join(
    timeout: SupportsFloat | None,
    on_peers: Callable[[int], None],
    comm: Any = None,
    store: Store | None = None,
    rank: SupportsIndex | None = None,
    n_pes: SupportsIndex | None = None,
) -> Bootstrap:
    """Returns the bootstrap for the PEs of `comm` or `store`; by default, for the launcher's job.

    Calls `on_peers` with this PE's rank as soon as other processes may be waiting for it.
    """
    if any(given is not None for given in (store, rank, n_pes)):
        if comm is not None:
            raise TypeError("init takes a comm or a store, not both")
        return StoreBootstrap.from_store(store, rank, n_pes, timeout, on_peers)
    if comm is not None:
        return MpiBootstrap.from_communicator(comm, on_peers)
    if launcher.is_child():
        return MpiBootstrap(None)
    if launcher.variables() == launcher.TORCHRUN:
        return MpiBootstrap(None) if launcher.size() == 1 else StoreBootstrap.from_torchrun(timeout, on_peers)
    return MpiBootstrap.from_launcher(timeout, on_peers)
