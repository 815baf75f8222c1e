"""One PE's attention on the GPU: chooses among the three kernels, and launches that of ``attention.cu``."""

from collections.abc import Hashable

import numpy

from pyshmem._base import jit
from pyshmem.ops._attention import hopper, mma
from pyshmem.ops._attention.arguments import Grouping, Mask, Scoring, batched
from pyshmem.ops._attention.merge import is_partial
from pyshmem.ops._local.arrays import KERNEL_TYPES, Array, dtype_name

_THREADS, _TILE_QUERIES = 256, 64  # as in attention.cu
_MAX_PREPARED = 256

_prepared: dict[Hashable, mma.Forward] = {}  # by all that decides the kernel and its launch


def attend(
    y: Array, lse: Array, q: Array, k: Array, v: Array, mask: Mask, grouping: Grouping, scoring: Scoring
) -> None:
    """Fill ``y`` and ``lse``, which may be those of `empty_partial`. They may all have a batch axis."""
    arrays = y, lse, q, k, v
    addresses = y.data.ptr, lse.data.ptr, q.data.ptr, k.data.ptr, v.data.ptr
    places = q.data.device_id, *[address % mma.ALIGNMENT for address in addresses]
    key = *[(array.shape, array.strides) for array in arrays], q.dtype, y.dtype, places, grouping, scoring
    if (forward := _prepared.get(key)) is None:
        if not y.size:
            return
        y, lse, q, k, v = batched(*arrays)
        on_tensor_cores = mma.takes(q, k, v, scoring) and y.data.ptr % mma.ALIGNMENT == 0
        if not on_tensor_cores or hopper.is_faster(y, q, v, scoring):
            for entry in zip(y, lse, q, k, v, strict=True):
                if not (on_tensor_cores and hopper.try_attend(*entry, mask, grouping, scoring)):
                    attend_portable(*entry, mask, grouping, scoring)
            return
        if len(_prepared) >= _MAX_PREPARED:
            _prepared.clear()
        forward = _prepared[key] = mma.Forward(y, lse, q, k, v, grouping, scoring)
    forward.launch(*addresses, device_mask(mask))


def device_mask(mask: Mask) -> mma.DeviceMask:
    return mma.DeviceMask(mask.same_for_all or mask.table.get())


def attend_portable(
    y: Array, lse: Array, q: Array, k: Array, v: Array, mask: Mask, grouping: Grouping, scoring: Scoring
) -> None:
    """One entry of a batch, for any GPU, element type, width and alignment."""
    (queries, heads, width), value_width = q.shape, v.shape[2]
    columns = 64 if value_width <= 64 else 128
    element, result = (KERNEL_TYPES[dtype_name(array.dtype)] for array in (q, y))
    defines = (f"ELEMENT={element}", f"RESULT={result}", f"VALUE_COLUMNS={columns}")
    grid = (-(-queries // _TILE_QUERIES) * heads, -(-value_width // columns))
    arguments = (
        *map(_heads, (y, lse, q, k, v)),
        mask.table.get(),
        numpy.array([tuple(grouping)], "i4,i4"),
        *map(numpy.int64, (queries, len(k), heads, width, value_width)),
        *map(numpy.float64, (scoring.scale, scoring.softcap or 0)),
        numpy.bool_(is_partial(y, lse)),
    )
    jit.load("ops/attention.cu", "attention", defines)(grid, (_THREADS,), arguments)


def _heads(array: Array) -> Array:
    tokens, heads = array.strides[:2]
    return numpy.array([(array.data.ptr, tokens // array.itemsize, heads // array.itemsize)], "u8,i8,i8")
