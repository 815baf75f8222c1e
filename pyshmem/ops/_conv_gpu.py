"""One PE's convolution on the GPU: launches the kernels of ``conv.cu``."""

import math

import numpy

from pyshmem.ops._conv_plan import Window
from pyshmem.ops._local import Array
from pyshmem.ops._scratch import dense
from pyshmem.ops._windows_gpu import THREADS, describe, is_channels_last, load

_TILE_FILTERS, _TILE_PIXELS = 64, 128  # as in conv.cu
_MIN_TILED_FILTERS = 8  # with fewer in a group, a tile would be mostly padding


def convolve(
    y: Array, x: Array, weight: Array, bias: Array | None, windows: tuple[Window, ...], tf32: bool = False
) -> None:
    """Fill ``y``. ``x`` counts as zero outside its bounds."""
    groups = x.shape[1] // weight.shape[1]
    filters = weight.shape[0] // groups
    strides = [stride // weight.itemsize for stride in weight.strides]
    strides[2:2] = [0] * (3 - len(windows))
    geometry = describe(y.shape, x.shape, windows, groups, weight.shape[1], filters, *strides)

    if filters < _MIN_TILED_FILTERS:
        name, blocks = "conv_direct", -(-y.size // THREADS)
    else:
        pixels = y.shape[0] * math.prod(y.shape[2:])
        name, blocks = "conv_tiled", groups * -(-filters // _TILE_FILTERS) * -(-pixels // _TILE_PIXELS)
    kernel = load("conv.cu", name, x.dtype, is_channels_last(y, x))
    shift = numpy.uintp(0) if bias is None else dense(bias, "cuda")
    kernel((blocks,), (THREADS,), (y, x, weight, shift, geometry))
