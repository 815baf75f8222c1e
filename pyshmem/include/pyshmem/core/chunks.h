// Where a heap's chunks end, and their keys. The table only grows, so readers take no lock.
#pragma once

#include "wqe.h"

namespace pyshmem::core {

constexpr u32 kMaxChunks = 256;

// The local key for host memory outside the heaps. Only the engine honours it.
constexpr u32 kProcessKey = 0x100;

// In place of the distance from this PE's heap to a peer's, which loads and stores do not reach.
constexpr i64 kUnmapped = 1;

struct PeerKeys {
  u64 base;  // of the peer's heap, in the peer's address space
  u32 keys[kMaxChunks];
};

// Registered memory, and how much more of it the same key covers.
struct Stretch {
  Keyed start;
  u64 bytes;
};

struct ChunkTable {
  char* base;
  const PeerKeys* peers;
  u32 on_gpu;
  u32 local_keys[kMaxChunks];
  u64 ends[kMaxChunks];
  // These two are stored last.
  u64 count;
  u64 bytes;

  PYSHMEM_FN bool covers(const void* address, u64 length) const {
    const u64 offset = offset_of(address), size = load(&bytes);
    return offset <= size && length <= size - offset;
  }

  PYSHMEM_FN Stretch remote(const void* address, int pe) const {
    const PeerKeys& peer = global(peers)[pe];
    const u64 offset = offset_of(address);
    const u32 chunk = chunk_of(offset);
    return {{peer.base + offset, peer.keys[chunk]}, ends[chunk] - offset};
  }

  PYSHMEM_FN Stretch local(const void* address) const {
    const u64 offset = offset_of(address);
    const u32 chunk = chunk_of(offset);
    return {{reinterpret_cast<u64>(address), local_keys[chunk]}, ends[chunk] - offset};
  }

 private:
  PYSHMEM_FN u64 offset_of(const void* address) const {
    return reinterpret_cast<u64>(address) - reinterpret_cast<u64>(base);
  }

  // An offset past the end gets the last chunk, whose key the NIC then refuses.
  PYSHMEM_FN u32 chunk_of(u64 offset) const {
    u32 low = 0, high = u32(load(&count)) - 1;
    PYSHMEM_NO_UNROLL
    while (low < high) {
      const u32 middle = (low + high) / 2;
      if (offset < ends[middle]) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }
};

}  // namespace pyshmem::core
