"""One PE's convolution on the CPU: a matrix product for each block of the output."""

import math
from itertools import product

import numpy

from pyshmem.ops._blocks import blocks, reads
from pyshmem.ops._conv_plan import Window
from pyshmem.ops._local import Array, accumulator

_BLOCK_ELEMENTS = 1 << 19  # of unfolded input: enough to keep BLAS busy, and it stays in cache
_MIN_BLOCK_PIXELS = 128


def convolve(y: Array, x: Array, weight: Array, bias: Array | None, windows: tuple[Window, ...]) -> None:
    """Fill ``y``. ``x`` counts as zero outside its bounds."""
    dtype = accumulator(x.dtype)
    filters, channels, kernel = weight.shape[0], x.shape[1], weight.shape[2:]
    groups = channels // weight.shape[1]
    matrices = weight.astype(dtype, copy=False).reshape(groups, filters // groups, -1)
    pixels = max(_BLOCK_ELEMENTS // max(channels * math.prod(kernel), filters), _MIN_BLOCK_PIXELS)

    for images, *region in blocks((y.shape[0], *y.shape[2:]), pixels):
        block = y[images, :, *region]
        unfolded = numpy.zeros((len(block), channels, *kernel, *block.shape[2:]), dtype)
        for read in product(*map(reads, windows, region, x.shape[2:])):
            tap, targets, sources = zip(*read, strict=True)
            unfolded[:, :, *tap, *targets] = x[images, :, *sources]
        sums = matrices @ unfolded.reshape(len(block), groups, matrices.shape[2], -1)
        if bias is not None:
            sums += bias.astype(dtype, copy=False).reshape(groups, -1, 1)
        block[...] = sums.reshape(block.shape)
