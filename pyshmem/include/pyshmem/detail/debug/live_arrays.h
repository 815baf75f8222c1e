// The live symmetric arrays of a GPU heap, as kernels compiled under PYSHMEM_CHECK see them.
#pragma once

#include <pyshmem/detail/platform/platform.h>

namespace pyshmem::core {

enum : u32 { kMaxLiveArrays = 1 << 16 };  // NVRTC would emit a constexpr into every kernel's module.

struct Span {
  u64 address, bytes;

  PYSHMEM_FN bool contains(const Span& part) const {
    const u64 offset = part.address - address;
    return offset <= bytes && part.bytes <= bytes - offset;
  }
};

// The host fills the bank that is not in use and then counts `version` up, so it never waits for a kernel.
struct LiveArrays {
  struct Bank {
    u64 count;
    Span arrays[kMaxLiveArrays];  // by address
  };

  u64 version;
  u64 uses;  // counts kernels' calls; while it is constant, no kernel has synchronised PEs
  Bank banks[2];

  // The last array that starts at or before the address; all zeros if none does.
  PYSHMEM_FN Span at_or_before(u64 address) const {
    for (;;) {
      const u64 seen = load_acquire(&version);
      const Bank& bank = banks[seen % 2];
      u64 low = 0, high = smaller(load_acquire(&bank.count), u64{kMaxLiveArrays});
      while (low < high) {
        const u64 middle = (low + high) / 2;
        if (load_acquire(&bank.arrays[middle].address) <= address) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      Span found{};
      if (low)
        found = {load_acquire(&bank.arrays[low - 1].address), load_acquire(&bank.arrays[low - 1].bytes)};
      if (load(&version) == seen) return found;
    }
  }
};

// A call that failed those checks.
struct Misuse {
  enum class Fault : u32 { Pe, Alignment, Heap, Bounds, Length };

  Fault fault;
  u32 block[3], thread[3];
  u64 address, count, element_bytes;
  Span array;  // at or before the address; for a wrong length, its `bytes` are the right one
  char call[40], role[16];
};

}  // namespace pyshmem::core
