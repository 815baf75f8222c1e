// Registered memory, as the engine checks it: a key opens one chunk of one PE's heap and nothing else.
#pragma once

#include <pyshmem/core/chunks.h>

#include <array>
#include <vector>

namespace pyshmem::core {

struct Region {
  u64 address;  // as its owner sees it, and as WQEs give it
  u64 bytes;
  char* mapped;  // in this process
  bool on_gpu;
  u32 key;  // stored last; never 0
};

// A checked address. `region` is null for host memory outside the heaps.
struct Place {
  char* address;
  const Region* region;

  bool on_gpu() const { return region && region->on_gpu; }
};

// Only grows, so readers take no lock.
class Regions {
 public:
  explicit Regions(int pes) : tables_(pes) {}

  // A key is its region's index below a random tag, whose top bit sets it apart from 0 and kProcessKey.
  static u32 make_key(bool on_gpu, u32 chunk, u32 random) {
    return (random | 1u << 31) / kSlots * kSlots + on_gpu * kMaxChunks + chunk;
  }

  void add(int pe, const Region& region) {
    Region& slot = tables_[pe][region.key % kSlots];
    slot.address = region.address;
    slot.bytes = region.bytes;
    slot.mapped = region.mapped;
    slot.on_gpu = region.on_gpu;
    store(&slot.key, region.key);
  }

  // A null address, unless the key is right and covers all the bytes.
  Place find(int pe, Keyed at, u64 bytes) const {
    const Region& region = tables_[pe][at.key % kSlots];
    if (!at.key || load(&region.key) != at.key) return {};
    const u64 offset = at.address - region.address;
    if (offset > region.bytes || bytes > region.bytes - offset) return {};
    return {region.mapped + offset, &region};
  }

 private:
  static constexpr u32 kSlots = 2 * kMaxChunks;

  std::vector<std::array<Region, kSlots>> tables_;
};

}  // namespace pyshmem::core
