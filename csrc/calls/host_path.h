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
  const Heap& heap() const { return heap_; }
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

  // Contiguous bytes, for the library's own use.
  void put(Call& call, void* target, const void* source, u64 bytes, int pe, u32 flags) {
    if (direct()) return void(std::memcpy(heap_.on(pe, target), source, bytes));
    Queue& queue = *queues_[pe];
    const Located there{&heap_.table(), static_cast<char*>(target)},
        here{nullptr, static_cast<const char*>(source)};
    if (!post_transfer(queue.ring(), &call, Direction::Put, there, here, bytes, flags))
      queue.posted(call, false);
    if (!(flags & kDefer)) queue.posted(call, true);
  }

  // The source is free for other use on return.
  void put_signal(Call& call, void* target, const void* source, u64 bytes, u64* flag, u64 value, int pe) {
    put(call, target, source, bytes, pe, kDefer);
    signal(call, flag, Signal::Set, value, pe, bytes > kInlineLimit ? kAwait : 0u);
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
