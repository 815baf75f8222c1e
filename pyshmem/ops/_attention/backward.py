"""Attention's backward pass on the tensor cores, for 16-bit floats: launches Hopper's kernel or Ampere's."""

import struct

from pyshmem.ops._attention.arguments import SPANS_BYTES
from pyshmem.ops._attention.hopper import can_map
from pyshmem.ops._attention.launch import (
    HOPPER_ARCH,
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
from pyshmem.ops._local.arrays import KERNEL_TYPES
from pyshmem.ops._vendor.tensor_map import tensor_map

MAX_HOPPER_WIDTH = 128
_SECTION_BYTES, _LAST_SECTION_BYTES = 16 << 20, 96 << 20  # of queries and their gradients

# These follow attention_backward.cuh.
_PROBLEM = struct.Struct(INPUTS_FORMAT + 6 * "P3q" + "5P2i")
_STATISTICS_BYTES, _COVERAGE_BYTES = 8, 32
_GROUP_TILES, _TILE_THREADS = 32, 256


class Backward:
    """Fills dense gradients of q, k and v. ``y`` and ``lse`` may be over more keys than these."""

    def __init__(self, inputs: Inputs, y: Strided, lse: Strided, dy: Strided) -> None:
        gpu, q, k, v = inputs.gpu, inputs.q, inputs.k, inputs.v
        (entries, queries, heads, width), (_, keys, key_heads, value_width) = q.shape, v.shape
        dq, dk, dv = (Strided.dense(*each.shape) for each in (q, k, v))
        sizes = inputs.dtype, width, value_width, scoring_kind(inputs.scoring)
        on_hopper = gpu.is_hopper and max(width, value_width) <= MAX_HOPPER_WIDTH and can_map(q, k, v, dy)
        variant = hopper_variant(*sizes) if on_hopper else mma_variant(*sizes, gpu.shared_bytes)
        assert variant
        rows, columns, defines = variant.tile_queries, variant.tile_keys, defines_of(variant._asdict())
        file, arch = f"ops/attention_backward_{'hopper' if on_hopper else 'mma'}.cu", HOPPER_ARCH * on_hopper
        block = (32 * variant.warps + 128 * on_hopper,)
        self._kernel = Kernel(file, "attention_backward", block, defines, variant.shared_bytes, arch)
        self._prepare, self._finish = (
            Kernel(file, name, (_TILE_THREADS,), defines, arch=arch) for name in ("prepare", "finish")
        )
        mapped = (*q, rows), (*k, columns), (*v, columns), (*dy, rows), (*dk, columns), (*dv, columns)
        self._mapped = mapped if on_hopper else ()

        tiles, sum_bytes = -(-queries // rows), 4 * -(-width // 64) * 64
        self._offsets, self.scratch_bytes = lay_out(
            entries * heads * tiles * rows * sum_bytes,
            entries * heads * tiles * rows * _STATISTICS_BYTES,
            tiles * rows * SPANS_BYTES,
            tiles * _COVERAGE_BYTES,
            -(-tiles // _GROUP_TILES) * _COVERAGE_BYTES,
        )
        head_bytes = inputs.grouping.size * queries * (2 * (width + value_width) + sum_bytes)
        sections = _SECTION_BYTES, _LAST_SECTION_BYTES
        self._section_heads = [min(max(size // head_bytes, 1), entries * key_heads) for size in sections]
        self._query_grid = (tiles * heads * entries,)
        self._key_grid = -(-keys // columns) * key_heads * entries, variant.parts
        self._pack_inputs, self._strides = inputs.packer(), [each.batch for each in (y, dy, lse, dq, dk, dv)]

    def launch(self, gradients: list[int], operands: list[int], scratch: int, mask: DeviceMask) -> None:
        """The operands are q, k, v, the result, its log-sum-exp and its gradient."""
        q, k, v, y, lse, dy = operands
        arrays = zip((y, dy, lse, *gradients), self._strides, strict=True)
        problem = _PROBLEM.pack(
            *self._pack_inputs(q, k, v, mask),
            *[field for address, strides in arrays for field in (address, *strides)],
            *[scratch + offset for offset in self._offsets],
            *self._section_heads,
        )
        self._prepare(self._query_grid, problem)
        if self._mapped:
            mapped = zip((q, k, v, dy, *gradients[1:]), self._mapped, strict=True)
            self._kernel(self._key_grid, b"".join([tensor_map(at, *rest) for at, rest in mapped]), problem)
        else:
            self._kernel(self._key_grid, problem)
        self._finish(self._query_grid, problem)


def hopper_variant(dtype: str, width: int, value_width: int, scoring: str) -> Variant:
    queries, shared = (128, 199 << 10) if max(width, value_width) <= 64 else (64, 196 << 10)
    return Variant(KERNEL_TYPES[dtype], width, value_width, scoring, 8, queries, 128, 1, shared)


def mma_variant(dtype: str, width: int, value_width: int, scoring: str, limit: int) -> Variant | None:
    """The largest tiles that fit ``limit`` bytes of shared memory, if any do."""
    widest = max(width, value_width)
    for keys, queries in [(128, 128), (128, 64), (64, 64), (64, 32), (32, 32)][widest > 64 :]:
        rows = keys + 2 * queries
        shared = matrix_bytes(rows, width) + matrix_bytes(rows, value_width) + matrix_bytes(keys, queries)
        shared += 2 * queries * (_STATISTICS_BYTES + SPANS_BYTES)
        if shared <= limit:
            parts = -(-widest // 128)
            return Variant(
                KERNEL_TYPES[dtype], width, value_width, scoring, keys // 16, queries, keys, parts, shared
            )
    return None
