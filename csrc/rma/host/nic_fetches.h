// One context's _nbi fetches that a NIC carries out. The NIC reaches only registered memory, so each old
// value lands in a slot of the heap's, and the next quiet passes it on.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "csrc/rma/host_layout.h"
#include "csrc/rma/queue.h"

namespace pyshmem::core {

class NicFetches {
 public:
  explicit NicFetches(const Heap& heap) : heap_(heap) {}

  // Posts the atomic, unless all slots are taken. `fetch` must outlive its delivery.
  bool post(WaitContext& waiter, Endpoint to, const char* word, const AtomicCall& atomic, char* fetch,
            u32 flags);

  // Take a mark before a quiet, and deliver up to it after: other threads may post more meanwhile.
  u64 mark() const { return posted_.load(std::memory_order_acquire); }
  void deliver(u64 mark);
  bool pending() {
    const std::lock_guard lock(mutex_);
    return !pending_.empty();
  }

 private:
  struct Pending {
    u32 slot;
    AtomicCall atomic;
    char* fetch;
  };

  const Heap& heap_;
  std::atomic<u32> next_slot_ = 0;
  std::atomic<u64> posted_ = 0;
  std::mutex mutex_;
  std::deque<Pending> pending_;  // the last of those posted
};

}  // namespace pyshmem::core
