// What the library keeps at the start of the CPU heap, ahead of the teams' memory.
#pragma once

#include <pyshmem/detail/mlx5/self_test.h>

#include "csrc/failure/control.h"

namespace pyshmem::core {

// One PE's message to another in a Rendezvous.
struct alignas(32) Ballot {
  u64 fingerprint, votes;
  u64 number;  // stored last
};

struct HostLayout {
  static constexpr u32 kBounceSlots = 4, kFetchSlots = 1024, kSwapBanks = 4, kSwapsPerBank = 1024;
  static constexpr u64 kBounceBytes = 256 << 10;

  union {
    Control control;
    char control_pages[kControlBytes];
  };
  Ballot ballots[kMaxPes];  // by sender
  // A NIC reaches only registered memory, so these lie here although no peer touches them.
  alignas(4096) char answers[kMaxPes][sizeof(RecordedCall)];  // see diagnostic_read.h
  char bounce[kBounceSlots][kBounceBytes];
  u64 fetched[kFetchSlots];                // see NicFetches
  u64 swapped[kSwapBanks][kSwapsPerBank];  // see SwapLoops
  u32 bounce_locks[kBounceSlots], fetch_locks[kFetchSlots], swap_locks[kSwapBanks];
  SelfTestMemory self_test;

  static HostLayout& of(char* heap) { return *reinterpret_cast<HostLayout*>(heap); }
};

}  // namespace pyshmem::core
