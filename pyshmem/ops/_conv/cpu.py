"""One PE's convolution on the CPU.

The input of a block of outputs is copied into a slab that fits in cache, with its padding written out. Each
output then finds its terms at the same offsets from an origin of its own, which is all that the core needs.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy
from numpy.lib.stride_tricks import as_strided

from pyshmem import _core
from pyshmem._system.cores import compute_threads
from pyshmem.ops._conv import cpu_depthwise
from pyshmem.ops._layout import Shape, memory_order
from pyshmem.ops._local.arrays import (
    Array,
    DType,
    accumulator,
    empty,
    in_memory_order,
    is_channels_last,
    is_dense,
)
from pyshmem.ops._window.blocks import blocks, footprint, reads
from pyshmem.ops._window.geometry import Window

_SLAB_ELEMENTS = 1 << 18  # for each thread
_CACHE_LINE = 64


class _SlabAxis(NamedTuple):
    length: int
    copies: list[tuple[slice, slice]]  # to the slab, from the input
    output_step: int
    tap_step: int


def convolve(y: Array, x: Array, weight: Array, bias: Array | None, windows: tuple[Window, ...]) -> None:
    """Fill ``y``. ``x`` counts as zero outside its bounds."""
    dtype, (filters, channels) = accumulator(x.dtype), weight.shape[:2]
    groups, weight = x.shape[1] // channels, weight.astype(dtype, copy=False)
    bias = numpy.zeros(filters, dtype) if bias is None else numpy.ascontiguousarray(bias, dtype)
    # The depthwise loops may skip the padding, whose product with an infinite weight is not zero.
    if filters == groups and channels == 1 and numpy.isfinite(weight).all():
        cpu_depthwise.convolve(y, x, weight[:, 0], bias, windows)
    elif groups == 1 and x.dtype == dtype and _is_pointwise(y, x, windows):
        _multiply(y, x, weight.reshape(filters, channels), bias)
    elif 0 < y[:, 0].size < filters // groups:
        _convolve_unfolded(y, x, weight, bias, windows)
    else:
        _convolve_slabs(y, x, weight, bias, windows)


def _is_pointwise(y: Array, x: Array, windows: tuple[Window, ...]) -> bool:
    """Whether the input is already the matrix that BLAS needs."""
    same_order = any(is_dense(x, last) and is_dense(y, last) for last in (False, True))
    same_pixels = x.shape[2:] == y.shape[2:] and all(
        (w.taps, w.stride, w.before) == (1, 1, 0) for w in windows
    )
    return same_order and same_pixels


def _multiply(y: Array, x: Array, weight: Array, bias: Array) -> None:
    if is_dense(x, True) and is_dense(y, True):
        y, x = (in_memory_order(a, True).reshape(-1, a.shape[1]).T for a in (y, x))
    else:
        y, x = (a.reshape(*a.shape[:2], math.prod(a.shape[2:])) for a in (y, x))
    numpy.matmul(weight, x, out=y)
    y += bias[:, None]


def _convolve_unfolded(y: Array, x: Array, weight: Array, bias: Array, windows: tuple[Window, ...]) -> None:
    """With fewer pixels than filters, copying every window costs less than making panels of the weights."""
    (filters, channels, *taps), pixels = weight.shape, y[:, 0].shape
    groups = x.shape[1] // channels
    axes = list(map(_slab_axis, windows, (slice(0, length) for length in pixels[1:]), x.shape[2:]))
    slab = _slab(x, axes, weight.dtype, not is_dense(x))
    image_step, channel_step, *steps = slab.strides
    output_steps, tap_steps = _window_steps(axes, steps)
    columns = as_strided(
        slab,
        (groups, channels, *taps, *pixels),
        (channels * channel_step, channel_step, *tap_steps, image_step, *output_steps),
    )
    if is_channels_last(weight):  # The terms then follow the weights' order, which saves copying those.
        weight, columns = in_memory_order(weight, True), numpy.moveaxis(columns, 1, 1 + len(taps))
    sums = weight.reshape(groups, filters // groups, -1) @ columns.reshape(groups, -1, math.prod(pixels))
    y.swapaxes(0, 1)[...] = (sums.reshape(filters, -1) + bias[:, None]).reshape(filters, *pixels)


def _convolve_slabs(y: Array, x: Array, weight: Array, bias: Array, windows: tuple[Window, ...]) -> None:
    dtype, (filters, channels, *taps) = weight.dtype, weight.shape
    groups = x.shape[1] // channels
    panels, threads = _panels(weight.reshape(groups, filters // groups, -1)), compute_threads()
    for images, *region in blocks(y[:, 0].shape, _block_pixels(y, x, windows, _SLAB_ELEMENTS * threads)):
        axes = list(map(_slab_axis, windows, region, x.shape[2:]))
        slab, target = _slab(x[images], axes, dtype, not is_dense(x)), y[images, :, *region]
        sums = target if y.dtype == dtype else empty(target.shape, dtype, "cpu", not is_dense(y))
        image_step, channel_step, *steps = _steps(slab)
        output_steps, tap_steps = _window_steps(axes, steps)
        pixels, (image_place, filter_step, *places) = sums[:, 0].shape, _steps(sums)
        _core.convolve(
            sums,
            slab,
            panels,
            bias,
            _positions(pixels, [image_place, *places]),
            _positions(pixels, [image_step, *output_steps]),
            _positions((channels, *taps), [channel_step, *tap_steps]),
            filter_step,
            channels * channel_step,
            threads,
        )
        if sums is not target:
            target[...] = sums


def _block_pixels(y: Array, x: Array, windows: tuple[Window, ...], elements: int) -> int:
    """How many outputs to compute at a time. Halos make a slab larger than `elements`, but only so much."""

    def slab_elements(pixels: int) -> int:
        images, *region = next(blocks(y[:, 0].shape, pixels))
        lengths = (axis.length for axis in map(_slab_axis, windows, region, x.shape[2:]))
        return math.prod((images.stop, x.shape[1], *lengths))

    per_pixel = max(x.shape[1] * math.prod(min(w.stride, w.taps) for w in windows), y.shape[1], 16)
    pixels = elements // per_pixel
    while pixels > 1 and slab_elements(pixels) > 16 * elements:
        pixels //= 2
    return pixels


def _panels(weight: Array) -> Array:
    """``[groups, filters, terms]`` as ``[groups, panels, terms, width]``, filled up with zero filters."""
    (groups, filters, terms), width = weight.shape, 2 * _core.vector_bytes() // weight.itemsize
    panels = _aligned_zeros((groups, -(-filters // width), terms, width), weight.dtype)
    for i in range(panels.shape[1]):
        part = weight[:, i * width : (i + 1) * width]
        panels[:, i, :, : part.shape[1]] = part.mT
    return panels


def _aligned_zeros(shape: Shape, dtype: DType) -> Array:
    """A vector that straddles two cache lines takes twice as long to load."""
    memory = numpy.zeros(math.prod(shape) * dtype.itemsize + _CACHE_LINE, numpy.uint8)
    return numpy.ndarray(shape, dtype, memory, -memory.ctypes.data % _CACHE_LINE)


def _slab_axis(window: Window, outputs: slice, inputs: int) -> _SlabAxis:
    """Holds the inputs that ``outputs`` span or, if that is less, what each tap reads."""
    count = outputs.stop - outputs.start
    if (length := (count - 1) * window.stride + window.extent) <= count * window.taps:
        span, local = footprint(window, outputs, inputs)
        inside = slice(local.before, local.before + span.stop - span.start)
        return _SlabAxis(length, [(inside, span)], window.stride, window.dilation)
    copies = [
        (slice(tap * count + targets.start, tap * count + targets.stop), sources)
        for tap, targets, sources in reads(window, outputs, inputs)
    ]
    return _SlabAxis(count * window.taps, copies, 1, count)


def _window_steps(axes: list[_SlabAxis], steps: list[int]) -> tuple[list[int], list[int]]:
    """How far apart neighbouring outputs, and neighbouring taps, read in a slab that has these steps."""
    pairs = list(zip(axes, steps, strict=True))
    return [axis.output_step * step for axis, step in pairs], [axis.tap_step * step for axis, step in pairs]


def _slab(x: Array, axes: list[_SlabAxis], dtype: DType, channels_last: bool) -> Array:
    shape = (*x.shape[:2], *(axis.length for axis in axes))
    strides, size = [0] * len(shape), dtype.itemsize
    for axis in reversed(memory_order(len(shape), channels_last)):
        # Addresses that differ by a large power of two would compete for one set of the cache.
        strides[axis] = size + _CACHE_LINE * (size % (8 * _CACHE_LINE) == 0)
        size = strides[axis] * shape[axis]
    slab = numpy.ndarray(shape, dtype, numpy.zeros(size, numpy.uint8), strides=strides)
    for copy in product(*(axis.copies for axis in axes)):
        targets, sources = zip(*copy, strict=True)
        slab[:, :, *targets] = x[:, :, *sources]
    return slab


def _steps(array: Array) -> list[int]:
    return [stride // array.itemsize for stride in array.strides]


def _positions(shape: Shape, steps: list[int]) -> Array:
    """Of the elements of an array with these steps, in C order."""
    positions = numpy.zeros(1, numpy.int64)
    for length, step in zip(shape, steps, strict=True):
        positions = (positions[:, None] + numpy.arange(length) * step).ravel()
    return positions
