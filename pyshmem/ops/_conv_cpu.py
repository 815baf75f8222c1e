"""One PE's convolution on the CPU: a matrix product for each block of the output."""

import math
from collections.abc import Iterator
from itertools import product

import numpy

from pyshmem.ops._conv_plan import Window
from pyshmem.ops._layout import Shape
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

    for images, *region in _blocks((y.shape[0], *y.shape[2:]), pixels):
        block = y[images, :, *region]
        unfolded = numpy.zeros((len(block), channels, *kernel, *block.shape[2:]), dtype)
        for reads in product(*map(_reads, windows, region, x.shape[2:])):
            tap, targets, sources = zip(*reads, strict=True)
            unfolded[:, :, *tap, *targets] = x[images, :, *sources]
        sums = matrices @ unfolded.reshape(len(block), groups, matrices.shape[2], -1)
        if bias is not None:
            sums += bias.astype(dtype, copy=False).reshape(groups, -1, 1)
        block[...] = sums.reshape(block.shape)


def _blocks(shape: Shape, limit: int) -> Iterator[tuple[slice, ...]]:
    """Cover ``shape`` with boxes of at most ``limit`` elements, longest along the last axes."""
    cuts: list[list[slice]] = []
    for length in reversed(shape):
        step = min(length, limit)
        cuts.insert(0, [slice(start, min(start + step, length)) for start in range(0, length, step)])
        limit //= step
    return product(*cuts)


def _reads(window: Window, outputs: slice, inputs: int) -> Iterator[tuple[int, slice, slice]]:
    """For each tap along one axis: which of ``outputs`` read inside the input, and where."""
    stride = window.stride
    for tap in range(window.taps):
        origin = outputs.start * stride - window.before + tap * window.dilation
        first = max(-(origin // stride), 0)
        last = min(-((origin - inputs) // stride), outputs.stop - outputs.start)
        if first < last:
            yield tap, slice(first, last), slice(origin + first * stride, origin + last * stride, stride)
