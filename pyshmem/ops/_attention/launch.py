"""What the launchers of attention's GPU kernels share.

Working out a launch can take the host longer than the kernel takes the GPU. So a launcher is made once for
its operands' shapes and strides, and then takes only their addresses.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy

from pyshmem._base import jit
from pyshmem.ops._attention.arguments import MAX_SCALE, MIN_SCALE, Grouping, Scoring
from pyshmem.ops._layout import Shape
from pyshmem.ops._local.arrays import Array

HOPPER_ARCH = "sm_90a"
MAX_WIDTH = 256  # on the tensor cores
ALIGNMENT = 16  # in bytes, of each token of each head there
MASK_FORMAT = "4iP2i"  # These two follow attention.cuh and attention_mma.cuh.
INPUTS_FORMAT = MASK_FORMAT + 3 * "P3q" + "7i2f12x"
_MAX_ROWS = 2**31 - 1024
_SCRATCH_ALIGNMENT = 128


class Gpu(NamedTuple):
    ordinal: int
    sms: int
    shared_bytes: int  # that a block can have
    is_hopper: bool


@functools.cache
def describe_gpu(ordinal: int) -> Gpu | None:
    """None for a GPU that is older than Ampere."""
    import cupy

    device = cupy.cuda.Device(ordinal)
    capability, limits = int(device.compute_capability), device.attributes
    gpu = Gpu(
        ordinal, limits["MultiProcessorCount"], limits["MaxSharedMemoryPerBlockOptin"], capability == 90
    )
    return gpu if capability >= 80 else None


class Strided(NamedTuple):
    """An array whose axes begin with batch, tokens and heads, less its address."""

    shape: Shape
    strides: Shape  # in elements

    @staticmethod
    def of(array: Array) -> "Strided":
        return Strided(array.shape, tuple(stride // array.itemsize for stride in array.strides))

    @staticmethod
    def dense(*shape: int) -> "Strided":
        return Strided(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def batch(self) -> tuple[int, int, int]:
        """The strides of a Batch of attention.cuh."""
        entry, token, head = self.strides[:3]
        return token, head, entry

    @property
    def steps(self) -> list[int]:
        """The strides between its rows that are ever used."""
        return [stride for length, stride in zip(self.shape[:3], self.strides, strict=False) if length > 1]


class DeviceMask(NamedTuple):
    """Which keys each query sees."""

    spans: tuple[int, ...] = (0, 0, 0, 0)  # two [start, stop) for all queries
    table: int = 0  # in their place, the address of int32 [queries, 2, 2]
    first_key: int = 0  # the position that the first key has in those
    causal_stop: int = _MAX_ROWS  # Query i sees no key from i + causal_stop on.
    mean_keys: int = 0  # about how many a query sees, if the host knows

    def fields(self) -> tuple[int, ...]:
        return *self.spans, self.table, self.first_key, self.causal_stop


class Inputs(NamedTuple):
    """A call for the tensor cores, less its addresses and its mask."""

    gpu: Gpu
    dtype: str  # of 16 bits
    q: Strided
    k: Strided
    v: Strided
    grouping: Grouping
    scoring: Scoring

    def suit_tensor_cores(self) -> bool:
        """The addresses must be aligned too."""
        return (
            all(map(_has_aligned_rows, (self.q, self.k, self.v)))
            and math.prod(self.q.shape[:3]) <= _MAX_ROWS
            and fits_tensor_cores(self.q.shape[3], self.v.shape[3], self.scoring)
        )

    def packer(self) -> Callable[[int, int, int, DeviceMask], tuple[Any, ...]]:
        """Returns what gives the fields of INPUTS_FORMAT, from the three addresses and the mask."""
        (entries, queries, heads, _), (_, keys, key_heads, _) = self.q.shape, self.k.shape
        a, b, c = self.q.batch, self.k.batch, self.v.batch
        sizes = *self.grouping, entries, queries, keys, heads, key_heads, *_factors(self.scoring)
        return lambda q, k, v, mask: (*mask.fields(), q, *a, k, *b, v, *c, *sizes)


class Variant(NamedTuple):
    """One compilation of a kernel that includes attention_mma.cuh."""

    element: str
    width: int
    value_width: int
    scoring: str
    warps: int  # that compute
    tile_queries: int
    tile_keys: int
    parts: int  # of the gradients' columns
    shared_bytes: int


def defines_of(values: Mapping[str, object]) -> tuple[str, ...]:
    return tuple(f"{name.upper()}={value}" for name, value in values.items())


def fits_tensor_cores(width: int, value_width: int, scoring: Scoring) -> bool:
    widths_fit = all(each % 8 == 0 and each <= MAX_WIDTH for each in (width, value_width))
    return widths_fit and max(map(abs, _factors(scoring))) <= MAX_SCALE


def scoring_kind(scoring: Scoring) -> str:
    return "Capped" if scoring.softcap else "Negated" if scoring.scale < 0 else "Plain"


def matrix_bytes(rows: int, width: int) -> int:
    """Of a Matrix of matrix.cuh."""
    return 2 * rows * (-(-width // 16) * 16 + 8)


def lay_out(*sizes: int) -> tuple[list[int], int]:
    """Returns the offsets of these pieces of scratch memory, and the size of them all."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + -(-size // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT)
    return offsets[:-1], offsets[-1]


class Kernel:
    """One whose arguments are structs, which it takes as bytes."""

    def __init__(
        self,
        file: str,
        name: str,
        block: Shape,
        defines: tuple[str, ...] = (),
        shared_bytes: int = 0,
        arch: str = "",
    ) -> None:
        self._kernel, self._block, self._shared_bytes = (
            jit.load(file, name, defines, arch),
            block,
            shared_bytes,
        )
        if shared_bytes:
            self._kernel.max_dynamic_shared_size_bytes = shared_bytes

    def __call__(self, grid: Shape, *structs: bytes) -> None:
        arguments = tuple([numpy.frombuffer(each, _void(len(each))) for each in structs])
        self._kernel(grid, self._block, arguments, shared_mem=self._shared_bytes)


@functools.cache
def _void(size: int) -> numpy.dtype[Any]:
    return numpy.dtype(f"V{size}")


def _has_aligned_rows(array: Strided) -> bool:
    return array.strides[3] == 1 and all(2 * step % ALIGNMENT == 0 for step in array.steps)


def _factors(scoring: Scoring) -> tuple[float, float]:
    """The positive scale of a score, and what multiplies a product before it is capped."""
    scale, softcap = scoring
    return max(softcap or abs(scale), MIN_SCALE), scale / softcap if softcap else 0
