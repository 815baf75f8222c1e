"""One PE's share of a norm on the GPU: launches the kernels of ``norm.cu``. Matrices are C-contiguous."""

import math
from typing import Any

import numpy

from pyshmem._base import jit
from pyshmem.ops._cache import plan_cache
from pyshmem.ops._local.arrays import KERNEL_TYPES, Array, DType, empty

_WARP, _MIN_BLOCK, _MAX_BLOCK = 32, 128, 1024  # as in norm.cu
_THREAD_BYTES, _THREAD_PACKS = 128, 16  # at most: enough loads in flight, in few enough registers
_MIN_LANES = 8  # so that a short row is still read in whole cache lines
_SEGMENT_LANES = 256
_NULL = numpy.uintp(0)


def normalize(
    y: Array,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    eps: float,
    centered: bool,
    parts: Array | None = None,
) -> None:
    """Fill ``y``. If ``x`` has only some columns, ``parts`` stacks every PE's `compute_moments`."""
    rows, width = x.shape
    pack = _pack(x, y, scale, bias)
    kernels = _kernels_for(x.dtype, width, pack, centered, scale is not None, bias is not None)
    arguments = y, x, _NULL if scale is None else scale, _NULL if bias is None else bias, rows, width, eps
    if parts is None and kernels.segments == 1:
        kernels.launch("normalize", rows, *arguments)
        return
    moments = empty((rows, 3), numpy.dtype(numpy.float64), "cuda")
    if parts is None:
        kernels.compute_moments(moments, x)
    else:
        kernels.merge(moments, parts)
    kernels.launch("apply", rows, *arguments, moments, kernels.segments)


def compute_moments(moments: Array, x: Array, centered: bool) -> None:
    """Fill ``moments``, ``[rows, 3]`` of float64, with each row's count, mean and variance."""
    _kernels_for(x.dtype, x.shape[1], _pack(x), centered, False, False).compute_moments(moments, x)


class _Kernels:
    """The variant of the kernels that suits rows of one width."""

    def __init__(
        self, dtype: DType, width: int, pack: int, centered: bool, scaled: bool, biased: bool
    ) -> None:
        row_packs, max_packs = width // pack, min(_THREAD_BYTES // (pack * dtype.itemsize), _THREAD_PACKS)
        lanes = _power_of_two(max(-(-row_packs // max_packs), min(row_packs, _MIN_LANES)))
        self._lanes = lanes if lanes <= _MAX_BLOCK else _SEGMENT_LANES
        packs = min(-(-row_packs // self._lanes), max_packs)
        self.segments = -(-row_packs // (self._lanes * packs))
        self._defines = (
            f"ELEMENT={KERNEL_TYPES[str(dtype)]}",
            *(f"PACK={pack}", f"PACKS={packs}", f"LANES={self._lanes}"),
            *(f"CENTERED={centered:d}", f"SCALED={scaled:d}", f"BIASED={biased:d}"),
        )

    def launch(self, name: str, rows: int, *arguments: Any) -> None:
        self._launch(name, rows * self.segments, self._lanes, arguments)

    def compute_moments(self, moments: Array, x: Array) -> None:
        whole = self.segments == 1
        parts = moments if whole else empty((self.segments, *moments.shape), moments.dtype, "cuda")
        self.launch("measure", len(x), parts, x, *x.shape, self.segments)
        if not whole:
            self.merge(moments, parts)

    def merge(self, moments: Array, parts: Array) -> None:
        self._launch("merge", len(moments), _WARP, (moments, parts, len(moments), len(parts)))

    def _launch(self, name: str, groups: int, lanes: int, arguments: tuple[Any, ...]) -> None:
        block = max(lanes, _MIN_BLOCK)
        jit.load("ops/norm.cu", name, self._defines)((-(-groups * lanes // block),), (block,), arguments)


_kernels_for = plan_cache(_Kernels)


def _pack(x: Array, *others: Array | None) -> int:
    """How many elements one access can move, in every row of every operand."""
    addresses = (array.data.ptr for array in (x, *others) if array is not None)
    return int(math.gcd(16, x.shape[1] * x.itemsize, *addresses) // x.itemsize)


def _power_of_two(minimum: int) -> int:
    return 1 << (minimum - 1).bit_length()
