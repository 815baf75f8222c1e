"""Operands and results of any library, as rows at an address."""

import functools
import math
import sys
from typing import Any, NamedTuple

import numpy

from pyshmem._base.operands import Array, address_of, as_array, exports_memory, on_gpu, require_array
from pyshmem._base.raw_arrays import gpu_empty
from pyshmem._base.tensors import is_tensor, numpy_dtype
from pyshmem._cuda.capture import keep
from pyshmem._cuda.staging import HOST, dense_copy, device_of

DType = numpy.dtype[Any]
INT32, INT64, FLOAT32, FLOAT64 = map(numpy.dtype, ("int32", "int64", "float32", "float64"))

_DATA_TYPES = {"float16": 8, "bfloat16": 9, "float32": 10, "float64": 11}  # as DataType in reduction.h


class Rows(NamedTuple):
    """Rows that are each contiguous."""

    array: Any  # which owns the memory
    address: int
    pitch: int
    row_bytes: int
    shape: tuple[int, ...]
    dtype: DType

    def describe(self) -> str:
        return _describe(self.shape[1:], self.dtype)


class Part(NamedTuple):
    """The same columns of a source and a target."""

    source: int
    source_pitch: int
    target: int
    target_pitch: int
    nbytes: int


class Results(NamedTuple):
    """Makes arrays, or tensors, on a device."""

    device: int
    tensors: bool

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Rows:
        if self.tensors:
            array = sys.modules["torch"].empty(shape, dtype=_torch_dtype(dtype), device=self.torch_device)
            address = array.data_ptr()
        else:
            array = numpy.empty(shape, dtype) if self.device == HOST else keep(gpu_empty(shape, dtype))
            address = address_of(array)
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        return Rows(array, address, row_bytes, row_bytes, shape, dtype)

    def check_dtype(self, dtype: DType) -> None:
        if self.tensors:
            _torch_dtype(dtype)

    @property
    def torch_device(self) -> str | int:
        return "cpu" if self.device == HOST else self.device


def read_dtype(dtype: Any) -> DType:
    """Takes NumPy's dtypes, PyTorch's, and the names of those in ml_dtypes."""
    if isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ())):
        return numpy_dtype(dtype)
    if isinstance(dtype, str) and dtype.startswith(("bfloat", "float8_")):
        import ml_dtypes  # noqa: F401  (It gives NumPy those names.)
    found: DType = numpy.dtype(dtype)
    return found


@functools.cache
def data_type(dtype: DType) -> int:
    if dtype.name not in _DATA_TYPES or not dtype.isnative:
        raise TypeError(f"combine sums rows of {', '.join(_DATA_TYPES)}, not of {dtype}")
    return _DATA_TYPES[dtype.name]


def read_rows(operand: Any, role: str, device: int) -> Rows:
    """Copies the operand only if its rows are scattered or misaligned."""
    array = require_array(operand, role)
    if device_of(array) != device:
        raise ValueError(
            f"the dispatcher is on {_place(device)}, but {role} is on {_place(device_of(array))}"
        )
    if not array.ndim:
        raise ValueError(f"{role} has no axis, and so no rows")
    if array.dtype.hasobject:
        raise TypeError(f"{role} holds pointers, which mean nothing to another PE")
    row_bytes, address = math.prod(array.shape[1:]) * array.itemsize, address_of(array)
    pitch = row_bytes if array.flags.c_contiguous else array.strides[0]
    in_place = array.flags.c_contiguous or (pitch >= 0 and array[:1].flags.c_contiguous)
    if not in_place or (address | pitch) % max(array.itemsize, 1):
        array = dense_copy(array, device)
        address, pitch = address_of(array), row_bytes
    return Rows(array, address, pitch, row_bytes, array.shape, array.dtype)


def read_choices(operand: Any, role: str, shape: tuple[int, int]) -> Array:
    """Returns an array with an element for each token and choice."""
    array = as_array(operand)
    if not (array.size or exports_memory(operand)):  # An empty list has no dtype, and only one axis.
        array = numpy.empty((0, shape[1]), INT32)
    if array.shape != shape:
        raise ValueError(f"{role} must have the shape (tokens, top_k), which is {shape}, not {array.shape}")
    return array


def read_experts(operand: Any, shape: tuple[int, int]) -> Array:
    """Returns integers that fit int64."""
    array = read_choices(operand, "expert_ids", shape)
    if array.dtype.kind not in "iu":
        raise TypeError(f"expert_ids must be integers, not {array.dtype}")
    if array.dtype.kind == "i" or array.itemsize < INT64.itemsize:
        return array
    array = array.clip(numpy.uint64(0), numpy.uint64(2**63 - 1))  # A cast would turn the largest into -1.
    return keep(array) if on_gpu(array) else array


def dense(array: Array, dtype: DType, device: int) -> Array:
    """Returns the array in C order, of that dtype and on that device."""
    if device_of(array) != device or not array.flags.c_contiguous or address_of(array) % array.itemsize:
        array = dense_copy(array, device)
    if array.dtype == dtype:
        return array
    return keep(array.astype(dtype)) if on_gpu(array) else array.astype(dtype)


def parts_of(source: Rows, target: Rows, limit: int) -> list[Part]:
    """Cuts rows into parts of at most `limit` bytes."""
    return [
        Part(
            source.address + at,
            source.pitch,
            target.address + at,
            target.pitch,
            min(limit, source.row_bytes - at),
        )
        for at in range(0, source.row_bytes, limit)
    ]


def needs_gradient(operand: Any, role: str, tensors: bool) -> bool:
    """`tensors` says whether the call's results are tensors."""
    if not is_tensor(operand):
        return False
    torch = sys.modules["torch"]
    if torch.autograd.forward_ad.unpack_dual(operand).tangent is not None:
        raise ValueError(f"{role} has a tangent, but pyshmem.moe has no forward-mode gradients")
    needed: bool = operand.requires_grad and torch.is_grad_enabled()
    if needed and not tensors:
        raise TypeError(f"{role} requires gradients, so the call's first operand must be a tensor too")
    return needed


@functools.lru_cache(maxsize=256)  # A dtype's name takes microseconds.
def _describe(shape: tuple[int, ...], dtype: DType) -> str:
    return f"{dtype}{list(shape)}"


@functools.cache
def _torch_dtype(dtype: DType) -> Any:
    if not (dtype.isnative and hasattr(torch := sys.modules["torch"], dtype.name)):
        raise TypeError(f"PyTorch has no dtype like {dtype}")
    return getattr(torch, dtype.name)


def _place(device: int) -> str:
    return "the CPU" if device == HOST else f"GPU {device}"
