// Host calls on the CPU heap: loads and stores to PEs on the direct path, WQEs to others.
//
// Atomics take the same two ways and still exclude each other: where some PEs are direct, whatever comes over
// the network is applied by its target's engine, with the same processor instructions. A NIC's own atomics do
// not exclude a processor's, so on mlx5 all atomics and signals go by the NIC, even to neighbours.
#pragma once

#include "csrc/memory/host_access.h"
#include "nic_fetches.h"
#include "posting.h"
#include "swap_loops.h"

namespace pyshmem::core {

class HostPath : public Progress {
 public:
  // With `direct`, loads and stores reach the PEs that the heap maps.
  HostPath(const Heap& heap, TransportManager& transport, bool direct);

  bool direct(int pe) const { return direct_ && heap_.maps(pe); }
  bool direct_atomics(int pe) const { return direct(pe) && !by_nic(); }
  // Whether a NIC reads the rings, in place of the engine.
  bool by_nic() const { return transport_.has_rings(); }
  const Heap& heap() const { return heap_; }
  const TransportManager& transport() const { return transport_; }
  Progress* progress() { return queues_.empty() ? nullptr : this; }

  void make_progress(WaitContext& waiter) override;

  // A queue pair is made when it is first needed, and may not have connected yet.
  Queue& open_queue(int pe);
  // The same, but it waits for the connection.
  Endpoint endpoint(WaitContext& waiter, int pe) {
    Queue* ready = queues_[pe].load(std::memory_order_acquire);
    return {ready ? *ready : connect(waiter, pe), pe};
  }
  std::mutex diagnostic_mutex;  // see diagnostic_read.h

  // `flags` are PostFlags; the direct path is complete on return whatever they say.
  void transfer(WaitContext& waiter, Transfer& transfer, int pe, u32 flags) {
    if (transfer.bytes >= WaitContext::kLongCopyBytes) waiter.before_blocking();
    if (!direct(pe)) return post_transfer(waiter, endpoint(waiter, pe), transfer, heap_, nullptr, flags);
    transfer.remote.data = heap_.peer_ptr(pe, transfer.remote.data);
    const bool put = transfer.direction == Direction::Put;
    const Strided &to = put ? transfer.remote : transfer.local,
                  &from = put ? transfer.local : transfer.remote;
    if (to.rank | from.rank) return copy_between_pes(to, from, transfer.bytes);
    copy_bytes(to.data, from.data, transfer.bytes);
  }

  // Contiguous bytes, for the library's own use.
  void put(WaitContext& waiter, void* target, const void* source, u64 bytes, int pe, u32 flags) {
    if (direct(pe))
      return copy_bytes(heap_.peer_ptr(pe, static_cast<char*>(target)), static_cast<const char*>(source),
                        bytes);
    if (bytes)
      post_transfer(waiter, endpoint(waiter, pe), Transfer(target, source, bytes), heap_, nullptr, flags);
  }

  // Puts data, and then sets a flag that has one writer. The source is free for other use on return.
  void put_signal(WaitContext& waiter, void* target, const void* source, u64 bytes, u64* flag, u64 value,
                  int pe, u32 flags = 0) {
    put(waiter, target, source, bytes, pe, kDefer);
    if (direct(pe)) return signal_directly(flag, Signal::Set, value, pe);
    post_signal(waiter, endpoint(waiter, pe), heap_, flag, Signal::Set, value,
                flags | (bytes > kInlineLimit ? kAwait : 0u));
  }

  // The same, for a peer that is sure to wait for the flag, so that no quiet need cover it. The target lies
  // within one page. `flags` are added to the flag's PostFlags.
  void put_with_flag(WaitContext& waiter, void* target, const void* source, u64 bytes, u64* flag, u64 value,
                     int pe, u32 flags = 0) {
    if (direct(pe) || bytes > kInlineLimit || by_nic())
      return put_signal(waiter, target, source, bytes, flag, value, pe, flags);
    post_unacknowledged(waiter, endpoint(waiter, pe), heap_, target, source, bytes, flag, value, flags);
  }

  u64 atomic(WaitContext& waiter, char* word, const AtomicCall& atomic, int pe, bool fetching,
             u32 flags = kSignalIfIdle) {
    if (direct_atomics(pe)) return processor_atomic(heap_.peer_ptr(pe, word), atomic);
    if (by_nic() && atomic.is_emulated() && !fetching)
      return loops_.add(waiter, endpoint(waiter, pe), word, atomic, nullptr), 0;
    follow_loops(waiter, word, atomic, pe);
    return post_atomic(waiter, endpoint(waiter, pe), heap_, word, atomic, fetching ? kFetch : flags);
  }

  // The old value is at `fetch` after the next quiet. Returns whether it is yet to be written.
  bool fetch_nbi(WaitContext& waiter, char* word, const AtomicCall& atomic, int pe, char* fetch,
                 u32 flags = kSignalIfIdle);

  // The signal is seen only after this thread's earlier puts to `pe`.
  void signal(WaitContext& waiter, u64* signal, Signal op, u64 value, int pe, u32 flags) {
    if (direct_atomics(pe)) return signal_directly(signal, op, value, pe);
    // A processor's additions let no write in between, but a NIC's may.
    if (!by_nic()) return post_signal(waiter, endpoint(waiter, pe), heap_, signal, op, value, flags);
    post_atomic(waiter, endpoint(waiter, pe), heap_, reinterpret_cast<char*>(signal), signal_call(op, value),
                flags | kFence);
  }

  void signal_directly(u64* signal, Signal op, u64 value, int pe) {
    if (op == Signal::Set) return store(heap_.peer_ptr(pe, signal), value);
    std::atomic_ref(*heap_.peer_ptr(pe, signal)).fetch_add(value);
  }

  // Whether only a quiet orders the calls so far. Swap loops are in no ring, and a store to a neighbour would
  // overtake an atomic that is in one.
  bool fence_needs_quiet() const { return has_loops() || (direct_ && by_nic() && atomics_to_neighbours()); }

  void fence() {
    release_fence();
    for (const auto& queue : opened()) queue->ring()->fence_next();
  }

  void quiet(WaitContext& waiter) {
    if (has_loops()) loops_.finish(waiter);
    const u64 fetches = fetches_.mark();
    for (const auto& queue : opened()) core::quiet(waiter, *queue);
    if (fetches) fetches_.deliver(fetches);
    full_fence();
  }

  // Completes at least the calls to that PE.
  void quiet(WaitContext& waiter, int pe);

  // `post` posts operands that an exception would free. This lets none pass while they are in use.
  template <class F>
  void with_operands(WaitContext& waiter, F post) {
    try {
      post();
    } catch (const std::exception&) {
      release_operands(waiter);
      throw;
    }
  }

  // Returns once no posted operand is in use, even if the job has failed.
  void release_operands(WaitContext& waiter);

 private:
  std::span<const std::shared_ptr<Queue>> opened() const {
    return {opened_.data(), open_count_.load(std::memory_order_acquire)};
  }

  Queue& connect(WaitContext& waiter, int pe);
  bool has_loops() const { return loops_.busy(); }
  bool atomics_to_neighbours() const;

  void follow_loops(WaitContext& waiter, const char* word, const AtomicCall& atomic, int pe) {
    if (has_loops()) loops_.finish_if_on(waiter, pe, word, atomic.word);
  }

  const Heap& heap_;
  TransportManager& transport_;
  const bool direct_;
  // These have a place for every PE, unless all are direct.
  std::vector<std::atomic<Queue*>> queues_;     // by PE, once connected
  std::vector<Queue*> by_ring_;                 // by the number of their ring
  std::vector<std::shared_ptr<Queue>> opened_;  // in the order of opening
  std::atomic<size_t> open_count_ = 0;
  std::mutex opening_;
  NicFetches fetches_{heap_};
  SwapLoops loops_{heap_, transport_};
};

}  // namespace pyshmem::core
