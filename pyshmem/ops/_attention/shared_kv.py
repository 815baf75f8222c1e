"""Where all PEs are on one GPU, they can all read one copy of the keys and values."""

import math

import numpy

from pyshmem import _core
from pyshmem._api import query
from pyshmem._api.arrays import empty
from pyshmem._api.teams import TEAM_WORLD
from pyshmem._cuda.capture import keep, recorded_choice
from pyshmem._runtime.job import JobLocal
from pyshmem.ops._layout import Layout, along
from pyshmem.ops._local.arrays import Array

_buffer: JobLocal[list[Array]] = JobLocal(lambda _: [])  # empty until it is needed


def share(*arrays: tuple[Array, Layout]) -> list[Array]:
    """The whole of each array, from its parts. A collective of the world, on its stream.

    Array i lies in PE i's copy of one symmetric buffer. The next operation's agreement waits until all PEs
    have finished reading it.
    """
    me, held = query.my_pe(), _buffer.get()
    sizes = [math.prod(layout.shape) * part.itemsize for part, layout in arrays]
    if not held or held[0].size < max(sizes):
        held.clear()  # so that its memory can be used again, unless a graph holds it
        held.append(empty(max(sizes), numpy.uint8, device="cuda"))
    buffer, wholes = keep(recorded_choice(__name__, held[0])), []
    for holder, ((part, layout), size) in enumerate(zip(arrays, sizes, strict=True)):
        whole = buffer[:size].view(part.dtype).reshape(layout.shape)
        _core.put(whole[along(layout.axis, layout.parts[me])], part, holder)
        wholes.append(query.ptr(whole, holder))
    _core.agree_on_stream(TEAM_WORLD, "the sharing of keys and values")
    return wholes
