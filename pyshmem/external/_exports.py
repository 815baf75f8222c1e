"""Symmetric arrays, in the forms that Vulkan imports."""

from dataclasses import dataclass, field
from typing import NamedTuple, SupportsIndex

from pyshmem._base.operands import Array, on_gpu, require_array
from pyshmem._memory.allocator import round_up
from pyshmem._memory.heap import GRANULE
from pyshmem._runtime.job import current_job
from pyshmem.external._imports import integer


class ExportedMemory(NamedTuple):
    """The result of `export_memory`: a whole allocation, and where the array lies in it."""

    fd: int
    """An opaque descriptor. The caller closes it, unless a successful `vkAllocateMemory` has taken it."""
    allocation_size: int
    offset: int
    """The array's offset within the allocation, in bytes."""


@dataclass(frozen=True)
class HostMemory:
    """Whole pages round a symmetric array, which this keeps alive. Keep it until `vkFreeMemory`."""

    address: int
    allocation_size: int
    offset: int
    """The array's offset from `address`, in bytes."""
    _array: Array = field(repr=False, compare=False)


def export_memory(array: Array) -> ExportedMemory:
    """The allocation that holds a symmetric GPU array, or a contiguous view of one. Not collective.

    Keep the array for as long as Vulkan uses it: once it is dropped, another may take its place.
    """
    job = current_job()
    array, offset = _locate(array)
    if not on_gpu(array):
        raise ValueError("the array is on the CPU, where Vulkan imports an address: call export_host_memory")
    chunk = job.heaps["cuda"].chunk_at(offset)
    return ExportedMemory(job.runtime.export_chunk(chunk.start), len(chunk), offset - chunk.start)


def export_host_memory(array: Array, alignment: SupportsIndex = 4096) -> HostMemory:
    """The pages that hold a symmetric CPU array, or a contiguous view of one. Not collective.

    `alignment` is the driver's `minImportedHostPointerAlignment`.
    """
    alignment = integer("alignment", alignment, 1, GRANULE)
    if alignment & (alignment - 1):
        raise ValueError(f"alignment is {alignment}; it must be a power of two")
    array, _ = _locate(array)
    if on_gpu(array):
        raise ValueError("the array is on the GPU, where Vulkan imports a descriptor: call export_memory")
    # The heap is mapped in whole granules, so rounding never leaves it.
    offset = array.ctypes.data % alignment
    return HostMemory(array.ctypes.data - offset, round_up(offset + array.nbytes, alignment), offset, array)


def _locate(array: Array) -> tuple[Array, int]:
    array = require_array(array, "array")
    if not array.nbytes:
        raise ValueError(f"an array of shape {array.shape} has no memory to share")
    offset = current_job().runtime.locate(array)
    if not (array.flags.c_contiguous or array.flags.f_contiguous):
        raise ValueError(f"the array (shape {array.shape}, strides {array.strides}) is not contiguous")
    return array, offset
