// Carries out requests on GPU memory from a host thread, while kernels wait for them.
//
// It has a CUDA context of its own, because any call in the primary one can block behind the main
// thread's module load or cudaFree, which in turn waits for those kernels. It never copies from GPU to
// GPU, which takes SMs. Requests pass through a ring of slabs: while one is being filled with
// requests, earlier ones are coming down from the GPU, and still earlier ones going up. Nothing here waits.
#pragma once

#include <deque>
#include <mutex>
#include <optional>

#include "csrc/cuda/device.h"
#include "engine.h"
#include "slab.h"

namespace pyshmem::core {

class GpuCopier final : public Pollable {
 public:
  explicit GpuCopier(int ordinal);
  GpuCopier(const GpuCopier&) = delete;
  ~GpuCopier();

  void flush() const {
    const cuda::ScopedContext current(context_);
    cuda::cuFlushGPUDirectRDMAWrites(0, cuda::kOrderedForOwner);
  }

  // `outcome` says how many of the requests have passed their checks, and why the next has not.
  std::unique_ptr<InFlightBatch> launch(int pe, std::span<Request> requests, Outcome outcome);

  bool poll(WaitContext& waiter) override;
  WaitHint prepare_wait() override;

 private:
  class Batch;

  static constexpr u32 kSlabs = CopyStream::kMaxTickets;

  struct Stage {
    Slab slab;
    u64 downloaded = 0, uploaded = 0;               // tickets
    std::optional<TicketLock::Ticket> ticket = {};  // for the atomics lock of the PE whose words it updates
  };

  struct Waiting {
    Batch* batch;
    Request* request;
  };

  bool advance(WaitContext& waiter);
  bool retire();
  bool upload();
  bool fill(WaitContext& waiter);
  void sort_next();
  bool take(WaitContext& waiter, int pe, Request& request);
  bool take_atomic(TicketLock& lock, Request& request);
  bool will_change(const char* low, u64 bytes, bool by_atomics_too) const;
  Stage& stage(u64 number) { return stages_[number % kSlabs]; }
  // How many slabs must retire for all that has been taken to be complete.
  u64 taken() { return filled_ + !stage(filled_).slab.empty(); }

  std::mutex mutex_;
  cuda::Context context_;
  std::optional<CopyStream> download_stream_, upload_stream_;
  std::deque<Waiting> waiting_;  // requests that are not yet wholly in slabs
  size_t sorted_ = 0;            // how many at its front are in their final order
  u32 offset_ = 0;               // how much of the first has been taken
  bool begun_ = false;           // The first one's fence has been noted.
  std::vector<Stage> stages_;
  u64 filled_ = 0, uploading_ = 0, retired_ = 0;  // counts of slabs
  u64 fenced_ = 0;                                // those that hold requests from before the latest fence
  std::optional<TicketLock::Ticket> awaited_;     // by the current request
  u32 idle_polls_ = 0;
  bool stopped_ = false;
};

}  // namespace pyshmem::core
