// The start of every PE's CPU heap: what the PEs of a host tell each other about the job itself.
#pragma once

#include <pyshmem/detail/rma/device_state.h>

#include "activity.h"
#include "csrc/common/error.h"
#include "csrc/common/signature.h"
#include "csrc/common/ticket_lock.h"
#include "remote_status.h"

namespace pyshmem::core {

constexpr u64 kControlBytes = 64 << 10;

// A stream waits until the pair, as one word, is not zero.
struct alignas(64) StreamFlag {
  u32 raised;     // set by a peer's stream, and cleared by this PE's
  u32 abandoned;  // set by the watchdog, and never cleared
};

struct Failure {
  ErrorKind kind;
  int pe;
  char text[1016];
};

// How far a PE has come in finalize.
enum class PeState : u8 {
  Running,
  Exiting,  // Its program has ended.
  Leaving,  // All its calls are complete.
  Drained,  // Its flags for finalize are complete too, so it needs no more replies.
};

// Lets waiting PEs learn whether any other PE is making progress. Of the answers to a round, the lowest PE's
// is kept.
struct LivenessPoll {
  u64 round;
  u64 present;  // from a PE that is in its own code
  u64 working;  // from one that computes or does I/O there

  static u64 answer(u64 round, int pe) { return round << 16 | u16(~pe); }
  static u64 round_of(u64 answer) { return answer >> 16; }
  static int pe_of(u64 answer) { return u16(~answer); }
};

template <class T>
void merge_max(T& word, T value) {
  T seen = std::atomic_ref(word).load();
  while (seen < value && !std::atomic_ref(word).compare_exchange_weak(seen, value)) {
  }
}

// State that all PEs share. Each host has a copy, and every field only grows, so that copies can be merged.
struct JobState {
  PeState pe_states[kMaxPes];
  u32 exited_pe;  // 1 + a PE that is Leaving although its program did not call finalize
  // Once `exited_pe` is set, or under a test runner, each PE counts the starts and ends of its stalls: odd
  // during one.
  u16 stalls[kMaxPes];
  u32 exit_status;  // 1 + the status with which every process must now end
  LivenessPoll liveness;
  RemoteStatusQuery status_query;
};

struct Control {
  alignas(64) u32 abort;     // The first PE's is the host's: 1 + the PE whose `failure` came first.
  DeviceError device_error;  // from this PE's kernels

  // For barriers on streams of PEs that time-slice a GPU.
  StreamFlag stream_flags[2][kMaxRounds];
  alignas(64) u64 gate;

  alignas(64) TicketLock atomics_lock;  // for engines that update words of this PE's GPU heap

  alignas(64) JobState job_state;  // The first PE's is the host's.
  u64 warned_at;                   // likewise: when a PE last warned of a long wait
  u64 printing_to;                 // likewise: identifies the stderr to which the failure's line first went
  u32 printed;                     // likewise: that line has been written

  // Read by others only to explain a failure.
  Activity activity;
  alignas(64) u32 finished;
  u32 saving;                  // The program has seen the failure, and Python is still running.
  u32 alive;                   // see PeerMonitor
  RecordedCall gpu_calls[64];  // by fingerprint, which is all that a kernel knows of a call
  Failure failure;
};

static_assert(sizeof(Control) <= kControlBytes);

}  // namespace pyshmem::core
