#include "host_path.h"

#include <algorithm>

namespace pyshmem::core {

HostPath::HostPath(const Heap& heap, TransportManager& transport, bool direct)
    : heap_(heap),
      transport_(transport),
      direct_(direct),
      queues_(direct && !std::ranges::count(heap.peer_offsets(), kUnmapped) ? 0 : heap.peers().size()),
      by_ring_(queues_.size()),
      opened_(queues_.size()) {}

void HostPath::make_progress(WaitContext& waiter) {
  transport_.poll_network(waiter);
  for (const auto& queue : opened()) queue->serve(waiter);
  if (!waiter.sleeping || !by_nic()) return;
  // A NIC tells of a failed WQE only by a CQE. The awaited peer may itself be waiting for that WQE.
  for (const auto& queue : opened()) queue->ring()->poll(&waiter, load(&queue->ring()->reserved));
}

bool HostPath::fetch_nbi(WaitContext& waiter, char* word, const AtomicCall& update, int pe, char* fetch,
                         u32 flags) {
  if (!direct(pe) && !by_nic()) {
    // Only a typed atomic delivers 4 bytes in host order.
    const Endpoint to = endpoint(waiter, pe);
    post_fetch(waiter, to, Wqe::typed_atomic(remote_word(to, heap_, word), update),
               {reinterpret_cast<u64>(fetch), kProcessKey}, flags);
    return true;
  }
  if (by_nic() && update.is_emulated())
    return loops_.add(waiter, endpoint(waiter, pe), word, update, fetch), true;
  if (by_nic()) {
    follow_loops(waiter, word, update, pe);
    if (fetches_.post(waiter, endpoint(waiter, pe), word, update, fetch, flags)) return true;
    quiet(waiter);  // frees this context's slots, for the calls that follow
  }
  const u64 old = atomic(waiter, word, update, pe, true);
  std::memcpy(fetch, &old, width_of(update.word));
  return false;
}

void HostPath::quiet(WaitContext& waiter, int pe) {
  // Swap loops and a NIC's fetches are completed together, whatever their PEs.
  if (by_nic() && (has_loops() || fetches_.pending())) return quiet(waiter);
  if (Queue* queue = queues_.empty() ? nullptr : queues_[pe].load(std::memory_order_acquire))
    core::quiet(waiter, *queue);
  full_fence();
}

void HostPath::release_operands(WaitContext& waiter) {
  try {
    if (!waiter.health.stopped()) return quiet(waiter);
  } catch (const Error&) {
    // The job has failed meanwhile, which the next call reports.
  }
  for (const auto& queue : opened()) queue->abandon();
  loops_.abandon();
}

Queue& HostPath::open_queue(int pe) {
  const std::lock_guard lock(opening_);
  Queue*& queue = by_ring_[pe & transport_.ring_mask()];
  if (queue) return *queue;
  opened_[open_count_] =
      Queue::for_host(transport_, transport_.ring_peer(pe), depth_for(transport_.ring_count(), false));
  return *(queue = opened_[open_count_++].get());
}

// Whether any may be unfinished.
bool HostPath::atomics_to_neighbours() const {
  return std::ranges::any_of(opened(), [&](const auto& queue) {
    const int pe = queue->memory().pe;
    return (pe == kAnyPe || direct(pe)) && queue->ring()->done.value() < load(&queue->ring()->reserved);
  });
}

Queue& HostPath::connect(WaitContext& waiter, int pe) {
  waiter.before_blocking();
  Queue& queue = open_queue(pe);
  queue.await_connection(waiter);
  queues_[pe] = &queue;
  return queue;
}

}  // namespace pyshmem::core
