// Bounds on waiting. Every spin has a deadline and checks the job's abort word. Only the first error is kept.
#pragma once

#include <pyshmem/detail/debug/live_arrays.h>
#include <pyshmem/detail/platform/word.h>

namespace pyshmem::core {

// What a spin is waiting for, so that a timeout can say.
enum class Awaited : u32 {
  RingSpace,
  Completion,
  Retry,
  Buffer,
  Value,
  Barrier,
  Stream,
  Collective,
  Connection,
  Event
};

enum class Cause : u32 {
  None,
  Timeout,         // detail: a collective's fingerprint << 32 | an Awaited
  Completion,      // detail: the CQE's vendor syndrome << 16 | its opcode << 8 | its syndrome
  Mismatch,        // detail: our call's fingerprint << 32 | the peer's
  BadPe,           // pe: the number given
  NotSymmetric,    // detail: the address
  Misaligned,      // detail: the address
  BadIndex,        // detail: the index
  Overflow,        // detail: the bytes that a target lacks room for
  BadCounts,       // detail: the rows of an alltoallv's source
  UnexpectedRows,  // pe: their sender; detail: their number
  BadExpert,       // pe: the token; detail: the number given
  OverCapacity,    // pe: the capacity; detail: the rows that arrive
  ShortOutputs,    // pe: their rows; detail: the rows of the batch
  OtherBatch,      // pe: the member that passed one
  NoSuchOp,        // detail: a Reduce
  BadGrid,         // pe: the axis; detail: its extent
  Misuse,          // see DeviceError::misuse
};

// A wait that has lasted this long may be for a PE that has left.
constexpr u64 kStalledNs = 1'000'000'000;

// What a wait for a value saw last, before the job failed.
struct UnmetWait {
  u64 seen, awaited;
  Word word;
  Cmp cmp;
  u32 valid;  // stored last
};

struct DeviceError {
  static constexpr int kMaxAbsent = 64;

  u32 cause;  // a Cause, stored last
  int pe;
  u64 detail;
  Misuse misuse;
  UnmetWait unmet;
  u32 stalled;             // set repeatedly by a wait for a peer that has lasted kStalledNs
  u32 blocked;             // likewise, by a long wait for anything but a peer
  u32 polled;              // likewise, by tests that find their condition unmet
  u32 timeout_deferred;    // set by the host, for as long as no wait may time out
  u32 absent[kMaxAbsent];  // 1 + each PE that a collective gave up on, by its rank modulo kMaxAbsent
};

// A kernel's view of the job's health. It never traps, since that would take the CUDA context with it.
// The ring takes any type with this `report` and `Spin`; host calls bring their own.
struct SpinGuard {
  u32 failed;                 // in GPU memory: mirrors *abort for callers that cannot afford to cross PCIe
  u32 report_lock;            // a lock, never released
  const u32* abort;           // in host memory
  DeviceError* device_error;  // in host memory
  u64 timeout_ns;             // 0: no limit
  // When a waiter last read `abort`, reported a long wait, and reported an unmet test.
  u64 abort_read_at = 0, stall_reported_at = 0, polled_at = 0;
  u32 unmet_lock = 0;  // a lock on `device_error->unmet`, never released

  PYSHMEM_FN bool cached_ok() const { return !load_cached(&failed); }

  PYSHMEM_FN bool ok() {
    if (load_acquire(&failed)) return false;
    if (!load(abort)) return true;
    store(&failed, 1u);
    return false;
  }

  PYSHMEM_FN void report(Cause cause, int pe, u64 detail) {
    if (try_lock(&report_lock)) {
      device_error->pe = pe;
      device_error->detail = detail;
      fence(FenceScope::System);
      store(&device_error->cause, static_cast<u32>(cause));
    }
    store(&failed, 1u);
  }

  PYSHMEM_FN void record_unmet(u64 seen, u64 awaited, Word word, Cmp cmp) {
    if (!try_lock(&unmet_lock)) return;
    device_error->unmet = {seen, awaited, word, cmp, 0};
    fence(FenceScope::System);
    store(&device_error->unmet.valid, 1u);
  }

  // A loop around `test` is a wait, which the host must not mistake for work.
  PYSHMEM_FN void note_unmet_test() {
    if (is_due(&polled_at, clock_ns())) store(&device_error->polled, 1u);
  }

  // The GPU serves accesses to one word of host memory one at a time, at about a microsecond each. A thousand
  // waiters that each made their own would only queue there, so one makes it for all.
  PYSHMEM_FN static bool is_due(u64* last, u64 now) {
    constexpr u64 kIntervalNs = 100'000;
    const u64 then = load_local(last);
    return larger(now, then) - smaller(now, then) > kIntervalNs && compare_swap(last, then, now);
  }

  // One wait. Call `again` after each unsuccessful poll; it returns whether to poll again.
  class Spin {
   public:
    PYSHMEM_FN Spin(SpinGuard* guard, Awaited what, int pe, u32 fingerprint = 0)
        : guard_(guard), what_(what), pe_(pe), fingerprint_(fingerprint) {}

    // `backlog` is how many blocks of a ring go first, while another thread polls it. Thousands of threads
    // may be waiting, so they sleep to reduce contention on the word that all poll. Those that await room are
    // spread out by their backlogs; those that await a completion may all have the same, and back off with
    // time.
    PYSHMEM_FN bool again(u64 backlog = 0) {
      const u64 age_penalty = what_ == Awaited::Completion ? u64{iterations_} * iterations_ : 0;
      if (backlog) back_off(smaller((backlog + age_penalty) * kNsPerBlock, kMaxSleepNs));
      if (!kInKernel) back_off();
      if (likely(++iterations_ % kIterationsPerCheck != 0)) return true;
      const u64 now = clock_ns();
      if (!start_) start_ = now;
      const bool expired = guard_->timeout_ns && now - start_ > guard_->timeout_ns;
      if ((expired || now - start_ > kStalledNs) && is_due(&guard_->stall_reported_at, now)) {
        store(needs_peer() ? &guard_->device_error->stalled : &guard_->device_error->blocked, 1u);
        if (expired && !load(&guard_->device_error->timeout_deferred))
          guard_->report(Cause::Timeout, pe_, u64{fingerprint_} << 32 | static_cast<u32>(what_));
      }
      return is_due(&guard_->abort_read_at, now) ? guard_->ok() : !load_local(&guard_->failed);
    }

   private:
    static constexpr u32 kIterationsPerCheck = 256;
    static constexpr u64 kNsPerBlock = 16, kMaxSleepNs = 50'000;

    PYSHMEM_FN bool needs_peer() const {
      return what_ == Awaited::Value || what_ == Awaited::Barrier || what_ == Awaited::Collective;
    }

    SpinGuard* guard_;
    Awaited what_;
    int pe_;
    u32 fingerprint_;
    u32 iterations_ = 0;
    u64 start_ = 0;
  };
};

}  // namespace pyshmem::core
