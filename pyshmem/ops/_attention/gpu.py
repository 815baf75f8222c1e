"""One PE's attention on the GPU: chooses among the three kernels, and launches that of ``attention.cu``."""

import functools
from typing import Protocol

import numpy

from pyshmem._base import jit
from pyshmem.ops._attention import hopper, launch, mma
from pyshmem.ops._attention.arguments import Grouping, Mask, Scoring, batched
from pyshmem.ops._attention.launch import ALIGNMENT, DeviceMask, Gpu, Inputs, Strided
from pyshmem.ops._attention.merge import is_partial
from pyshmem.ops._layout import Shape
from pyshmem.ops._local.arrays import KERNEL_TYPES, Array, DType, dtype_name, namespace

_THREADS, _TILE_QUERIES = 256, 64  # as in attention.cu


class Forward(Protocol):
    scratch_bytes: int

    def launch(self, y: int, lse: int, q: int, k: int, v: int, scratch: int, mask: DeviceMask) -> None: ...


def attend(
    y: Array, lse: Array, q: Array, k: Array, v: Array, mask: Mask, grouping: Grouping, scoring: Scoring
) -> None:
    """Fill ``y`` and ``lse``, which may be those of `empty_partial`. They may all have a batch axis."""
    if not y.size:
        return
    arrays = y, lse, q, k, v
    addresses = at_y, _, at_q, at_k, at_v = y.data.ptr, lse.data.ptr, q.data.ptr, k.data.ptr, v.data.ptr
    gpu = launch.describe_gpu(q.data.device_id)
    if gpu and q.itemsize == 2 and (at_y | at_q | at_k | at_v) % ALIGNMENT == 0:
        geometry = [(array.shape, array.strides, array.itemsize) for array in arrays]
        if forward := _prepare(gpu, q.dtype, grouping, scoring, *geometry):
            scratch = namespace("cuda").cuda.alloc(forward.scratch_bytes)
            return forward.launch(*addresses, scratch.ptr, device_mask(mask))
    y, lse, q, k, v = batched(*arrays)
    for entry in zip(y, lse, q, k, v, strict=True):
        attend_portable(*entry, mask, grouping, scoring)


def prepare_forward(inputs: Inputs, y: Strided, lse: Strided) -> Forward:
    """For a call that suits the tensor cores."""
    return hopper.Forward(inputs, y, lse) if hopper.is_faster(inputs, y, lse) else mma.Forward(inputs, y, lse)


def device_mask(mask: Mask) -> DeviceMask:
    if spans := mask.same_for_all:
        return DeviceMask(spans, mean_keys=spans[1] - spans[0] + spans[3] - spans[2])
    return DeviceMask(table=mask.table.get().data.ptr, mean_keys=mask.mean_keys)


@functools.lru_cache(maxsize=256)
def _prepare(
    gpu: Gpu, dtype: DType, grouping: Grouping, scoring: Scoring, *geometry: tuple[Shape, Shape, int]
) -> Forward | None:
    batch = (1,) * (4 - len(geometry[0][0]))
    y, lse, q, k, v = (
        Strided((*batch, *shape), tuple(stride // size for stride in (*batch, *strides)))
        for shape, strides, size in geometry
    )
    inputs = Inputs(gpu, dtype_name(dtype), q, k, v, grouping, scoring)
    return prepare_forward(inputs, y, lse) if inputs.suit_tensor_cores() else None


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
