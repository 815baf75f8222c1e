// The start of every PE's CPU heap: what the PEs of a host tell each other about the job itself.
#pragma once

#include <pyshmem/core/device_state.h>

#include "error.h"
#include "signature.h"

namespace pyshmem::core {

constexpr u64 kControlBytes = 64 << 10;

// A stream waits until the pair, as one word, is not zero.
struct alignas(64) StreamFlag {
  u32 raised;     // by a peer's stream; this PE's lowers it
  u32 abandoned;  // by the watchdog, for good
};

struct Failure {
  ErrorKind kind;
  int pe;
  char text[1016];
};

// How far a PE has come in finalize.
enum class Standing : u8 {
  Running,
  Leaving,  // All its calls are complete.
  Drained,  // So are its flags for finalize: it needs no more answers.
};

struct Control {
  alignas(64) u32 abort;  // The first PE's is the host's: 1 + the PE whose `failure` came first.
  Trouble trouble;        // from this PE's kernels

  // For barriers on streams of PEs that take turns on a GPU.
  StreamFlag stream_flags[2][kMaxRounds];
  alignas(64) u64 gate;

  alignas(64) u32 atomics_lock;  // held by the engine that is updating a word of this PE's GPU heap

  alignas(64) Standing standings[kMaxPes];  // The first PE's are the host's.

  // Read by others only to explain a failure.
  alignas(64) u32 finished;
  RecordedCall gpu_calls[64];  // by fingerprint, which is all that a kernel knows of a call
  Failure failure;
};

static_assert(sizeof(Control) <= kControlBytes);

}  // namespace pyshmem::core
