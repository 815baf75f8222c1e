// A queue pair, for host threads or for kernels to post to. The engine serves it, or a NIC does.
#pragma once

#include <algorithm>
#include <bit>
#include <memory>

#include "transport_manager.h"

namespace pyshmem::core {

// The depth of the library's own rings, of which there are `rings`. Larger jobs get shallower ones. A block
// that waits for room holds its SM, so kernels get deeper ones.
constexpr u32 depth_for(u64 rings, bool for_kernels) {
  return std::clamp<u32>(std::bit_floor((64 << 10) / rings), 128, for_kernels ? 16384 : 1024);
}

class Queue : public Progress {
 public:
  // With kAnyPe, the queue pair is a DC initiator.
  static std::shared_ptr<Queue> for_host(TransportManager& transport, int pe, u32 depth);
  // The posters' state goes at `ring`, in GPU memory. The ring itself is pinned host memory.
  static std::shared_ptr<Queue> for_kernels(TransportManager& transport, int pe, u32 depth,
                                            std::shared_ptr<cuda::Device> device, std::shared_ptr<Ring> ring);
  Queue(const Queue&) = delete;
  virtual ~Queue();

  bool for_kernels() const { return device_ != nullptr; }
  Ring* ring() const { return ring_.get(); }
  const RingMemory& memory() const { return memory_; }
  TransportManager& transport() const { return transport_; }

  // Nothing may be posted until the queue pair is connected.
  bool connected() const;
  void await_connection(WaitContext& waiter) const;

  // The ring's indices, counters and times, wherever it lives.
  Ring snapshot() const;

  // Serves the ring from the calling thread, which is quicker than waking the engine's.
  void serve(WaitContext& waiter) {
    if (executor_) executor_->serve(waiter);
  }
  void make_progress(WaitContext& waiter) override {
    transport_.poll_network(waiter);
    serve(waiter);
  }

  // Waits until the engine has done all for which finished kernels wanted a doorbell.
  void drain(WaitContext& waiter);
  // Only a poster can wait for a NIC. This changes whenever one may have left it work.
  u64 activity() { return mix(u64{load(memory_.record)} << 32 | load(memory_.cq_record), doorbell_target()); }
  std::atomic<u64> drained_activity = 0;

  // Call this after a host thread's post. It starts the work, or throws the reason why the post failed.
  void after_post(WaitContext& waiter, bool ok);

  // For a job that has stopped: the engine will not touch the posted operands again.
  void abandon() {
    if (executor_) executor_->abandon();
  }

  // The WQEs that are still in the ring, the oldest first.
  std::vector<std::string> contents() const;

 private:
  static std::shared_ptr<Queue> open(TransportManager& transport, int pe, u32 depth,
                                     std::shared_ptr<cuda::Device> device, std::shared_ptr<Ring> ring);
  Queue(TransportManager& transport, int pe, u32 depth, std::shared_ptr<cuda::Device> device,
        std::shared_ptr<Ring> ring);
  std::shared_ptr<char> allocate(u64 bytes, bool shared) const;
  u64 doorbell_target();

  TransportManager& transport_;
  const std::shared_ptr<cuda::Device> device_;
  const std::shared_ptr<Ring> ring_;
  std::shared_ptr<char> shared_, block_infos_, address_vectors_;
  RingMemory memory_;  // as the host sees it
  u64 first_index_ = 0;
  std::mutex target_mutex_;
  // The ring's `doorbell_target`, as of the last time that a kernel left a doorbell pending.
  u64 doorbell_target_ = 0;
  std::optional<Tracker> tracker_;
  // One of these:
  std::shared_ptr<NicRing> nic_ring_;
  std::optional<Executor> executor_;
};

// A PE, and the queue pair that leads to it.
struct Endpoint {
  Endpoint(Queue& queue, int pe) : queue(&queue), pe(pe) {}
  // For a queue pair that leads to one PE alone.
  Endpoint(Queue& queue) : Endpoint(queue, queue.memory().pe) {}

  Queue* operator->() const { return queue; }

  Queue* queue;
  int pe;
};

}  // namespace pyshmem::core
