"""Attention on the tensor cores of Ampere and later, for 16-bit floats: launches both passes' kernels.

Operands are ``[batch, tokens, heads, width]``, and a log-sum-exp is ``[batch, tokens, heads]``.
"""

import functools
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from pyshmem._base import jit
from pyshmem.ops._attention.arguments import (
    MAX_SCALE,
    MIN_SCALE,
    Grouping,
    Scoring,
    as_struct,
    batch_strides,
)
from pyshmem.ops._attention.merge import GpuMerge, empty_partial, is_partial
from pyshmem.ops._local.arrays import KERNEL_TYPES, Array, dtype_name, empty

MAX_WIDTH = 256
ALIGNMENT = 16  # in bytes, of each token of each head
_MAX_ROWS = 2**31 - 1024
_MIN_PART_TILES = 2  # Blocks that divide the keys each take at least this many tiles.
_WARP_REGISTERS, _SM_REGISTERS = 32 * 256, 1 << 16

# These follow attention_mma.cuh and the two kernels.
_INPUTS = "4iP2i" + 3 * "P3q" + "7i2f12x"
_FORWARD = struct.Struct(_INPUTS + 3 * "P3q")
_BACKWARD = struct.Struct(_INPUTS + 6 * "P3q" + "3P8x")
_STATISTICS_BYTES, _SPANS_BYTES, _COVERAGE_BYTES = 8, 16, 32


class DeviceMask(NamedTuple):
    """Which keys each query sees."""

    spans: tuple[int, ...] | Array  # two [start, stop) for all queries, or int32 [queries, 2, 2] on the GPU
    first_key: int = 0  # the position that the first key has in those
    causal_stop: int | None = None  # Query i sees no key from i + causal_stop on.


class Gpu(NamedTuple):
    sms: int
    shared_bytes: int  # that a block can have


class Variant(NamedTuple):
    """One compilation of a kernel."""

    element: str
    width: int
    value_width: int
    scoring: str
    warps: int
    tile_queries: int
    tile_keys: int
    parts: int  # of the gradients' columns
    shared_bytes: int

    @property
    def defines(self) -> tuple[str, ...]:
        return tuple(f"{name.upper()}={value}" for name, value in self._asdict().items())


def takes(q: Array, k: Array, v: Array, scoring: Scoring) -> bool:
    """Whether `attend` can take this GPU, element type, width and alignment."""
    return (
        q.itemsize == 2
        and max(q.shape[3], v.shape[3]) <= MAX_WIDTH
        and all(map(_is_aligned, (q, k, v)))
        and q.shape[1] * q.shape[2] <= _MAX_ROWS
        and max(map(abs, _factors(scoring))) <= MAX_SCALE
        and describe_gpu(q.device.id) is not None
    )


def has_backward(dtype: str, width: int, value_width: int, scoring: Scoring, device: int) -> bool:
    gpu = describe_gpu(device)
    fits = gpu and backward_variant(dtype, width, value_width, _kind(scoring), gpu.shared_bytes)
    return bool(fits) and max(map(abs, _factors(scoring))) <= MAX_SCALE


class Forward:
    """Attends with any operands that have the shapes, strides and dtypes of these.

    In decoding, working out a launch takes the host longer than the kernel takes the GPU.
    """

    def __init__(
        self, y: Array, lse: Array, q: Array, k: Array, v: Array, grouping: Grouping, scoring: Scoring
    ) -> None:
        (entries, queries, _, width), (_, keys, key_heads, value_width) = q.shape, v.shape
        gpu, rows = describe_gpu(q.device.id), queries * grouping.size
        assert gpu
        variant = forward_variant(dtype_name(q.dtype), width, value_width, _kind(scoring), min(rows, 65))
        blocks = -(-rows // variant.tile_queries) * key_heads * entries
        resident = gpu.sms * min(
            gpu.shared_bytes // variant.shared_bytes, _SM_REGISTERS // _WARP_REGISTERS // variant.warps
        )
        parts = max(min(resident // blocks, keys // (variant.tile_keys * _MIN_PART_TILES)), 1)
        self._launch = _launcher("ops/attention_mma.cu", "attention", variant, q.device.id, (blocks, parts))
        self._inputs, self._merge = _Inputs(q, k, v, grouping, scoring), None
        if parts > 1:
            partial = empty_partial((parts * entries, *y.shape[1:]), y.dtype, "cuda")
            self._merge = GpuMerge(
                y, lse, *(each.reshape(parts, entries, *each.shape[1:]) for each in partial)
            )
            y, lse = partial
        self._y_bytes, self._lse_bytes, self._is_partial = y.nbytes, lse.nbytes, is_partial(y, lse)
        self._y_strides, self._lse_strides = batch_strides(y), batch_strides(lse)

    def launch(self, y: int, lse: int, q: int, k: int, v: int, mask: DeviceMask) -> None:
        """Takes the operands' addresses."""
        inputs = self._inputs.fields(q, k, v, mask)
        if self._merge is None:
            return self._fill(y, lse, inputs)
        import cupy

        scratch = cupy.cuda.alloc(self._y_bytes + self._lse_bytes)
        partial = scratch.ptr, scratch.ptr + self._y_bytes
        self._fill(*partial, inputs)
        self._merge.launch(y, lse, *partial)

    def _fill(self, y: int, lse: int, inputs: tuple[Any, ...]) -> None:
        results = (y, *self._y_strides), (0, 0, 0, 0)
        narrow, wide = results[::-1] if self._is_partial else results
        self._launch(_FORWARD.pack(*inputs, *narrow, *wide, lse, *self._lse_strides))


def attend(
    y: Array, lse: Array, q: Array, k: Array, v: Array, mask: DeviceMask, grouping: Grouping, scoring: Scoring
) -> None:
    """Fills ``y`` and ``lse``, which may be those of `empty_partial`."""
    addresses = y.data.ptr, lse.data.ptr, q.data.ptr, k.data.ptr, v.data.ptr
    Forward(y, lse, q, k, v, grouping, scoring).launch(*addresses, mask)


def add_gradients(
    gradients: list[Array],
    dy: Array,
    y: Array,
    lse: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: DeviceMask,
    scoring: Scoring,
) -> None:
    """Adds to the float32 ``gradients`` of q, k and v. ``y`` and ``lse`` may be over more keys than these."""
    (entries, queries, heads, width), (_, keys, key_heads, value_width) = q.shape, v.shape
    gpu = describe_gpu(q.device.id)
    variant = gpu and backward_variant(
        dtype_name(q.dtype), width, value_width, _kind(scoring), gpu.shared_bytes
    )
    assert variant
    tiles = -(-queries // variant.tile_queries)
    padded = tiles * variant.tile_queries
    sizes = entries * heads * padded * _STATISTICS_BYTES, padded * _SPANS_BYTES, tiles * _COVERAGE_BYTES
    scratch = empty((sum(sizes),), numpy.dtype(numpy.uint8), "cuda")
    inputs = _Inputs(q, k, v, Grouping(heads // key_heads, 0), scoring)
    problem = _BACKWARD.pack(
        *inputs.fields(q.data.ptr, k.data.ptr, v.data.ptr, mask),
        *(field for array in (y, dy, lse, *gradients) for field in (array.data.ptr, *batch_strides(array))),
        *(scratch.data.ptr + sum(sizes[:index]) for index in range(len(sizes))),
    )
    file, device = "ops/attention_backward.cu", q.device.id
    jit.load(file, "prepare", variant.defines)(
        (tiles * heads * entries,), (32 * variant.warps,), as_struct(problem)
    )
    grid = -(-keys // variant.tile_keys) * key_heads * entries, variant.parts
    _launcher(file, "attention_backward", variant, device, grid)(problem)


@functools.cache
def describe_gpu(device: int) -> Gpu | None:
    """None for a GPU that is older than Ampere."""
    import cupy

    gpu = cupy.cuda.Device(device)
    limits = gpu.attributes
    is_recent = int(gpu.compute_capability) >= 80
    return Gpu(limits["MultiProcessorCount"], limits["MaxSharedMemoryPerBlockOptin"]) if is_recent else None


@functools.lru_cache(maxsize=256)
def forward_variant(dtype: str, width: int, value_width: int, scoring: str, rows: int) -> Variant:
    """Every one fits the 99 KiB that all these GPUs give a block."""
    widest = max(width, value_width)
    # With two strips of rows, a warp reads each key half as often. Wide heads leave no registers for that.
    warps, queries = (1, 16) if rows <= 16 else (4, 64) if rows <= 64 or widest > 128 else (4, 128)
    keys = 32 if widest > 192 else 128 if widest <= 64 and queries == 128 else 64
    shared = _bytes(queries + keys, width) + _bytes(keys, value_width) + queries * _SPANS_BYTES
    return Variant(KERNEL_TYPES[dtype], width, value_width, scoring, warps, queries, keys, 1, shared)


@functools.lru_cache(maxsize=256)
def backward_variant(dtype: str, width: int, value_width: int, scoring: str, limit: int) -> Variant | None:
    """The largest tiles that fit ``limit`` bytes of shared memory, if any do."""
    widest = max(width, value_width)
    for keys, queries in [(128, 128), (128, 64), (64, 64), (64, 32), (32, 32)][widest > 64 :]:
        rows = keys + 2 * queries
        shared = _bytes(rows, width) + _bytes(rows, value_width) + _bytes(keys, queries)
        shared += 2 * queries * (_STATISTICS_BYTES + _SPANS_BYTES)
        if shared <= limit:
            parts = -(-widest // 128)
            return Variant(
                KERNEL_TYPES[dtype], width, value_width, scoring, keys // 16, queries, keys, parts, shared
            )
    return None


def _bytes(rows: int, width: int) -> int:
    """Of a Matrix of matrix.cuh."""
    return 2 * rows * (-(-width // 16) * 16 + 8)


def _is_aligned(array: Array) -> bool:
    *outer, inner = array.strides
    strides = (stride for stride, length in zip(outer, array.shape, strict=False) if length > 1)
    return inner == 2 and math.gcd(array.data.ptr, array.shape[3] * inner, *strides) % ALIGNMENT == 0


def _kind(scoring: Scoring) -> str:
    return "Capped" if scoring.softcap else "Negated" if scoring.scale < 0 else "Plain"


def _factors(scoring: Scoring) -> tuple[float, float]:
    """The positive scale of a score, and what multiplies a product before it is capped."""
    scale, softcap = scoring
    return max(softcap or abs(scale), MIN_SCALE), scale / softcap if softcap else 0


class _Inputs:
    """The fields with which both passes' problems begin."""

    def __init__(self, q: Array, k: Array, v: Array, grouping: Grouping, scoring: Scoring) -> None:
        (entries, queries, heads, _), (_, self._keys, key_heads, _) = q.shape, k.shape
        self._strides = batch_strides(q), batch_strides(k), batch_strides(v)
        self._sizes = *grouping, entries, queries, self._keys, heads, key_heads, *_factors(scoring)

    def fields(self, q: int, k: int, v: int, mask: DeviceMask) -> tuple[Any, ...]:
        spans = (*mask.spans, 0) if isinstance(mask.spans, tuple) else (0, 0, 0, 0, mask.spans.data.ptr)
        stop, (a, b, c) = self._keys if mask.causal_stop is None else mask.causal_stop, self._strides
        return *spans, mask.first_key, stop, q, *a, k, *b, v, *c, *self._sizes


def _launcher(
    file: str, name: str, variant: Variant, device: int, grid: tuple[int, int]
) -> Callable[[bytes], None]:
    kernel, block = _kernel(file, name, variant, device), (32 * variant.warps,)
    return lambda problem: kernel(grid, block, as_struct(problem), shared_mem=variant.shared_bytes)


@functools.cache
def _kernel(file: str, name: str, variant: Variant, device: int) -> Any:
    kernel = jit.load(file, name, variant.defines)
    kernel.max_dynamic_shared_size_bytes = variant.shared_bytes
    return kernel
