// Host calls as posts to a queue pair. Each throws if the job has failed.
#pragma once

#include "layout.h"
#include "queue.h"

namespace pyshmem::core {

// `local_heap` is the heap that holds the local side if that is on the GPU, and otherwise null.
void post_transfer(Call& call, Queue& queue, const Transfer& transfer, const Heap& heap,
                   const Heap* local_heap, u32 flags);

inline Keyed remote_word(const Queue& queue, const Heap& heap, const void* word) {
  return heap.table().remote(word, queue.memory().pe).start;
}

inline u64 post_atomic(Call& call, Queue& queue, const Heap& heap, const char* word, const AtomicCall& atomic,
                       u32 flags) {
  const Receipt receipt = post_atomic(queue.ring(), &call, remote_word(queue, heap, word), atomic, flags);
  queue.posted(call, receipt.ok);
  return receipt.low;
}

inline void post_signal(Call& call, Queue& queue, const Heap& heap, const u64* signal, Signal op, u64 value,
                        u32 flags) {
  queue.posted(call, post_signal(queue.ring(), &call, remote_word(queue, heap, signal), op, value, flags));
}

inline void quiet(Call& call, Queue& queue) {
  if (!queue.ring()->quiet(&call)) queue.posted(call, false);
}

}  // namespace pyshmem::core
