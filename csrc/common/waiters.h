// The threads of this process that are in a long wait, and whose use of the processor is therefore no work.
#pragma once

#include <atomic>
#include <vector>

#include "thread_id.h"

namespace pyshmem::core {

// Thread ids, or 0. A thread that finds no room counts as any other.
inline std::atomic<int> waiters[256];

inline void set_waiting(bool waiting) {
  const int id = thread_id();
  for (std::atomic<int>& slot : waiters) {
    int expected = waiting ? 0 : id;
    if (slot == expected && slot.compare_exchange_strong(expected, waiting ? id : 0)) return;
  }
}

inline std::vector<int> waiting_threads() { return {std::begin(waiters), std::end(waiters)}; }

}  // namespace pyshmem::core
