// Carries out requests on GPU memory from a host thread, while kernels wait for them.
//
// It has a CUDA context of its own, because any call in the primary one can block behind the main
// thread's module load or cudaFree, which in turn waits for those kernels. It never copies from GPU to
// GPU, which takes SMs: data passes through slabs of pinned memory, one filling while another empties.
#pragma once

#include <array>
#include <mutex>
#include <optional>

#include "../cuda/device.h"
#include "../engine/backend.h"
#include "gpu_lane.h"

namespace pyshmem::core {

class GpuMover {
 public:
  explicit GpuMover(int ordinal);
  GpuMover(const GpuMover&) = delete;
  ~GpuMover();

  void flush() const {
    const cuda::Using current(context_);
    cuda::flush_rdma(0, cuda::kOrderedForOwner);
  }

  // Sole use of the mover, for requests to one PE.
  class Batch {
   public:
    Batch(GpuMover& mover, Call& call, int pe);
    ~Batch();

    void add(Request& request, Place remote);
    void fence();
    // Completes all that was added.
    void finish();

   private:
    // A word of the peer's on which atomics are being applied, under its owner's lock.
    struct HeldWord {
      char* address;
      u32 width;
      u64 stored, value;
    };

    void copy(Place to, Place from, u64 bytes);
    void drain();
    void hold(Place word, u32 width);
    void release();

    GpuMover& mover_;
    const std::lock_guard<std::mutex> lock_;
    const cuda::Using current_;
    Call call_;
    const int pe_;
    bool reading_ = false, writing_ = false;  // the peer's memory, since the last drain
    std::optional<HeldWord> held_;
  };

 private:
  static constexpr u64 kSlabBytes = 2 << 20;
  static constexpr u32 kSlabs = 4;

  // Strips in order. Pieces at a constant distance join into one, which makes a column one copy.
  struct Strips {
    struct Entry : Strip {
      const Region* region;
    };
    std::vector<Entry> entries;
    bool joinable = false;

    void add(Place place, char* staged, u32 bytes);
  };

  struct Slab {
    char* memory;
    u64 used = 0;
    Strips sources, targets;
    bool fenced = false;          // between two targets
    u64 filled = 0, emptied = 0;  // tickets

    bool holds_loose_words() const;
  };

  Slab& slab(u64 number) { return slabs_[number % kSlabs]; }
  void seal(Call& call, int pe);
  void deliver(Call& call, int pe);
  void scatter(Slab& full, Call& call, int pe);

  std::mutex mutex_;
  cuda::Context context_;
  std::optional<GpuLane> down_, up_, beside_;
  std::array<Slab, kSlabs> slabs_;
  u64 sealed_ = 0, delivered_ = 0;  // Slab `sealed_` is the open one.
  u64* word_;                       // pinned
};

}  // namespace pyshmem::core
