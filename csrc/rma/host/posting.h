// Host calls as posts to a queue pair. Each throws if the job has failed.
#pragma once

#include "csrc/rma/layout.h"
#include "csrc/rma/queue.h"

namespace pyshmem::core {

// `local_heap` is the heap that holds the local side if that is on the GPU, and otherwise null.
void post_transfer(WaitContext& waiter, Endpoint to, const Transfer& transfer, const Heap& heap,
                   const Heap* local_heap, u32 flags);

// Call this after a deferred post or a wait, either of which may have rung for another thread's WQEs.
inline void wake_engine(const Queue& queue) {
  if (queue.memory().by_engine) queue.transport().wake();
}

inline KeyedAddress remote_word(Endpoint to, const Heap& heap, const void* word) {
  return heap.table().remote(word, to.pe).start;
}

inline u64 post_atomic(WaitContext& waiter, Endpoint to, const Heap& heap, const char* word,
                       const AtomicCall& atomic, u32 flags) {
  const PostResult result = post_atomic(to->ring(), &waiter, remote_word(to, heap, word), atomic, flags);
  to->after_post(waiter, result.ok);
  return result.low;
}

// Does not wait. The ring's reader delivers the old value to `result`, in the form that the WQE gives it.
inline void post_fetch(WaitContext& waiter, Endpoint to, Wqe wqe, KeyedAddress result, u32 flags) {
  wqe.set_result_address(result);
  to->after_post(waiter, to->ring()->post(&waiter, wqe, flags | kHasResultAddress).ok);
}

// Posts data that fits inline, and then a flag, for a peer that is waiting for them. Neither is acknowledged.
inline void post_unacknowledged(WaitContext& waiter, Endpoint to, const Heap& heap, void* target,
                                const void* source, u32 bytes, u64* flag, u64 value, u32 flag_flags) {
  const auto post = [&](const void* address, const void* from, u32 count, u32 flags) {
    return to->ring()
        ->post(&waiter, Wqe::posted_write(remote_word(to, heap, address), from, count), flags)
        .ok;
  };
  to->after_post(waiter, (!bytes || post(target, source, bytes, kDefer)) &&
                             post(flag, &value, sizeof value, flag_flags | kFence | kSignalIfIdle));
}

inline void post_signal(WaitContext& waiter, Endpoint to, const Heap& heap, const u64* signal, Signal op,
                        u64 value, u32 flags) {
  to->after_post(waiter, post_signal(to->ring(), &waiter, remote_word(to, heap, signal), op, value, flags));
}

inline void quiet(WaitContext& waiter, Queue& queue) {
  queue.ring()->quiet(&waiter) ? wake_engine(queue) : queue.after_post(waiter, false);
}

}  // namespace pyshmem::core
