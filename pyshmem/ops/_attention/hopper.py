"""Attention on a Hopper GPU, for 16-bit floats: launches ``attention_hopper.cu``, after its scheduler."""

import math
import struct
from typing import NamedTuple

from pyshmem.ops._attention.arguments import MIN_SCALE, SPANS_BYTES
from pyshmem.ops._attention.launch import (
    HOPPER_ARCH,
    MASK_FORMAT,
    DeviceMask,
    Inputs,
    Kernel,
    Strided,
    defines_of,
    lay_out,
)
from pyshmem.ops._local.arrays import KERNEL_TYPES
from pyshmem.ops._vendor.tensor_map import PANEL_COLUMNS, tensor_map

# Queries and keys in a tile, by the greater width. Narrow heads are bound by the softmax, so they get a third
# warpgroup; wide ones get what shared memory holds.
_TILES = {64: (192, 128), 128: (128, 128), 192: (128, 80), 256: (128, 48)}
_SECTION_BYTES = 32 << 20  # of keys and values that stay in L2
# A block fills its SM, so it exits after about 0.2 ms of key tiles. Other streams' kernels can then start.
_QUOTA = 128
_MAX_DECODED_QUERIES = 64

# These follow attention_schedule.cu and attention_stream.cuh.
_SCHEDULE = "4P2i"
_SCHEDULING = struct.Struct(MASK_FORMAT + _SCHEDULE + "4i8x")
_PROBLEM = struct.Struct(_SCHEDULE + "P3qP3q9if")
_SCHEDULING_WARPS, _BAND = 4, 256
_TILE_BYTES, _RUN_BYTES, _COUNTER_BYTES = 16, 8, 4


class Variant(NamedTuple):
    """One compilation of the kernel."""

    element: str
    width: int
    value_width: int
    tile_queries: int
    tile_keys: int
    scale_sign: int
    shared_bytes: int


def can_map(*arrays: Strided) -> bool:
    """Whether tensor maps can describe these aligned arrays."""
    return all(min(*array.shape, *array.steps) > 0 for array in arrays)


def is_faster(inputs: Inputs, y: Strided, lse: Strided) -> bool:
    """Whether the kernel takes a call that suits the tensor cores, and beats Ampere's.

    It has twice the rate, but neither packs a group's heads into one tile nor divides the keys among blocks.
    """
    gpu, (entries, queries, heads, _) = inputs.gpu, inputs.q.shape
    takes = gpu.is_hopper and not inputs.scoring.softcap and len(lse.shape) == 3
    is_large = queries > _MAX_DECODED_QUERIES and 2 * entries * -(-queries // 128) * heads >= gpu.sms
    return takes and is_large and can_map(y, inputs.q, inputs.k, inputs.v)


class Scheduler:
    """Finds out on the GPU which tiles of keys each tile of queries visits."""

    def __init__(self, queries: int, keys: int, rows: int, columns: int) -> None:
        self._find_runs = Kernel("ops/attention_schedule.cu", "find_runs", (32 * _SCHEDULING_WARPS,))
        self._sort_tiles = Kernel("ops/attention_schedule.cu", "sort_tiles", (_BAND,))
        # Each of a query's four ends can begin two runs.
        self.tiles, self._runs = -(-queries // rows), min(-(-keys // columns), 8 * rows + 1)
        tables = (self.tiles * size for size in (rows * SPANS_BYTES, _TILE_BYTES, self._runs * _RUN_BYTES))
        self._offsets, self.scratch_bytes = lay_out(*tables, _COUNTER_BYTES)
        self._lengths = queries, keys, rows, columns

    def launch(self, scratch: int, mask: DeviceMask) -> tuple[int, ...]:
        """Returns the fields of the Schedule."""
        schedule = *[scratch + offset for offset in self._offsets], self.tiles, self._runs
        problem = _SCHEDULING.pack(*mask.fields(), *schedule, *self._lengths)
        self._find_runs((-(-self.tiles // _SCHEDULING_WARPS),), problem)
        if mask.table:  # Otherwise no query sees more keys than the next.
            self._sort_tiles((-(-self.tiles // _BAND),), problem)
        return schedule


class Forward:
    def __init__(self, inputs: Inputs, y: Strided, lse: Strided) -> None:
        (entries, queries, heads, width), (_, keys, _, value_width) = inputs.q.shape, inputs.v.shape
        scale, all_heads = inputs.scoring.scale, entries * heads
        variant = choose_variant(inputs.dtype, width, value_width, scale < 0)
        rows, columns = variant.tile_queries, variant.tile_keys
        block, defines = (128 * (rows // 64 + 1),), defines_of(variant._asdict())
        self._kernel = Kernel(
            "ops/attention_hopper.cu", "attention", block, defines, variant.shared_bytes, HOPPER_ARCH
        )
        self._scheduler = Scheduler(queries, keys, rows, columns)
        self.scratch_bytes = self._scheduler.scratch_bytes
        self._mapped = (*y, rows), (*inputs.q, rows), (*inputs.k, columns), (*inputs.v, columns)

        section = inputs.grouping.size * max(_SECTION_BYTES // (2 * keys * (width + value_width)), 1)
        self._sizes = (
            *inputs.grouping,
            queries,
            heads,
            value_width,
            all_heads,
            min(section, all_heads),
            _QUOTA,
        )
        self._lse_strides, self._v_strides = lse.batch, inputs.v.batch
        self._scale = max(abs(scale) / math.log(2), MIN_SCALE)
        self._tasks, self._quota_keys = self._scheduler.tiles * all_heads, columns * _QUOTA
        self._resident = min(inputs.gpu.sms, self._tasks)

    def launch(self, y: int, lse: int, q: int, k: int, v: int, scratch: int, mask: DeviceMask) -> None:
        schedule = self._scheduler.launch(scratch, mask)
        maps = [tensor_map(address, *rest) for address, rest in zip((y, q, k, v), self._mapped, strict=True)]
        leaving = min(self._tasks * mask.mean_keys // self._quota_keys, self._tasks - self._resident)
        arrays = lse, *self._lse_strides, v, *self._v_strides
        problem = _PROBLEM.pack(*schedule, *arrays, *self._sizes, leaving, self._scale)
        self._kernel((leaving + self._resident,), b"".join(maps), problem)


def choose_variant(dtype: str, width: int, value_width: int, negative_scale: bool) -> Variant:
    width, value_width = (-(-each // PANEL_COLUMNS) * PANEL_COLUMNS for each in (width, value_width))
    widest = max(width, value_width)
    queries, keys = _TILES[widest]
    # Two buffers of each tile, and a KiB for barriers. The kernel asserts this size.
    shared = 2 * 2 * (queries * widest + keys * (width + value_width)) + 1024
    return Variant(
        KERNEL_TYPES[dtype], width, value_width, queries, keys, -1 if negative_scale else 1, shared
    )
