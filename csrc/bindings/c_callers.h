// The threads that use the C interface. They may not hold the GIL, which guards the job's lifetime, its list
// of arrays and its counters, so each has its own record of those.
#pragma once

#include "runtime.h"

namespace pyshmem::core {

class CCaller {
 public:
  static CCaller& own() {
    CCaller* cached = own_if_cached();
    return cached ? *cached : enrol();
  }

  // Thread-local storage would cost a function call.
  static CCaller* own_if_cached() {
    CCaller* caller = cache_entry().load(std::memory_order_acquire);
    return caller && caller->thread_.load(std::memory_order_relaxed) == __builtin_thread_pointer() ? caller
                                                                                                   : nullptr;
  }

  // These three need the GIL. A job that has ended is kept for as long as a thread may be in a call on it.
  static void change_job(Runtime* next, nb::object previous);
  static void set_observed(bool observed) { observed_ = observed; }
  static void add_counts(Usage& usage);

  // Spans a thread's use of the job.
  class Use {
   public:
    explicit Use(CCaller& caller) : caller_(caller) {
      caller.in_call_.store(true, std::memory_order_relaxed);
      // `change_job` supplies the processor's fence, which would double the cost of a small put.
      std::atomic_signal_fence(std::memory_order_seq_cst);
    }
    Use(const Use&) = delete;
    ~Use() { caller_.in_call_.store(false, std::memory_order_release); }

    // Null unless a job is running, is healthy, and is neither checked nor traced.
    Runtime* runtime() const {
      Runtime* runtime = running_.load(std::memory_order_acquire);
      const bool observed = observed_.load(std::memory_order_relaxed);
      return runtime && !observed && !runtime->job.health.stopped() ? runtime : nullptr;
    }

   private:
    CCaller& caller_;
  };

  bool within_array(const Job& job, const char* low, const char* high) {
    return within_recent_array(low, high) || search(job, low, high);
  }

  bool within_recent_array(const char* low, const char* high) const {
    if (arrays_version_ != latest_arrays_version_.load(std::memory_order_relaxed)) return false;
    for (const Heap::Extent& array : recent_) {
      if (low >= array.begin && high <= array.end) [[likely]]
        return true;
    }
    return false;
  }

  // These are copies, since a small put's time goes in following pointers. They hold for the running job
  // whenever an array is recent.
  Activity* activity = nullptr;
  std::array<i64, kMaxPes> direct_offsets;  // to each PE's heap, or kUnmapped unless it is direct

  struct Owner {
    void (*release)(void*);
    void* object;
  };

  // Holds the owner of a pending call's operand. Returns whether so much is held that a quiet is due.
  bool hold(Owner owner, u64 bytes);
  void release_held();
  // For Python's quiet and barrier_all, which complete this thread's compiled calls too.
  static void release_own_held() {
    if (CCaller* caller = own_if_cached()) caller->release_held();
  }

  std::array<Traffic, kMaxPes> traffic{};
  u64 quiets = 0;
  PyObject* kept_error = nullptr;  // guarded by the GIL

 private:
  static CCaller& enrol();
  [[gnu::noinline]] bool search(const Job& job, const char* low, const char* high);

  static std::atomic<CCaller*>& cache_entry() {
    return cache_[u64(__builtin_thread_pointer()) * 0x9e3779b97f4a7c15 >> 52];
  }

  static inline std::atomic<CCaller*> cache_[1 << 12];
  static inline std::atomic<Runtime*> running_;
  static inline std::atomic<bool> observed_;
  static inline std::atomic<u64> latest_arrays_version_ = 1;

  std::atomic<bool> in_call_ = false;
  std::atomic<void*> thread_ = nullptr;
  u64 arrays_version_ = 0;
  u32 next_recent_ = 0;
  std::array<Heap::Extent, 4> recent_{};
  std::map<const char*, const char*, std::greater<>> arrays_;  // those that this thread has named
  std::vector<Owner> held_;
  u64 held_bytes_ = 0;
};

}  // namespace pyshmem::core
