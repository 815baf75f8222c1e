"""Attention on the tensor cores of Ampere and later, for 16-bit floats: launches ``attention_mma.cu``."""

import math
import struct

from pyshmem.ops._attention.arguments import SPANS_BYTES
from pyshmem.ops._attention.launch import (
    INPUTS_FORMAT,
    DeviceMask,
    Inputs,
    Kernel,
    Strided,
    Variant,
    defines_of,
    lay_out,
    matrix_bytes,
    scoring_kind,
)
from pyshmem.ops._attention.merge import GpuMerge
from pyshmem.ops._local.arrays import KERNEL_TYPES

_MIN_PART_TILES = 2  # Blocks that divide the keys each take at least this many tiles.
_WARP_REGISTERS, _SM_REGISTERS = 32 * 256, 1 << 16
_PROBLEM = struct.Struct(INPUTS_FORMAT + 3 * "P3q")


class Forward:
    """``y`` and ``lse`` may be those of `empty_partial`."""

    def __init__(self, inputs: Inputs, y: Strided, lse: Strided) -> None:
        (entries, queries, _, width), (_, keys, key_heads, value_width) = inputs.q.shape, inputs.v.shape
        gpu, rows = inputs.gpu, queries * inputs.grouping.size
        variant = choose_variant(inputs.dtype, width, value_width, scoring_kind(inputs.scoring), rows)
        blocks = -(-rows // variant.tile_queries) * key_heads * entries
        resident = gpu.sms * min(
            gpu.shared_bytes // variant.shared_bytes, _SM_REGISTERS // _WARP_REGISTERS // variant.warps
        )
        parts = max(min(resident // blocks, keys // (variant.tile_keys * _MIN_PART_TILES)), 1)
        block, defines = (32 * variant.warps,), defines_of(variant._asdict())
        self._kernel = Kernel("ops/attention_mma.cu", "attention", block, defines, variant.shared_bytes)
        self._grid, self._pack_inputs = (blocks, parts), inputs.packer()
        self._merge, self.scratch_bytes = None, 0
        if parts > 1:
            partial = Strided.dense(*y.shape), Strided.dense(*y.shape[:3], 2)
            sizes = [math.prod(each.shape) for each in partial]
            result = inputs.dtype if len(lse.shape) == 3 else "float32"
            self._merge = GpuMerge(result, y, lse, *partial, parts, sizes)
            (_, self._lse_offset), self.scratch_bytes = lay_out(*(4 * parts * size for size in sizes))
            y, lse = partial
        self._is_partial, self._y_strides, self._lse_strides = len(lse.shape) == 4, y.batch, lse.batch

    def launch(self, y: int, lse: int, q: int, k: int, v: int, scratch: int, mask: DeviceMask) -> None:
        filled, its_lse = (scratch, scratch + self._lse_offset) if self._merge else (y, lse)
        results = (filled, *self._y_strides), (0, 0, 0, 0)
        narrow, wide = results[::-1] if self._is_partial else results
        inputs = self._pack_inputs(q, k, v, mask)
        self._kernel(self._grid, _PROBLEM.pack(*inputs, *narrow, *wide, its_lse, *self._lse_strides))
        if self._merge:
            self._merge.launch(y, lse, filled, its_lse)


def choose_variant(dtype: str, width: int, value_width: int, scoring: str, rows: int) -> Variant:
    """Every one fits the 99 KiB that all these GPUs give a block."""
    widest = max(width, value_width)
    # With two strips of rows, a warp reads each key half as often. Wide heads leave no registers for that.
    warps, queries = (1, 16) if rows <= 16 else (4, 64) if rows <= 64 or widest > 128 else (4, 128)
    keys = 32 if widest > 192 else 128 if widest <= 64 and queries == 128 else 64
    shared = matrix_bytes(queries + keys, width) + matrix_bytes(keys, value_width) + queries * SPANS_BYTES
    return Variant(KERNEL_TYPES[dtype], width, value_width, scoring, warps, queries, keys, 1, shared)
