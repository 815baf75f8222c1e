"""One PE's attention on a Hopper GPU, for 16-bit floats: launches the kernel of ``attention_hopper.cu``."""

import functools
import math
import struct
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy

from pyshmem._base import jit
from pyshmem.ops._attention.arguments import MAX_SCALE, MIN_SCALE, Grouping, Mask, Scoring, as_struct
from pyshmem.ops._attention.schedule import make_schedule
from pyshmem.ops._local.arrays import Array, DType, empty
from pyshmem.ops._local.scratch import Table
from pyshmem.ops._vendor.tensor_map import PANEL_COLUMNS, tensor_map

ARCH = "sm_90a"
_ELEMENTS = {"float16": "f16", "bfloat16": "bf16"}
# Queries and keys in a tile, by the greater width. Narrow heads are bound by the softmax, so they get a third
# warpgroup; wide ones get what shared memory holds.
_TILES = {64: (192, 128), 128: (128, 128), 192: (128, 80), 256: (128, 48)}
_SECTION_BYTES = 32 << 20  # of keys and values that stay in L2
# A block fills its SM, so it exits after about 0.2 ms of key tiles. Other streams' kernels can then start.
_QUOTA = 128
_MAX_DECODED_QUERIES = 64
_MIN_KEYS_FOR_A_LAUNCH = 4096  # for each SM. With fewer, the host could not keep up.
_PROBLEM = struct.Struct("PqqPqq4P8if4x")  # as in attention_stream.cuh
_COUNTER = numpy.dtype(numpy.uint32)


class Variant(NamedTuple):
    """One compilation of the kernel."""

    element: str
    width: int
    value_width: int
    tile_queries: int
    tile_keys: int
    scale_sign: int
    shared_bytes: int

    @property
    def defines(self) -> tuple[str, ...]:
        return tuple(f"{name.upper()}={value}" for name, value in self._asdict().items())


class _Tables(NamedTuple):
    joined: Table  # a Schedule's arrays
    offsets: tuple[int, ...]  # of each, in bytes
    query_tiles: int
    key_tiles: int  # that one head visits


_tables: WeakKeyDictionary[Mask, dict[tuple[int, int], _Tables]] = WeakKeyDictionary()


def is_faster(y: Array, q: Array, v: Array, scoring: Scoring) -> bool:
    """Whether the kernel takes a batch, and beats Ampere's although it is launched for each entry.

    It has twice the rate, but neither packs a group's heads into one tile nor divides the keys among blocks.
    """
    sm_count, (entries, queries, heads, _) = _hopper_sm_count(q.device.id), q.shape
    if not sm_count or scoring.softcap or y.itemsize != 2 or queries <= _MAX_DECODED_QUERIES or not v.size:
        return False
    tasks = -(-queries // 128) * heads
    return bool(
        2 * tasks >= sm_count and (entries == 1 or tasks * v.shape[1] >= sm_count * _MIN_KEYS_FOR_A_LAUNCH)
    )


def try_attend(
    y: Array, lse: Array, q: Array, k: Array, v: Array, mask: Mask, grouping: Grouping, scoring: Scoring
) -> bool:
    """Launch the kernel for one entry, unless it cannot take this GPU, element type, width or alignment."""
    (queries, heads, width), (keys, _, value_width), scale = q.shape, v.shape, scoring.scale
    variant = choose_variant(q.dtype, width, value_width, scale < 0)
    if variant is None or abs(scale) > MAX_SCALE or not (sm_count := _hopper_sm_count(q.device.id)):
        return False
    tile = tile_queries, tile_keys = variant.tile_queries, variant.tile_keys
    maps = [tensor_map(y, tile_queries), tensor_map(q, tile_queries)]
    maps += [tensor_map(k, tile_keys), tensor_map(v, tile_keys)]
    if any(each is None for each in maps):
        return False

    tables = _upload(mask, tile)
    address = tables.joined.get().data.ptr
    claimed = empty((1,), _COUNTER, "cuda")  # one for each call, since streams may overlap
    claimed.data.memset_async(0, claimed.nbytes)
    section_heads = grouping.size * max(_SECTION_BYTES // (keys * (width + value_width) * q.itemsize), 1)
    problem = _PROBLEM.pack(
        lse.data.ptr,
        *(stride // lse.itemsize for stride in lse.strides),
        v.data.ptr,
        *(stride // v.itemsize for stride in v.strides[:2]),
        *(address + offset for offset in tables.offsets),
        claimed.data.ptr,
        *grouping,
        queries,
        heads,
        value_width,
        tables.query_tiles,
        min(section_heads, heads),
        _QUOTA,
        max(abs(scale) / math.log(2), MIN_SCALE),
    )
    # Enough blocks to replace all that can use up their quota. Those that find no task exit at once.
    blocks = min(tables.query_tiles * heads, sm_count + tables.key_tiles * heads // _QUOTA)
    threads = 128 * (tile_queries // 64 + 1)
    arguments = (*maps, *as_struct(problem))
    _kernel(variant, q.device.id)((blocks,), (threads,), arguments, shared_mem=variant.shared_bytes)
    return True


@functools.lru_cache(maxsize=256)
def choose_variant(dtype: DType, width: int, value_width: int, negative_scale: bool) -> Variant | None:
    width, value_width = (-(-each // PANEL_COLUMNS) * PANEL_COLUMNS for each in (width, value_width))
    widest = max(width, value_width)
    if str(dtype) not in _ELEMENTS or widest not in _TILES:
        return None
    queries, keys = _TILES[widest]
    # Two buffers of each tile, and a KiB for barriers. The kernel asserts this size.
    shared = 2 * dtype.itemsize * (queries * widest + keys * (width + value_width)) + 1024
    return Variant(
        _ELEMENTS[str(dtype)], width, value_width, queries, keys, -1 if negative_scale else 1, shared
    )


@functools.cache
def _hopper_sm_count(device: int) -> int:
    """How many SMs the GPU has, or 0 if it is of another generation."""
    import cupy

    gpu = cupy.cuda.Device(device)
    return int(gpu.attributes["MultiProcessorCount"]) if gpu.compute_capability == "90" else 0


@functools.cache
def _kernel(variant: Variant, device: int) -> Any:
    kernel = jit.load_for(ARCH, "ops/attention_hopper.cu", "attention", variant.defines)
    kernel.max_dynamic_shared_size_bytes = variant.shared_bytes
    return kernel


def _upload(mask: Mask, tile: tuple[int, int]) -> _Tables:
    by_tile = _tables.setdefault(mask, {})
    if tile not in by_tile:
        spans, tiles, _ = schedule = make_schedule(mask.spans, *tile)
        joined = Table(numpy.concatenate(schedule, axis=None))
        offsets = 0, spans.nbytes, spans.nbytes + tiles.nbytes
        by_tile.setdefault(tile, _Tables(joined, offsets, len(tiles), int(tiles[:, 1].sum())))
    return by_tile[tile]
