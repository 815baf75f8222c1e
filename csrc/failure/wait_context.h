// One host call, and how it waits: it spins briefly, then yields, then sleeps.
#pragma once

#include "health.h"

namespace pyshmem::core {

class WaitContext;

// Work that a waiting thread can do in place of spinning.
struct Progress {
  virtual void make_progress(WaitContext& waiter) = 0;

 protected:
  ~Progress() = default;
};

// The PEs of a collective call.
struct CollectiveMembers {
  // The PEs that have not arrived or do not answer. If there are none, it returns the awaited PE.
  virtual std::vector<int> missing(WaitContext& waiter, int awaited) const = 0;
  // Fails the job if a member that has not arrived made the call on the GPU instead. Of the PEs on other
  // hosts, it asks only `remote_pe`.
  virtual void check_devices(WaitContext& waiter, int remote_pe) const = 0;

 protected:
  ~CollectiveMembers() = default;
};

// The host's counterpart of a kernel's SpinGuard.
class WaitContext {
 public:
  // A copy of this size takes long enough to let other threads run meanwhile.
  static constexpr u64 kLongCopyBytes = 64 << 10;
  static constexpr u64 kYieldAfterNs = 50'000, kSleepAfterNs = 1'000'000, kInterruptCheckNs = 50'000'000;

  WaitContext(const char* name, Health& health, Progress* progress = nullptr)
      : name(name), health(health), progress(progress) {}

  const char* const name;
  Health& health;
  Progress* progress;
  const CollectiveMembers* collective_members = nullptr;
  u64 max_sleep_ns = 4'000'000;
  bool sleeping = false;       // The wait is long, and sleeps between polls.
  bool multithreaded = false;  // Another thread of the program may be the one to end its wait.

  // Called before the call may take long, so that a Python call can release the GIL.
  virtual void before_blocking() {}
  // Throws if the user has asked to stop.
  virtual void check_interrupt() {}

  void report(Cause cause, int pe, u64 detail);

  class Spin {
   public:
    Spin(WaitContext* waiter, Awaited what, int pe) : waiter_(*waiter), what_(what), pe_(pe) {}
    Spin(const Spin&) = delete;
    ~Spin() {
      if (long_) end_long_wait();
    }

    // False once the job has stopped.
    bool again(u64 backlog = 0);

   private:
    bool pause();
    void end_long_wait();
    void check_peer_left();

    WaitContext& waiter_;
    Awaited what_;
    int pe_;
    bool made_progress_ = false, long_ = false, peer_left_ = false;
    u32 iterations_ = 0, checks_ = 0;
    u64 began_ = 0;  // `start_` on the job's clock
    u64 start_ = 0, waited_ = 0, next_interrupt_check_ = 0;
  };

  template <class Condition>
  void wait(Awaited what, int pe, Condition holds) {
    for (Spin spin(this, what, pe); !holds();) {
      if (!spin.again()) health.raise();
    }
  }

  // The same, where a poll is one load. A peer's store is often under a microsecond away, and even a pause
  // between polls would add a tenth to that.
  template <class Condition>
  void wait_for_store(Awaited what, int pe, Condition holds) {
    constexpr int kTightPolls = 1024;
    for (int polls = progress || health.oversubscribed() ? 0 : kTightPolls; polls; --polls) {
      if (holds()) return;
    }
    wait(what, pe, holds);
  }
};

// Tells the processor that this is a spin loop.
inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace pyshmem::core
