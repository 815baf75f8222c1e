"""One PE's convolution on the CPU, with one filter for each channel."""

import numpy

from pyshmem import _core
from pyshmem.ops._local.arrays import Array, empty, in_memory_order, is_dense
from pyshmem.ops._window.blocks import blocks, footprint
from pyshmem.ops._window.geometry import Window

_SLAB_ELEMENTS = 1 << 18  # converted at a time, where the type or the memory order does not suit
_MIN_CHANNELS = 16  # With fewer, the vectors run along the rows even if the channels come last.
_MIN_ROW = 24  # With shorter rows, they run along the channels even if those come first.


def convolve(y: Array, x: Array, weight: Array, bias: Array, windows: tuple[Window, ...]) -> None:
    """``weight`` is ``[channels, ...]``. It and ``bias`` have the type that sums are kept in."""
    channels_last = (y.shape[-1] < _MIN_ROW or not (is_dense(x) and is_dense(y))) and len(
        weight
    ) >= _MIN_CHANNELS
    if x.dtype == weight.dtype and is_dense(x, channels_last) and is_dense(y, channels_last):
        _convolve_dense(y, x, weight, bias, windows, channels_last)
        return
    pixels = y[:, 0]
    for images, *region in blocks(pixels.shape, _SLAB_ELEMENTS * pixels.size // max(x.size, y.size)):
        spans, local = zip(*map(footprint, windows, region, x.shape[2:]), strict=True)
        source, target = x[images, :, *spans], y[images, :, *region]
        slab, sums = (empty(a.shape, weight.dtype, "cpu", channels_last) for a in (source, target))
        slab[...] = source
        _convolve_dense(sums, slab, weight, bias, local, channels_last)
        target[...] = sums


def _convolve_dense(
    y: Array, x: Array, weight: Array, bias: Array, windows: tuple[Window, ...], channels_last: bool
) -> None:
    missing = 3 - len(windows)  # The core takes three spatial axes.
    y, x, weight = (in_memory_order(a[:, :, *[None] * missing], channels_last) for a in (y, x, weight[None]))
    axes = [(1, 1, 0)] * missing + [(window.stride, window.dilation, window.before) for window in windows]
    strides, dilations, before = zip(*axes, strict=True)
    weight = numpy.ascontiguousarray(weight[0])
    _core.convolve_depthwise(y, x, weight, bias, channels_last, strides, dilations, before)
