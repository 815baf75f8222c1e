"""Operands that every PE passes whole, such as weights, and that must hold the same values on all."""

import functools
import weakref
import zlib
from collections.abc import Mapping
from typing import Any

import numpy

from pyshmem._base import jit
from pyshmem._base.operands import address_of
from pyshmem._base.raw_arrays import owner_of
from pyshmem.ops._cache import plan_cache
from pyshmem.ops._local.arrays import Array, device_of, is_channels_last, namespace
from pyshmem.ops._local.scratch import dense

_SAMPLES = 128  # as in compare.cu
_THREADS, _MAX_BLOCKS = 256, 1024

# For each owner of memory, by its id: a weak reference to it, and the addresses seen within it.
_seen: dict[int, tuple[Any, set[int]]] = {}


def seen_before(array: Array) -> bool:
    """Whether an array at this address has been passed here since its memory was allocated."""
    if device_of(array) != "cpu":  # A tensor gets a new CuPy view, with a new owner, at each call.
        return True
    owner = owner_of(array)
    if id(owner) not in _seen:
        _seen[id(owner)] = weakref.ref(owner, functools.partial(_seen.pop, id(owner))), set()
    addresses, address = _seen[id(owner)][1], address_of(array)
    if address in addresses:
        return True
    addresses.add(address)
    return False


def checksum(array: Array, device: str) -> int:
    """A checksum of all the values, which is independent of their memory order. It waits for the GPU."""
    words = dense(array, device).reshape(-1).view(numpy.uint16)
    if device == "cpu":
        return zlib.crc32(words)
    total, blocks = namespace(device).zeros((), numpy.uint64), min(words.size // _THREADS + 1, _MAX_BLOCKS)
    jit.load("ops/checksum.cu", "checksum")((blocks,), (_THREADS,), (words, words.size, total))
    return int(total)


def sampled_checksum(array: Array) -> int:
    """A checksum of evenly spaced values. It is enough to detect weights that each PE drew for itself."""
    sample = array.reshape(-1) if array.size <= _SAMPLES else array[_sample_indices(array.shape)]
    return zlib.crc32((sample if device_of(array) == "cpu" else sample.get()).tobytes())


@plan_cache
def _sample_indices(shape: tuple[int, ...]) -> tuple[Array, ...]:
    return numpy.unravel_index(numpy.linspace(0, numpy.prod(shape) - 1, _SAMPLES, dtype=numpy.int64), shape)


def kernel_arguments(arrays: Mapping[str, Array]) -> tuple[list[tuple[int, int]], int]:
    """The address and size of each array that compare.cu can sample, and a code for the memory orders."""
    spans, layout = [], 0
    for array in arrays.values():
        order = 0 if device_of(array) == "cpu" else _dense_order(array)
        if order:
            spans.append((array.data.ptr, array.nbytes))
        layout = 4 * layout + order
    return spans, layout


def _dense_order(array: Array) -> int:
    flags = array.flags
    return 1 if flags.c_contiguous else 2 if flags.f_contiguous else 3 * is_channels_last(array)
