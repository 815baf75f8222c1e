"""Symmetric arrays: every PE has one of the same shape at the same place in its heap."""

import math
import operator
import pickle
from collections.abc import Sequence, Sized
from typing import Any, Literal, SupportsIndex, overload

import numpy
from numpy.typing import DTypeLike, NDArray

from pyshmem._api.teams import Team
from pyshmem._base.observers import observed
from pyshmem._base.operands import Array, as_array, checked_items, exports_memory, on_gpu, require_array
from pyshmem._base.raw_arrays import copyable
from pyshmem._base.types import Device, DeviceOrAuto, GpuArray, HostArray
from pyshmem._base.values import check_times
from pyshmem._cuda.gpu import current_gpu, why_no_gpu_on_any_pe
from pyshmem._cuda.staging import copy_beside
from pyshmem._memory.heap import GRANULE, Block
from pyshmem._runtime.job import agree, checking_arguments, current_job, failing_job_on_error

Shape = SupportsIndex | Sequence[SupportsIndex]
Order = Literal["C", "F"]

# No two arrays share a cache line, so polling one does not slow puts to another.
_ALIGNMENT = {"cpu": 128, "cuda": 256}
_MAX_AXES = 64
_ZERO_BYTES = object()


@overload
def empty(
    shape: Shape,
    dtype: DTypeLike = float,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: Literal["cpu"] = "cpu",
) -> HostArray: ...
@overload
def empty(
    shape: Shape,
    dtype: DTypeLike = float,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: Literal["cuda"],
) -> GpuArray: ...
@overload
def empty(
    shape: Shape,
    dtype: DTypeLike = float,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: DeviceOrAuto,
) -> Array: ...
@observed
def empty(
    shape: Shape,
    dtype: DTypeLike = float,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: DeviceOrAuto = "cpu",
) -> Array:
    """A symmetric array whose elements are not set. Collective.

    `device` is "cpu" for a NumPy array, "cuda" for a CuPy array, or "auto": "cuda" if every PE has a GPU.
    `order` is "C" or "F". `align` is a power of two, in bytes, up to 2 MiB.
    """
    return _create("empty", shape, dtype, None, order, align, device)


@overload
def zeros(
    shape: Shape,
    dtype: DTypeLike = float,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: Literal["cpu"] = "cpu",
) -> HostArray: ...
@overload
def zeros(
    shape: Shape,
    dtype: DTypeLike = float,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: Literal["cuda"],
) -> GpuArray: ...
@overload
def zeros(
    shape: Shape,
    dtype: DTypeLike = float,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: DeviceOrAuto,
) -> Array: ...
@observed
def zeros(
    shape: Shape,
    dtype: DTypeLike = float,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: DeviceOrAuto = "cpu",
) -> Array:
    """A symmetric array of zeros. Collective.

    `device` is "cpu" for a NumPy array, "cuda" for a CuPy array, or "auto": "cuda" if every PE has a GPU.
    `order` is "C" or "F". `align` is a power of two, in bytes, up to 2 MiB.
    """
    return _create("zeros", shape, dtype, _ZERO_BYTES, order, align, device)


@overload
def ones(
    shape: Shape,
    dtype: DTypeLike = float,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: Literal["cpu"] = "cpu",
) -> HostArray: ...
@overload
def ones(
    shape: Shape,
    dtype: DTypeLike = float,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: Literal["cuda"],
) -> GpuArray: ...
@overload
def ones(
    shape: Shape,
    dtype: DTypeLike = float,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: DeviceOrAuto,
) -> Array: ...
@observed
def ones(
    shape: Shape,
    dtype: DTypeLike = float,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: DeviceOrAuto = "cpu",
) -> Array:
    """A symmetric array of ones. Collective.

    `device` is "cpu" for a NumPy array, "cuda" for a CuPy array, or "auto": "cuda" if every PE has a GPU.
    `order` is "C" or "F". `align` is a power of two, in bytes, up to 2 MiB.
    """
    return _create("ones", shape, dtype, 1, order, align, device)


@overload
def full(
    shape: Shape,
    fill_value: Any,
    dtype: DTypeLike | None = None,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: Literal["cpu"] = "cpu",
) -> HostArray: ...
@overload
def full(
    shape: Shape,
    fill_value: Any,
    dtype: DTypeLike | None = None,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: Literal["cuda"],
) -> GpuArray: ...
@overload
def full(
    shape: Shape,
    fill_value: Any,
    dtype: DTypeLike | None = None,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: DeviceOrAuto,
) -> Array: ...
@observed
def full(
    shape: Shape,
    fill_value: Any,
    dtype: DTypeLike | None = None,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: DeviceOrAuto = "cpu",
) -> Array:
    """A symmetric array of `fill_value`, which may differ between PEs. Collective.

    `device` is "cpu" for a NumPy array, "cuda" for a CuPy array, or "auto": "cuda" if every PE has a GPU.
    `order` is "C" or "F". `align` is a power of two, in bytes, up to 2 MiB.
    """
    value = _initial("full", fill_value, dtype)
    return _create("full", shape, value.dtype, value, order, align, device)


@overload
def array(
    obj: Any,
    dtype: DTypeLike | None = None,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: Literal["cpu"] = "cpu",
) -> HostArray: ...
@overload
def array(
    obj: Any,
    dtype: DTypeLike | None = None,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: Literal["cuda"],
) -> GpuArray: ...
@overload
def array(
    obj: Any,
    dtype: DTypeLike | None = None,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: DeviceOrAuto,
) -> Array: ...
@observed
def array(
    obj: Any,
    dtype: DTypeLike | None = None,
    *,
    order: Order = "C",
    align: SupportsIndex | None = None,
    device: DeviceOrAuto = "cpu",
) -> Array:
    """A symmetric copy of `obj`, whose values may differ between PEs. Collective.

    `device` is "cpu" for a NumPy array, "cuda" for a CuPy array, or "auto": "cuda" if every PE has a GPU.
    `order` is "C" or "F". `align` is a power of two, in bytes, up to 2 MiB.
    """
    value = _initial("array", obj, dtype)
    return _create("array", value.shape, value.dtype, value, order, align, device)


@overload
def new_signal(*, device: Literal["cpu"] = "cpu") -> NDArray[numpy.uint64]: ...
@overload
def new_signal(*, device: Literal["cuda"]) -> GpuArray: ...
@overload
def new_signal(*, device: DeviceOrAuto) -> Array: ...
@observed
def new_signal(*, device: DeviceOrAuto = "cpu") -> Array:
    """A signal for `put_signal`: a symmetric array of one uint64, set to 0. Collective.

    `device` is "cpu" for a NumPy array, "cuda" for a CuPy array, or "auto": "cuda" if every PE has a GPU.
    """
    return _create("new_signal", 1, "uint64", _ZERO_BYTES, "C", None, device)


@observed
def free(a: Array) -> None:
    """Completes pending work and frees `a`. Later calls on `a` or its views raise ValueError. Collective.

    Once every PE has dropped them, the memory is reused or given back, as for arrays that were never freed.
    """
    job = current_job()
    with checking_arguments("free"):
        a = require_array(a, "array")
        device = "cuda" if on_gpu(a) else "cpu"
        offset = job.runtime.locate(a)
        if a.size and job.heaps[device].size_at(offset) != a.nbytes:
            raise ValueError(f"free takes a whole symmetric array, not a view of shape {a.shape} into one")
    job.quiet_all()
    with failing_job_on_error("free"):
        job.heaps[device].release_unused(
            f"free({a.nbytes} bytes at offset {offset if a.size else 0} on {device})"
        )
    if a.size:
        job.heaps[device].free(offset)
        job.free_count += 1


def reclaim_heaps() -> None:
    """Collective. `barrier_all` calls this when every PE may have memory to give back."""
    with failing_job_on_error("barrier_all"):
        for heap in current_job().heaps.values():
            heap.release_unused("barrier_all()")


def resolve_device(device: str) -> Device:
    """Returns "cpu" or "cuda", and starts the GPU if needed. Collective at the job's first use of it."""
    if device not in ("cpu", "cuda", "auto"):
        raise ValueError(f"device is {device!r}; it must be 'cpu', 'cuda' or 'auto'")
    if device == "cpu" or (device == "auto" and why_no_gpu_on_any_pe()):
        return "cpu"
    current_gpu()
    return "cuda"


def _initial(call: str, obj: Any, dtype: DTypeLike | None) -> Array:
    """Collective, because making an array of `obj` may take more memory than one PE has."""
    value = None
    # An error that depended on one PE's values, such as an underflow, would fail the job.
    with checking_arguments(call), numpy.errstate(under="ignore"):
        try:
            value = as_array(obj) if exports_memory(obj) else numpy.asarray(checked_items(obj), dtype)
            value = value if dtype is None else value.astype(dtype, copy=False)
            if dtype is not None and not on_gpu(value):
                check_times(obj, value)
        except OverflowError as error:
            raise ValueError(str(error)) from None
        except MemoryError:
            value = None
    if not current_job().runtime.agree(f"{call}()", value is not None):
        raise MemoryError(f"a PE has no memory for the values that it passed to {call}()")
    return value


def _create(
    call: str, shape: Shape, dtype: Any, value: Any, order: Order, align: SupportsIndex | None, device: str
) -> Array:
    job = current_job()
    with checking_arguments(call):
        extents, dtype = read_layout(shape, dtype)
        _check(extents, value, order, align)
        device = resolve_device(device)
        if device == "cuda":
            check_gpu_dtype(dtype)

    size, alignment = math.prod(extents) * dtype.itemsize, max(int(align or 1), _ALIGNMENT[device])
    extras = (f", order={order!r}" if order != "C" else "") + (f", align={align}" if align else "")
    description = f"an allocation of {size} bytes (shape {extents}, {dtype}, device={device!r}{extras})"
    with failing_job_on_error(call):
        raw = _raw_bytes(job.heaps[device].allocate(description, size, alignment), device)
        result = _view(raw, extents, dtype, order)
        if value is _ZERO_BYTES:
            raw.fill(0)
        elif value is not None and size:
            value = as_array(value).astype(dtype, copy=False)
            value = value if on_gpu(value) == on_gpu(result) else copy_beside(value, result)
            copyable(result)[...] = copyable(value)
        if value is not None and device == "cuda":
            job.runtime.synchronize(call)
        agree(description)  # No put may arrive before its target has been filled.
    return result


def _extents(shape: Shape) -> tuple[int, ...]:
    try:
        return (operator.index(shape),)  # type: ignore[arg-type]
    except TypeError:
        extents: Any = shape
    if isinstance(extents, Sized) and len(extents) > _MAX_AXES:  # It may be data, passed by mistake.
        raise ValueError(f"an array may have at most {_MAX_AXES} axes, not {len(extents)}")
    return tuple(map(operator.index, extents))


def read_layout(shape: Shape, dtype: DTypeLike) -> tuple[tuple[int, ...], numpy.dtype[Any]]:
    # An empty array has NumPy's own reading of the arguments: "U" is "U1", and "(2,)i4" adds an axis.
    like = numpy.empty(0, dtype)
    extents, dtype = _extents(shape) + like.shape[1:], like.dtype
    if min(extents, default=0) < 0:
        raise ValueError(f"shape {extents} has a negative extent")
    if 0 in extents or not dtype.itemsize or len(extents) > _MAX_AXES:
        # This takes no memory, and NumPy would otherwise refuse the shape after the PEs have agreed.
        numpy.empty(extents, dtype)
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds pointers, which mean nothing to another PE")
    return extents, dtype


def check_gpu_dtype(dtype: numpy.dtype[Any]) -> None:
    if dtype.char in "SUMmgG" or not dtype.isnative:
        raise TypeError(f"CuPy has no arrays of dtype {dtype}")


def _check(extents: tuple[int, ...], value: Any, order: str, align: SupportsIndex | None) -> None:
    if order not in ("C", "F"):
        raise ValueError(f"order is {order!r}; it must be 'C' or 'F'")
    if align is not None and not (
        0 < (bytes_ := operator.index(align)) <= GRANULE and bytes_.bit_count() == 1
    ):
        raise ValueError(f"align is {align}; it must be a power of two up to {GRANULE}")
    if getattr(value, "ndim", 0) and numpy.broadcast_shapes(value.shape, extents) != extents:
        raise ValueError(f"a value of shape {value.shape} does not fill shape {extents}")


def team_memory(team: Team, device: str) -> Array:
    """Returns the team's own symmetric bytes. They hold whatever the last team in its slot left there."""
    return _raw_bytes(current_job().heaps[device].team_block(team._member().slot), device)


def _raw_bytes(block: Block, device: str) -> Array:
    if device == "cpu":
        return numpy.asarray(block)
    import cupy

    memory = cupy.cuda.UnownedMemory(block.address, block.size, block, current_gpu().ordinal)
    return cupy.ndarray(block.size, "uint8", cupy.cuda.MemoryPointer(memory, 0))


def _view(raw: Array, extents: tuple[int, ...], dtype: numpy.dtype[Any], order: Order) -> Array:
    if not on_gpu(raw):
        # Views of records must lead back to this array, not to its bytes, to show which fields they omit.
        buffer: Any = pickle.PickleBuffer(raw) if dtype.names else raw
        return numpy.ndarray(extents, dtype, buffer, order=order)
    return type(raw)(extents, dtype, raw.data, order=order)
