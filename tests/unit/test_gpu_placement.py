"""Where a GPU heap puts arrays: each within one chunk, unless that would waste memory or need too much."""

import random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from pyshmem._errors import SharedFailure
from pyshmem._heap import GRANULE, TEAMS_BYTES, SymmetricHeap

MIB, GPU_BYTES = 1 << 20, 64 << 30


class Gpu:
    """The heap of a lone PE, on a GPU that has `room` bytes for it."""

    def __init__(self, room=GPU_BYTES):
        self.memory, self.room, self.edges = Mock(base=0, stride=GPU_BYTES, bytes=TEAMS_BYTES), room, []
        runtime = Mock(agree=lambda _, votes: votes)
        self.heap = SymmetricHeap(SimpleNamespace(heap=self.memory, device=self, add=self.add), runtime, 0)

    def add(self, _, size):
        if self.memory.bytes + size > self.room:
            raise SharedFailure(MemoryError("the GPU is full"))
        self.edges.append(self.memory.bytes)
        self.memory.bytes += size

    def allocate(self, size, align=256):
        return self.heap.allocate("", size, align)

    def whole(self, block):
        whole = not any(block.address < edge < block.address + block.size for edge in self.edges)
        assert whole == (block.address + block.size - 1 in self.heap.chunk_at(block.address))
        return whole


def test_arrays_that_come_and_go_lie_in_one_chunk():
    gpu, live, choose = Gpu(), {}, random.Random(1)
    for _ in range(500):
        block = live[choose.randrange(30)] = gpu.allocate(int(2 ** choose.uniform(0, 27)))
        assert gpu.whole(block)


def test_ever_larger_arrays_waste_little():
    gpu = Gpu()
    for size in range(100 * MIB, 4000 * MIB, 50 * MIB):
        gpu.allocate(size)
        assert gpu.memory.bytes < 1.1 * (TEAMS_BYTES + size + GPU_BYTES / 32)
    assert not gpu.whole(gpu.allocate(size))
    assert gpu.whole(gpu.allocate(size, GRANULE))


def test_a_full_gpu_splits_an_array_unless_its_alignment_forbids():
    gpu = Gpu(room=TEAMS_BYTES + 150 * MIB)
    gpu.allocate(100 * MIB)
    with pytest.raises(SharedFailure):
        gpu.allocate(120 * MIB, GRANULE)
    assert not gpu.whole(gpu.allocate(120 * MIB))
