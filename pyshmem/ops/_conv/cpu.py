"""One PE's convolution on the CPU: a matrix product for each block of unfolded input.

Below `convolve`, x and y are views as [groups, channels, images, ...] and weight is [groups, filters,
channels, ...]. Whatever has its channels innermost in memory lies "by pixel".
"""

import math
from itertools import product

import numpy

from pyshmem import _core
from pyshmem.ops._local.arrays import Array, accumulator, empty, in_memory_order, is_dense
from pyshmem.ops._window.blocks import blocks, footprint, reads
from pyshmem.ops._window.geometry import Window

Windows = tuple[Window, ...]

_SLAB_ELEMENTS = 1 << 20  # converted at a time, where the type or the memory order does not suit
_BLOCK_ELEMENTS = 1 << 18  # unfolded at a time: they should still be in cache when BLAS reads them
_MIN_BLOCK_PIXELS = 512  # BLAS packs the weights again for each block
_MIN_RUN = 16  # fewer channels than this are too few for NumPy's inner loops
_FEW_FILTERS = 128


def convolve(y: Array, x: Array, weight: Array, bias: Array | None, windows: Windows) -> None:
    """Fill ``y``. ``x`` counts as zero outside its bounds."""
    dtype, groups = accumulator(x.dtype), x.shape[1] // weight.shape[1]
    weight = weight.astype(dtype, copy=False).reshape(groups, -1, *weight.shape[1:])
    bias = numpy.zeros(y.shape[1], dtype) if bias is None else bias.astype(dtype, copy=False)
    bias = bias.reshape(groups, -1, *[1] * (y.ndim - 1))
    filters, channels = weight.shape[1:3]
    channels_last = not (is_dense(x) and is_dense(y))
    # The depthwise loops may skip the padding, whose product with an infinite weight is not zero.
    depthwise = filters == channels == 1 and numpy.isfinite(weight).all()
    x_by_pixel, y_by_pixel = (
        channels_last and (groups if depthwise else n) >= _MIN_RUN for n in (channels, filters)
    )

    def compute(y: Array, x: Array, windows: Windows) -> None:
        if depthwise:
            _depthwise(y, x, weight[:, 0, 0], bias.ravel(), windows, x_by_pixel)
        else:
            _multiply(
                _by_group(y, groups), _by_group(x, groups), weight, bias, windows, x_by_pixel, y_by_pixel
            )

    if x.dtype == dtype and is_dense(x, x_by_pixel) and is_dense(y, y_by_pixel):
        compute(y, x, windows)
        return
    pixels = y[:, 0]
    for images, *region in blocks(pixels.shape, _SLAB_ELEMENTS * pixels.size // max(x.size, y.size)):
        spans, local = zip(*map(footprint, windows, region, x.shape[2:]), strict=True)
        source, target = x[images, :, *spans], y[images, :, *region]
        slab = empty(source.shape, dtype, "cpu", x_by_pixel)
        slab[...] = source
        sums = empty(target.shape, dtype, "cpu", y_by_pixel)
        compute(sums, slab, local)
        target[...] = sums


def _multiply(
    y: Array, x: Array, weight: Array, bias: Array, windows: Windows, x_by_pixel: bool, y_by_pixel: bool
) -> None:
    """With few filters, copying the input once for each tap would take about as long as the product.

    So the taps along the first axis are then stacked as more filters. Each is applied to every row of input,
    and its result is added to the row of output that reads it.
    """
    groups, filters, channels, _, *kernel = weight.shape
    outputs = y.shape[3]
    span, shifts = footprint(windows[0], slice(0, outputs), x.shape[3])
    stacked = (
        shifts.taps > 1
        and filters <= min(channels * math.prod(kernel) // 2, _FEW_FILTERS)  # adding costs less than copying
        and 0 < span.stop - span.start <= 1.25 * outputs  # few results go unread
    )
    if stacked:
        x, windows = x[:, :, :, span], (Window(1, 1, 1, 0, 0), *windows[1:])
        weight = numpy.moveaxis(weight, 3, 1).reshape(groups, -1, channels, 1, *kernel)
        y[...] = bias
    matrices = numpy.ascontiguousarray(numpy.moveaxis(weight, 2, -1) if x_by_pixel else weight)
    matrices = matrices.reshape(*weight.shape[:2], -1)
    height, depth = matrices.shape[1:]

    shape = (groups, y.shape[2], x.shape[3] if stacked else outputs, *y.shape[4:])
    pixels = min(max(_BLOCK_ELEMENTS // max(height, depth), _MIN_BLOCK_PIXELS), math.prod(shape))
    unfolded, products = (numpy.empty(pixels * length, y.dtype) for length in (depth, height))
    for group, images, rows, *region in blocks(shape, pixels):
        columns = _unfold(unfolded, x[group, :, images], windows, [rows, *region], x_by_pixel)
        sums = _matrices(products, len(columns), height, columns.shape[2], y_by_pixel)
        numpy.matmul(matrices[group], columns, out=sums)
        target, count = y[group, :, images, :, *region], rows.stop - rows.start
        sums = sums.reshape(len(sums), -1, *target.shape[1:3], count, *target.shape[4:])
        if stacked:
            window = shifts._replace(before=shifts.before + rows.start)
            for tap, targets, sources in reads(window, slice(0, outputs), count):
                target[:, :, :, targets] += sums[:, tap, :, :, sources]
        else:
            numpy.add(sums[:, 0], bias[group], out=target[:, :, :, rows])


def _depthwise(y: Array, x: Array, weight: Array, bias: Array, windows: Windows, by_pixel: bool) -> None:
    """Here x and y are [images, channels, ...], and weight is [channels, ...]."""
    missing = 3 - len(windows)  # The core takes three spatial axes.
    y, x, weight = (in_memory_order(a[:, :, *[None] * missing], by_pixel) for a in (y, x, weight[None]))
    axes = [(1, 1, 0)] * missing + [(window.stride, window.dilation, window.before) for window in windows]
    strides, dilations, before = zip(*axes, strict=True)
    weight, bias = map(numpy.ascontiguousarray, (weight[0], bias))
    _core.convolve_depthwise(y, x, weight, bias, by_pixel, strides, dilations, before)


def _unfold(memory: Array, x: Array, windows: Windows, region: list[slice], by_pixel: bool) -> Array:
    """What the outputs in ``region`` read: a matrix for each group, with a column for each output."""
    groups, channels, images, *size = x.shape
    kernel, box = [w.taps for w in windows], [images, *(cut.stop - cut.start for cut in region)]
    columns = _matrices(memory, groups, channels * math.prod(kernel), math.prod(box), by_pixel)
    if by_pixel:
        unfolded = numpy.moveaxis(columns.reshape(groups, *kernel, channels, *box), 1 + len(kernel), 1)
    else:
        unfolded = columns.reshape(groups, channels, *kernel, *box)

    axes = [list(axis) for axis in map(reads, windows, region, size)]
    for axis, taps in enumerate(axes):
        inside = {tap: targets for tap, targets, _ in taps}
        by_tap_and_output = unfolded.swapaxes(0, 2 + axis).swapaxes(1, axis - len(axes))
        for tap, line in enumerate(by_tap_and_output):
            targets = inside.get(tap, slice(0, 0))
            if targets.stop - targets.start < len(line):
                line[: targets.start] = line[targets.stop :] = 0
    for read in product(*axes):
        taps_at, targets_at, sources = zip(*read, strict=True)
        unfolded[:, :, *taps_at, :, *targets_at] = x[..., *sources]
    return columns


def _by_group(array: Array, groups: int) -> Array:
    images, channels, *size = array.shape
    return numpy.moveaxis(array.reshape(images, groups, channels // groups, *size), 0, 2)


def _matrices(memory: Array, count: int, rows: int, columns: int, by_column: bool) -> Array:
    memory = memory[: count * rows * columns]
    return memory.reshape(count, columns, rows).mT if by_column else memory.reshape(count, rows, columns)
