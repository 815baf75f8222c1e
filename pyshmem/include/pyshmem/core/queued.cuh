// The queue-pair path in a kernel: a few functions, free of the caller's types, that are called `aside`.
#pragma once

#include "device_state.h"
#include "verbs.h"

namespace pyshmem::core {

// Through a pointer, a callee saves the registers that it uses. Called directly, it would push the
// caller's variables out to memory for their whole lives, on the direct path too.
template <class Function>
PYSHMEM_FN Function* aside(Function* function) {
  asm("" : "+l"(function));
  return function;
}

PYSHMEM_FN Keyed remote_of(QueueHandle queue, const void* address) {
  return queue.state->chunks.remote(address, queue.ring->memory.pe).start;
}

PYSHMEM_COLD void queue_store(QueueHandle queue, void* dst, ulonglong2 value, u32 bytes, u32 flags) {
  __builtin_assume(bytes <= sizeof value);
  count_bytes(&queue.ring->counters, Direction::Put, bytes);
  queue.ring->post(&queue.state->watch, Wqe::write_inline(remote_of(queue, dst), &value, bytes), flags);
}

// With no bytes, a round trip and no more.
PYSHMEM_COLD ulonglong2 queue_load(QueueHandle queue, const void* src, u32 bytes) {
  count_bytes(&queue.ring->counters, Direction::Get, bytes);
  const Wqe wqe = Wqe::read(remote_of(queue, src), {}, bytes);
  const Receipt receipt = queue.ring->post(&queue.state->watch, wqe, bytes ? kFetch : kSignal);
  return {receipt.low, receipt.high};
}

PYSHMEM_COLD u64 queue_atomic(QueueHandle queue, void* target, AtomicCall call, u32 flags) {
  return post_atomic(queue.ring, &queue.state->watch, remote_of(queue, target), call, flags).low;
}

PYSHMEM_COLD void queue_signal(QueueHandle queue, void* signal, u64 value, Signal op, u32 flags) {
  post_signal(queue.ring, &queue.state->watch, remote_of(queue, signal), op, value, flags);
}

PYSHMEM_COLD bool queue_consistency(DeviceState* state) {
  return post_consistency(state->flusher, &state->watch, &state->chunks);
}

PYSHMEM_COLD bool queue_transfer(QueueHandle queue, Direction direction, const void* remote,
                                 const void* local, u64 bytes, u32 flags) {
  const ChunkTable* heap = &queue.state->chunks;
  count_bytes(&queue.ring->counters, direction, bytes);
  const bool ok =
      post_transfer(queue.ring, &queue.state->watch, direction, {heap, static_cast<const char*>(remote)},
                    {heap, static_cast<const char*>(local)}, bytes, flags);
  return ok && direction == Direction::Get && flags & kAwait && queue.state->flusher
             ? queue_consistency(queue.state)
             : ok;
}

// Completes `count` adjacent rings.
PYSHMEM_COLD bool queue_quiet(QueueHandle first, int count, u64* counter) {
  tally(counter, 1);
  bool ok = first.state->watch.known_ok();
  const bool lagging = first.state->flusher;  // read now, since the wait empties the cache
  for (int i = 0; i < count; ++i) ok = first.ring[i].quiet(&first.state->watch) && ok;
  return ok && lagging ? queue_consistency(first.state) : ok;
}

// A later store would overtake what is still in the ring to a PE that stores reach.
PYSHMEM_COLD void queue_fence(QueueHandle first, int count, const i64* shifts) {
  for (int pe = 0; pe < count; ++pe) {
    shifts&& shifts[pe] != kUnmapped ? void(first.ring[pe].quiet(&first.state->watch))
                                     : first.ring[pe].order();
  }
}

}  // namespace pyshmem::core
