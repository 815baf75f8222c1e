"""Joins attention's results over several parts of the keys."""

import math
import struct
from collections.abc import Sequence

import numpy

from pyshmem.ops._attention.launch import Kernel, Strided
from pyshmem.ops._layout import Shape
from pyshmem.ops._local.arrays import KERNEL_TYPES, Array, DType, accumulator, device_of, dtype_name, empty

_PROBLEM = struct.Struct(4 * "P3q" + "2q4i?7x")  # as in attention_merge.cu
_BLOCK = 32, 8
_BLENDING = struct.Struct(2 * "P3qP3qq" + "4i")  # as in attention_blend.cu
_BLENDING_THREADS, _BLENDING_ROWS = 256, 32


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
        a, b, c, d = map(Strided.of, (y, lse, partial_y[0], partial_lse[0]))
        steps = [array.strides[0] // array.itemsize for array in (partial_y, partial_lse)]
        launcher = GpuMerge(dtype_name(y.dtype), a, b, c, d, len(partial_y), steps)
        launcher.launch(y.data.ptr, lse.data.ptr, partial_y.data.ptr, partial_lse.data.ptr)


class GpuMerge:
    """``part_y`` and ``part_lse`` are each part's. ``y`` and ``lse`` may be those of `empty_partial` too."""

    def __init__(
        self,
        dtype: str,
        y: Strided,
        lse: Strided,
        part_y: Strided,
        part_lse: Strided,
        parts: int,
        part_strides: Sequence[int],
    ) -> None:
        self._strides = y.batch, lse.batch, part_y.batch, part_lse.batch
        self._sizes = *part_strides, parts, *y.shape[1:], len(lse.shape) == 4
        self._grid = math.prod(y.shape[:3]), -(-y.shape[3] // _BLOCK[0])
        self._kernel = Kernel("ops/attention_merge.cu", "merge", _BLOCK, (f"ELEMENT={KERNEL_TYPES[dtype]}",))

    def launch(self, y: int, lse: int, partial_y: int, partial_lse: int) -> None:
        a, b, c, d = self._strides
        self._kernel(self._grid, _PROBLEM.pack(y, *a, lse, *b, partial_y, *c, partial_lse, *d, *self._sizes))


class GpuBlend:
    """Merges one more result into ``y`` and ``lse``. Rows are aligned, and float32 if wide."""

    def __init__(self, dtype: str, arrays: Sequence[Strided], are_wide: tuple[bool, bool]) -> None:
        y, lse, more, more_lse = arrays
        y_size, more_size = (4 if is_wide else 2 for is_wide in are_wide)
        self._fields = (
            [y_size * stride for stride in y.batch],
            (*lse.batch, are_wide[0]),
            [more_size * stride for stride in more.batch],
            (*more_lse.batch, are_wide[1], *y.shape),
        )
        self._grid, defines = (
            (-(-math.prod(y.shape[:3]) // _BLENDING_ROWS),),
            (f"ELEMENT={KERNEL_TYPES[dtype]}",),
        )
        self._kernel = Kernel("ops/attention_blend.cu", "blend", (_BLENDING_THREADS,), defines)

    def launch(self, y: int, lse: int, more: int, more_lse: int) -> None:
        a, b, c, d = self._fields
        self._kernel(self._grid, _BLENDING.pack(y, *a, lse, *b, more, *c, more_lse, *d))
