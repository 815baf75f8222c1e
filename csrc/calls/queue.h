// A queue pair that the engine serves: its memory, for host threads or for kernels to post to.
#pragma once

#include <memory>

#include "soft_nic.h"

namespace pyshmem::core {

constexpr u32 kDefaultDepth = 1024;

class Queue : public Progress {
 public:
  static std::shared_ptr<Queue> for_host(SoftNic& nic, int pe, u32 depth);
  // The posters' state goes at `ring`, in GPU memory. What the engine reads is pinned host memory.
  static std::shared_ptr<Queue> for_kernels(SoftNic& nic, int pe, u32 depth,
                                            std::shared_ptr<cuda::Device> device, std::shared_ptr<Ring> ring);
  Queue(const Queue&) = delete;
  virtual ~Queue();

  bool for_kernels() const { return device_ != nullptr; }
  Ring* ring() const { return ring_.get(); }
  const RingMemory& memory() const { return memory_; }

  // The ring's indices and counters, wherever it lives.
  Ring snapshot() const;

  // Serves the ring from the calling thread, which is quicker than waking the engine's.
  void assist(Call& call) override { executor_.serve(call); }

  // Waits for all that has been rung.
  void settle(Call& call);

  // Follows a host thread's post: wakes the engine, or throws why the post failed.
  void posted(Call& call, bool ok);

  // The WQEs that are still in the ring, the oldest first.
  std::vector<std::string> contents() const;

 private:
  struct Parts {
    std::shared_ptr<char> shared, notes;
    std::shared_ptr<Ring> ring;
    std::shared_ptr<cuda::Device> device;
  };

  static std::shared_ptr<Queue> open(SoftNic& nic, int pe, u32 depth, Parts parts);
  Queue(SoftNic& nic, const RingMemory& memory, Parts parts);

  SoftNic& nic_;
  const std::shared_ptr<char> shared_, notes_;
  const std::shared_ptr<Ring> ring_;
  const std::shared_ptr<cuda::Device> device_;
  const RingMemory memory_;
  Executor executor_;
};

}  // namespace pyshmem::core
