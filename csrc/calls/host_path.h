// Host calls on the CPU heap: loads and stores on the direct path, WQEs off it.
#pragma once

#include "../memory/host_access.h"
#include "posting.h"

namespace pyshmem::core {

class HostPath : public Progress {
 public:
  HostPath(const Heap& heap, SoftNic& nic, bool direct) : heap_(heap) {
    for (size_t pe = 0; !direct && pe < heap.peers().size(); ++pe) {
      queues_.push_back(Queue::for_host(nic, pe, kDefaultDepth));
    }
  }

  bool direct() const { return queues_.empty(); }
  Progress* progress() { return direct() ? nullptr : this; }

  void assist(Call& call) override {
    for (const auto& queue : queues_) queue->assist(call);
  }

  // `flags` are PostFlags; the direct path is complete on return whatever they say.
  void transfer(Call& call, Transfer& transfer, int pe, u32 flags) {
    if (transfer.bytes >= Call::kLongCopyBytes) call.block();
    if (!direct()) return post_transfer(call, *queues_[pe], transfer, heap_, nullptr, flags);
    transfer.remote.data = heap_.on(pe, transfer.remote.data);
    const bool put = transfer.direction == Direction::Put;
    const Strided &to = put ? transfer.remote : transfer.local,
                  &from = put ? transfer.local : transfer.remote;
    if (to.rank | from.rank) return copy_strided(to, 0, from, 0, transfer.bytes);
    copy_bytes(to.data, from.data, transfer.bytes);
  }

  // A small value, which a signal must follow to ring for it.
  template <class T>
  void put_inline(Call& call, T* target, const T& value, int pe) {
    if (direct()) return void(*heap_.on(pe, target) = value);
    Queue& queue = *queues_[pe];
    const Wqe wqe = Wqe::write_inline(remote_word(queue, heap_, target), &value, sizeof value);
    if (!queue.ring()->post(&call, wqe, kDefer).ok) queue.posted(call, false);
  }

  u64 atomic(Call& call, char* word, const AtomicCall& atomic, int pe, bool fetching) {
    if (direct()) return processor_atomic(heap_.on(pe, word), atomic);
    return post_atomic(call, *queues_[pe], heap_, word, atomic, fetching ? kFetch : 0u);
  }

  // Seen only after this thread's earlier puts to `pe`.
  void signal(Call& call, u64* signal, Signal op, u64 value, int pe, u32 flags) {
    if (!direct()) return post_signal(call, *queues_[pe], heap_, signal, op, value, flags);
    if (op == Signal::Set) return store(heap_.on(pe, signal), value);
    std::atomic_ref(*heap_.on(pe, signal)).fetch_add(value);
  }

  void fence() {
    release_fence();
    for (const auto& queue : queues_) queue->ring()->order();
  }

  void quiet(Call& call) {
    for (const auto& queue : queues_) core::quiet(call, *queue);
    full_fence();
  }

 private:
  const Heap& heap_;
  std::vector<std::shared_ptr<Queue>> queues_;
};

}  // namespace pyshmem::core
