// Arguments of the kernels that carry out host calls on the GPU heap.
#pragma once

#include <pyshmem/detail/collectives/launches.h>
#include <pyshmem/detail/mlx5/verbs.h>
#include <pyshmem/detail/rma/device_state.h>
#include <pyshmem/detail/rma/indexed.h>
#include <pyshmem/detail/rma/strided.h>

namespace pyshmem::core {

// Off the direct path, operands outside the heap pass through these slots, which lie inside it.
constexpr u32 kBounceSlots = 16;
constexpr u64 kBounceSlotBytes = 1 << 20;

// What a block moves of a contiguous transfer on the direct path.
constexpr u64 kSliceBytes = 16 << 10;

struct Bounce {
  alignas(256) u32 locks[kBounceSlots];
  alignas(256) char slots[kBounceSlots][kBounceSlotBytes];
};

struct TransferLaunch {
  Strided remote;
  Strided local;  // with null data, a view of `value`
  Segment value;
  u64 bytes;
  u32 unit;  // the widest access that every address, run and stride allows
  Direction direction;
  int pe;
  Bounce* bounce;  // null if `local` is contiguous and symmetric
};

struct AtomicLaunch {
  void* target;
  AtomicCall call;
  int pe;
  void* result;  // of the word's width; null if unwanted
};

struct SignalLaunch {
  u64* signal;
  u64 value;
  Signal op;
  int pe;
};

struct WaitLaunch {
  const void* ivar;
  Word word;
  Cmp cmp;
  u64 value;
};

constexpr u32 kPoisonThreads = 256;

constexpr u32 kIndexedThreads = 256, kIndexedQueuedThreads = 512;
constexpr u32 kCheckedAtOnce = 4;  // items, by a thread
// The most words in which a block combines its updates before it applies them.
constexpr u64 kSharedBins = 4096;

// A private, dense stand-in for the same rows of every owner's table.
struct Mirror {
  char* data;  // null if there is none
  u64 first_row, rows;
};

struct IndexedLaunch {
  IndexedCall call;
  u32 unit;  // an atomic's word, or else the widest access that every address, run and stride allows
  // Memory for `mirror`, or for `claims` and `won`. The first kernel sets all its words to `scratch_fill`.
  u64* scratch;
  u64 scratch_words, scratch_fill;
  Mirror mirror;
  Claims claims;
  u8* won;  // by item, whether its claim has succeeded; null if duplicates may all be written
  Bounce* bounce;
};

// A copy of `Members::list` that travels with a launch.
struct PeList {
  u16 pes[kMaxPes];
};

// A gate is a word of host memory at which a stream waits while it is not zero.
struct GateLaunch {
  u64* own;
  const KeyedAddress* gates;  // every PE's
};

}  // namespace pyshmem::core
