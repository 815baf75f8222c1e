"""One PE's convolution without cuDNN: launches the kernels of ``conv.cu`` and ``conv_mma.cu``."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy

from pyshmem.ops._cache import plan_cache
from pyshmem.ops._layout import Shape
from pyshmem.ops._local.arrays import Array, DType, empty, is_dense
from pyshmem.ops._local.scratch import dense
from pyshmem.ops._window.geometry import Window
from pyshmem.ops._window.gpu import PACK_BYTES, THREADS, describe, load

_TILE_FILTERS, _TILE_PIXELS = 64, 128  # as in conv.cu
_MMA_THREADS, _CHUNK = 128, 8  # as in conv_mma.cu
_MIN_TILED_FILTERS = 8  # with fewer in a group, a tile would be mostly padding
_NO_BIAS = numpy.uintp(0)


class _Launch(NamedTuple):
    kernel: Any
    blocks: int
    threads: int
    geometry: numpy.void


def convolve(
    y: Array, x: Array, weight: Array, bias: Array | None, windows: tuple[Window, ...], channels_last: bool
) -> None:
    """Fill ``y``. ``x`` counts as zero outside its bounds."""
    variant = x.dtype, channels_last, y.data.device_id
    if x.itemsize == 2 and (launch := _mma_launch(y.shape, x.shape, weight.shape, windows, *variant)):
        x, weight = _in_chunks(x, weight.shape[1]), _in_chunks(weight, weight.shape[1])
    else:
        launch = _simt_launch(y.shape, x.shape, weight.shape, weight.strides, windows, *variant)
    arguments = y, x, weight, _NO_BIAS if bias is None else dense(bias, "cuda"), launch.geometry
    launch.kernel((launch.blocks,), (launch.threads,), arguments)


def add_bias(y: Array, bias: Array) -> None:
    """Add to each channel of a dense array."""
    channels_last = not y.flags.c_contiguous
    pack = PACK_BYTES // y.itemsize if y.data.ptr % PACK_BYTES == 0 else 1
    kernel = load("ops/bias.cu", "add_bias", y.dtype, channels_last, f"PACK={pack}")
    sizes = map(numpy.int64, (y.size, y.shape[1], math.prod(y.shape[2:])))
    kernel((-(-y.size // (pack * THREADS)),), (THREADS,), (y, bias, *sizes))


@plan_cache
def _simt_launch(
    y: Shape,
    x: Shape,
    weight: Shape,
    strides: Shape,
    windows: tuple[Window, ...],
    dtype: DType,
    channels_last: bool,
    device: int,
) -> _Launch:
    groups = x[1] // weight[1]
    filters = weight[0] // groups
    if filters < _MIN_TILED_FILTERS:
        name, blocks = "conv_direct", -(-math.prod(y) // THREADS)
    else:
        name, blocks = "conv_tiled", _tiles(y, groups, _TILE_FILTERS)
    steps = (stride // dtype.itemsize for stride in (*strides[:2], *(0,) * (3 - len(windows)), *strides[2:]))
    geometry = describe(y, x, windows, groups, weight[1], filters, *steps)
    return _Launch(load("ops/conv.cu", name, dtype, channels_last), blocks, THREADS, geometry)


@plan_cache
def _mma_launch(
    y: Shape,
    x: Shape,
    weight: Shape,
    windows: tuple[Window, ...],
    dtype: DType,
    channels_last: bool,
    device: int,
) -> _Launch | None:
    """Returns None if the tensor-core kernel does not suit the problem or the GPU."""
    groups = x[1] // weight[1]
    filters, channels = weight[0] // groups, -(-weight[1] // _CHUNK) * _CHUNK
    reach = (abs(w.before) + w.extent + outputs * w.stride for w, outputs in zip(windows, y[2:], strict=True))
    fits_32_bits = max(*x, *reach, channels * math.prod(weight[2:])) < 2**30
    if filters < _MIN_TILED_FILTERS or 0 in x or not fits_32_bits or not _has_mma(device):
        return None
    tile = 32 if filters <= 32 else 64 if filters <= 64 else 128
    kernel = load(
        "ops/conv_mma.cu", "conv_mma", dtype, True, f"TILE_FILTERS={tile}", f"OUTPUT_LAST={channels_last:d}"
    )
    geometry = describe(y, (x[0], groups * channels, *x[2:]), windows, groups, channels, filters)
    return _Launch(kernel, _tiles(y, groups, tile), _MMA_THREADS, geometry)


def _tiles(y: Shape, groups: int, tile_filters: int) -> int:
    return groups * -(-y[1] // groups // tile_filters) * -(-y[0] * math.prod(y[2:]) // _TILE_PIXELS)


@cache
def _has_mma(device: int) -> bool:
    import cupy

    return int(cupy.cuda.Device(device).compute_capability) >= 80


def _in_chunks(array: Array, channels: int) -> Array:
    """``array`` channels last, with each group of ``channels`` padded to whole, aligned chunks."""
    channels_last = is_dense(array, True)
    if channels_last and channels % _CHUNK == 0 and array.data.ptr % PACK_BYTES == 0:
        return array
    array = dense(array, "cuda", channels_last)
    pixels, groups = math.prod(array.shape[2:]), array.shape[1] // channels
    rows, chunks = len(array) * pixels, groups * -(-channels // _CHUNK)
    chunked = empty((rows, chunks, _CHUNK), array.dtype, "cuda")
    kernel = load("ops/chunks.cu", "to_chunks", array.dtype, channels_last)
    blocks = -(-chunks // 2) * -(-rows // (THREADS // 2))
    kernel((blocks,), (THREADS,), (chunked, array, *map(numpy.int64, (rows, pixels, groups, channels))))
    return chunked
