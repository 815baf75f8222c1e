"""Vulkan's memory as CuPy arrays."""

import math
from typing import Self, SupportsIndex

from numpy.typing import DTypeLike

from pyshmem._api import arrays
from pyshmem._base.types import GpuArray
from pyshmem._cuda.gpu import current_gpu
from pyshmem._memory.heap import Block
from pyshmem.external._imports import Imports, check_origin, integer, release_unused


class ImportedMemory:
    """The result of `import_memory`. `size` is in bytes."""

    def __init__(self, block: Block, ordinal: int) -> None:
        self.size = block.size
        self._block: Block | None = block
        self._ordinal = ordinal

    def array(self, shape: arrays.Shape, dtype: DTypeLike, offset: SupportsIndex = 0) -> GpuArray:
        """A CuPy array in C order, `offset` bytes into the memory, which it keeps mapped. Not symmetric."""
        import cupy

        block = self._block
        if block is None:
            raise ValueError("the imported memory is closed")
        extents, dtype = arrays.read_layout(shape, dtype)
        arrays.check_gpu_dtype(dtype)
        offset, size = integer("offset", offset, 0, self.size), math.prod(extents) * dtype.itemsize
        if offset + size > self.size:
            raise ValueError(
                f"shape {extents} of {dtype} takes {size} bytes, and the memory has {self.size - offset} "
                f"from offset {offset}"
            )
        # A GPU aligns a complex number as a whole.
        if offset % (alignment := dtype.itemsize if dtype.kind == "c" else dtype.alignment):
            raise ValueError(f"offset is {offset}; for {dtype} it must be a multiple of {alignment}")
        memory = cupy.cuda.UnownedMemory(block.address, block.size, block, self._ordinal)
        return cupy.ndarray(extents, dtype, cupy.cuda.MemoryPointer(memory, offset))

    def close(self) -> None:
        """Gives no more arrays. The memory goes once those it gave are dropped, and the GPU is done."""
        self._block = None
        release_unused()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def import_memory(
    fd: SupportsIndex, size: SupportsIndex, *, dedicated: bool = False, uuid: bytes | None = None
) -> ImportedMemory:
    """Maps the `VkDeviceMemory` behind an opaque descriptor, which stays the caller's to close.

    `size` is its `allocationSize`, and `dedicated` says whether it is a dedicated allocation. `uuid`, if
    given, is that of the Vulkan device, which must be this PE's GPU.
    """
    size = integer("size", size, 1, 2**63 - 1)
    fd = check_origin(fd, uuid)
    imports = Imports.current()
    imports.release_unused()
    mapping = imports.runtime.import_memory(fd, size, bool(dedicated))
    block = Block(mapping, mapping.address, size)
    imports.hold(block, lambda: mapping)  # Dropping the last reference unmaps it.
    return ImportedMemory(block, current_gpu().ordinal)
