"""Joins attention's results over several parts of the keys."""

import math
import struct

import numpy

from pyshmem._base import jit
from pyshmem.ops._attention.arguments import as_struct, batch_strides
from pyshmem.ops._layout import Shape
from pyshmem.ops._local.arrays import KERNEL_TYPES, Array, DType, accumulator, device_of, dtype_name, empty

_PROBLEM = struct.Struct(4 * "P3q" + "2q4i?7x")  # as in attention_merge.cu
_BLOCK = 32, 8


def empty_partial(shape: Shape, dtype: DType, device: str) -> list[Array]:
    """Room for a result that is to be merged, and for its log-sum-exp, peak + log(total).

    The result is not rounded to 16 bits. The peak and the total stay apart, on a last axis, since beside a
    very large peak the logarithm would be rounded away. Every kernel knows such a result by that axis.
    """
    return [empty(each, accumulator(dtype), device) for each in (shape, (*shape[:-1], 2))]


def is_partial(y: Array, lse: Array) -> bool:
    return bool(lse.ndim == y.ndim)


def merge(y: Array, lse: Array, partial_y: Array, partial_lse: Array) -> None:
    """Fills ``y``, which is ``[batch, tokens, heads, width]``, and ``lse``. The parts have a leading axis."""
    if device_of(y) == "cpu":
        peaks, totals = numpy.moveaxis(partial_lse, -1, 0)
        top = peaks.max(axis=0)  # The CPU's peaks are finite even without keys.
        weights = numpy.exp(peaks - top) * totals
        total = weights.sum(axis=0)
        weights /= numpy.where(total == 0, 1, total)
        y[...], lse[...] = (weights[..., None] * partial_y).sum(axis=0), top + numpy.log(total)
    elif y.size:
        arrays = y, lse, partial_y, partial_lse
        GpuMerge(*arrays).launch(*(array.data.ptr for array in arrays))


class GpuMerge:
    """Merges any arrays that have the shapes, strides and dtypes of these."""

    def __init__(self, y: Array, lse: Array, partial_y: Array, partial_lse: Array) -> None:
        self._strides = [*map(batch_strides, (y, lse, partial_y[0], partial_lse[0]))]
        part_strides = (array.strides[0] // array.itemsize for array in (partial_y, partial_lse))
        self._sizes = *part_strides, len(partial_y), *y.shape[1:], is_partial(y, lse)
        self._grid = math.prod(y.shape[:3]), -(-y.shape[3] // _BLOCK[0])
        defines = (f"ELEMENT={KERNEL_TYPES[dtype_name(y.dtype)]}",)
        self._kernel = jit.load("ops/attention_merge.cu", "merge", defines)

    def launch(self, y: int, lse: int, partial_y: int, partial_lse: int) -> None:
        a, b, c, d = self._strides
        problem = _PROBLEM.pack(y, *a, lse, *b, partial_y, *c, partial_lse, *d, *self._sizes)
        self._kernel(self._grid, _BLOCK, as_struct(problem))
