"""One PE's convolution on the GPU: launches the kernels of ``conv.cu``."""

import math
from itertools import chain

import numpy

from pyshmem import _gpu, _kernels
from pyshmem.ops._conv_plan import Window
from pyshmem.ops._local import KERNEL_TYPES, Array

_THREADS, _TILE_FILTERS, _TILE_PIXELS = 256, 64, 128  # as in conv.cu
_MIN_TILED_FILTERS = 8  # with fewer in a group, a tile would be mostly padding


def convolve(y: Array, x: Array, weight: Array, bias: Array | None, windows: tuple[Window, ...]) -> None:
    """Fill ``y``. ``x`` counts as zero outside its bounds."""
    groups = x.shape[1] // weight.shape[1]
    filters = weight.shape[0] // groups
    axes = [(1, 1, 1, 1, 1, 0)] * (3 - len(windows)) + [
        (inputs, outputs, w.taps, w.stride, w.dilation, w.before)
        for inputs, outputs, w in zip(x.shape[2:], y.shape[2:], windows, strict=True)
    ]
    fields = [y.shape[0], groups, weight.shape[1], filters, *chain(*axes)]  # of `Geometry`
    geometry = _gpu.by_value(numpy.array(fields, numpy.int64).tobytes())

    if filters < _MIN_TILED_FILTERS:
        name, blocks = "conv_direct", -(-y.size // _THREADS)
    else:
        pixels = y.shape[0] * math.prod(y.shape[2:])
        name, blocks = "conv_tiled", groups * -(-filters // _TILE_FILTERS) * -(-pixels // _TILE_PIXELS)
    kernel = _kernels.load("conv.cu", name, (f"ELEMENT={KERNEL_TYPES[str(x.dtype)]}",))
    kernel((blocks,), (_THREADS,), (y, x, weight, numpy.uintp(0) if bias is None else bias, geometry))
