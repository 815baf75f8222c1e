"""The one way in which tensor operations move data: every PE fetches rows of a split array."""

from typing import TYPE_CHECKING

import pyshmem as shmem
from pyshmem import _job
from pyshmem.ops._exchange_plan import Needs, needed_shape, plan_exchange
from pyshmem.ops._layout import Layout
from pyshmem.ops._local import Array, device_of, namespace
from pyshmem.ops._workspace import HostWorkspace

if TYPE_CHECKING:
    from pyshmem.ops._workspace_gpu import DeviceWorkspace

_INBOX_BYTES = 16 << 20
_SLOT_UNIT = 64 << 10


def fetch(part: Array, layout: Layout, needs: Needs, out: Array | None = None) -> Array:
    """Return the rows ``needs[my_pe()]`` of the array of which this PE holds ``part``.

    Collective: the PEs must already have agreed on ``layout`` and ``needs``. Rows outside the array are not
    written. Without ``out``, a PE that needs exactly its own rows gets ``part`` itself.
    """
    me, device = shmem.my_pe(), device_of(part)
    if out is None and needs[me] == (layout.parts[me],):
        out = part
    elif out is None:
        out = namespace(device).empty(needed_shape(layout, needs[me]), part.dtype)
    space = workspace(device)
    space.run(plan_exchange(layout, part.itemsize, needs, me, space.slot), part, out)
    return out


def workspace(device: str) -> "HostWorkspace | DeviceWorkspace":
    """The job's workspace on ``device``. The first call allocates it, collectively."""
    spaces: dict[str, HostWorkspace | DeviceWorkspace] = _job.current().cache.setdefault(__name__, {})
    if device not in spaces:
        slot = max(_INBOX_BYTES // shmem.n_pes() // _SLOT_UNIT, 1) * _SLOT_UNIT
        if device == "cpu":
            spaces[device] = HostWorkspace(slot)
        else:
            from pyshmem.ops import _workspace_gpu  # imports CuPy

            spaces[device] = _workspace_gpu.DeviceWorkspace(slot)
    return spaces[device]
