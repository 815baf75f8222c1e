// Registered memory for the fuzzer, twice over: as the engine changes it, and as it should be.
#pragma once

#include <vector>

#include "csrc/memory/regions.h"

namespace pyshmem::core {

// Each is an allocation of its own, so AddressSanitizer sees a step off either end.
struct Chunk {
  int pe;
  u32 key;
  u64 address, bytes;
  bool mapped = true;
  std::vector<u8> actual{}, expected{}, initial{};
};

class Memory {
 public:
  static constexpr u64 kLargest = 4160;
  // What libmlx5's WQEs in the seeds name.
  static constexpr u64 kRemote = 0x7f1122334458, kLocal = 0x7e99aabbccd0;
  static constexpr u32 kRemoteKey = 0xa1b2c3d4, kLocalKey = 0x0e1f2a3b;

  Memory() {
    u32 noise = 1;
    for (Chunk& chunk : chunks_) {
      chunk.initial.resize(chunk.bytes);
      for (u8& byte : chunk.initial) byte = (noise = noise * 1664525 + 1013904223) >> 24;
      chunk.actual = chunk.expected = chunk.initial;
      if (chunk.key == kProcessKey) continue;
      char* mapped = chunk.mapped ? reinterpret_cast<char*>(chunk.actual.data()) : nullptr;
      const Region region{chunk.address, chunk.bytes, mapped, false, chunk.key};
      regions.add(chunk.pe, region);
      if (mapped) mapped_regions.add(chunk.pe, region);
    }
    chunks_.back().address = reinterpret_cast<u64>(chunks_.back().actual.data());
  }

  void reset() {
    for (Chunk& chunk : chunks_) chunk.actual = chunk.expected = chunk.initial;
  }

  bool as_expected() const {
    for (const Chunk& chunk : chunks_) {
      if (chunk.actual != chunk.expected) return false;
    }
    return true;
  }

  // Where the bytes are in the expected memory, or null unless the key opens them all.
  u8* open(int pe, u32 key, u64 address, u64 bytes) {
    using Wide = unsigned __int128;
    for (Chunk& chunk : chunks_) {
      const bool inside =
          address >= chunk.address && Wide{address} + bytes <= Wide{chunk.address} + chunk.bytes;
      if (chunk.pe == pe && chunk.key == key && chunk.mapped && inside)
        return &chunk.expected[address - chunk.address];
    }
    return nullptr;
  }

  // Of memory outside the heaps, which ends where that of the longest possible transfer does.
  u64 private_address(u64 bytes) const {
    return chunks_.back().address + kLargest - std::min(bytes, kLargest);
  }

  Regions regions{2};
  Regions mapped_regions{2};  // for a network, whose peer has mapped all its own

 private:
  std::vector<Chunk> chunks_{
      {1, kRemoteKey, kRemote - 24, kLargest},
      {1, kRemoteKey + 1, kRemote - 24 + kLargest, 100},  // the next chunk
      {1, kRemoteKey + 2, kRemote - 24, 64, /*mapped=*/false},
      {1, kRemoteKey + 3, 0, 64},
      {1, kRemoteKey + 4, ~u64{0} - 63, 64},
      {0, kRemoteKey ^ 0x10000, kRemote - 24, 64},  // another PE's, in the same slot and at the same address
      {0, kLocalKey, kLocal - 16, kLargest},
      {0, kProcessKey, 0, kLargest},
  };
};

}  // namespace pyshmem::core
