// What a PE is doing, kept where its neighbours can read it even while it is stopped.
#pragma once

#include <pyshmem/core/port.h>

#include <atomic>
#include <cstring>
#include <iomanip>

#include "error.h"

// The linker's bounds of this library.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[], _end[];

namespace pyshmem::core {

// A call costs one store: the address of its name, which a neighbour finds in its own copy of this library.
// The watchdog adds the time.
class alignas(64) Activity {
 public:
  void start() {
    image_ = reinterpret_cast<u64>(__ehdr_start);
    image_bytes_ = _end - __ehdr_start;
    enter("init");
    tick(clock_ns());
  }

  void enter(const char* name) { std::atomic_ref(call_).store(u64(name), std::memory_order_relaxed); }

  // Ahead of `enter`, for a name that is not a literal.
  void spell(const char* name) {
    std::strncpy(spelling_, name, sizeof spelling_ - 1);
    store(&spelt_, u64(name));
  }

  // Long waits repeat these as they go on.
  void wait(const char* name, u64 since, u64 now) {
    enter(name);
    store(&waiting_since_, since);
    store(&waiting_at_, now);
  }
  void stall(u64 now) { store(&stalled_at_, now); }
  void stall_gpu(u64 now) { store(&gpu_stalled_at_, now); }

  void tick(u64 now) {
    if (!(load(&call_) & kDated)) {
      store(&called_at_, now);
      std::atomic_ref(call_).fetch_or(kDated);
    }
    store(&ticked_at_, now);
  }

  // Whether the host or the GPU has long been in one wait, which it takes a peer to end.
  bool stalled() const { return fresh(stalled_at_) || fresh(gpu_stalled_at_); }
  std::string stalled_in() const { return fresh(gpu_stalled_at_) ? "a kernel or on a stream" : call(); }

  // To follow "PE 3".
  std::string describe() const {
    const std::string gpu = fresh(gpu_stalled_at_) ? ", and its GPU is waiting" : "";
    if (age(ticked_at_) > kStoppedNs) return text("is stopped, and last called ", call());
    if (fresh(waiting_at_)) return text("has waited in ", call(), " for ", seconds(age(waiting_since_)), gpu);
    return text("last called ", call(), ", ", seconds(load(&call_) & kDated ? age(called_at_) : 0), " ago",
                gpu);
  }

 private:
  static constexpr u64 kDated = u64{1} << 63;
  static constexpr u64 kFreshNs = 300'000'000, kStoppedNs = 1'000'000'000;

  static u64 age(const u64& time) {
    const u64 then = load(&time);
    return clock_ns() - then;
  }
  static bool fresh(const u64& time) { return age(time) < kFreshNs; }
  static std::string seconds(u64 ns) { return text(std::fixed, std::setprecision(1), ns / 1e9, " s"); }

  std::string call() const {
    const u64 address = load(&call_) & ~kDated, offset = address - image_;
    if (address == load(&spelt_)) return spelling_;
    if (offset < image_bytes_ && image_bytes_ == u64(_end - __ehdr_start)) return __ehdr_start + offset;
    return "pyshmem";
  }

  u64 call_, called_at_, ticked_at_;
  u64 waiting_since_, waiting_at_, stalled_at_, gpu_stalled_at_;
  u64 image_, image_bytes_, spelt_;
  char spelling_[112];
};

}  // namespace pyshmem::core
