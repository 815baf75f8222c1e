// The start of every PE's CPU heap: what PEs tell each other about the job itself.
#pragma once

#include <pyshmem/core/device_state.h>

#include "error.h"

namespace pyshmem::core {

constexpr u64 kControlBytes = 64 << 10;

// What a PE knows, part way through a collective call, of those it has heard from.
struct Consensus {
  u64 lowest, highest;  // of fingerprint << 16 | PE
  u64 votes;            // the AND of all
};

// Written by one PE only.
struct alignas(64) Note {
  Consensus consensus;
  u64 epoch;  // stored last
};

// A stream waits until the pair, as one word, is not zero.
struct alignas(64) StreamFlag {
  u32 raised;     // by a peer's stream; this PE's lowers it
  u32 abandoned;  // by the watchdog, for good
};

struct Failure {
  ErrorKind kind;
  char text[1020];
};

struct Control {
  alignas(64) u32 abort;  // PE 0's is the job's: 1 + the first PE to fail
  Trouble trouble;        // from this PE's kernels

  // A PE is at most one call ahead of another, so two banks suffice.
  Note notes[2][kMaxRounds];

  // For barriers on streams of PEs that take turns on a GPU.
  StreamFlag stream_flags[2][kMaxRounds];
  alignas(64) u64 gate;

  alignas(64) u32 atomics_lock;  // held by the engine that is updating a word of this PE's GPU heap

  // Read by others only to explain a failure.
  alignas(64) u64 epoch;  // of the latest collective call entered
  u32 finished;
  char call[512];
  Failure failure;
};

static_assert(sizeof(Control) <= kControlBytes);

}  // namespace pyshmem::core
