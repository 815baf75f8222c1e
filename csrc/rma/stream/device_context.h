// Sets up, and keeps current, what kernels need: the state behind a pyshmem::Ctx.
#pragma once

#include "csrc/rma/queue.h"
#include "gpu_layout.h"

namespace pyshmem::core {

// How kernels reach the PEs whose GPU heaps are mapped.
enum class GpuRoute {
  Direct,  // All are, and the GPUs' own atomics serve.
  Mixed,   // by loads and stores, but atomics take the rings
  Queued,
};

struct GpuSharing {
  GpuRoute route;
  bool one_gpu;      // for all PEs
  bool time_sliced;  // some PEs share a GPU without MPS
  SmBudget sms;
  std::vector<int> cliques;  // a number for each PE, the same for those that all reach each other by stores
};

class DeviceContext {
 public:
  // The heap's first chunk must hold GpuLayout::bytes, and be new.
  DeviceContext(WaitContext& waiter, std::shared_ptr<cuda::Device> device, std::shared_ptr<Heap> heap,
                TransportManager& transport, GpuSharing sharing);
  ~DeviceContext();

  const std::shared_ptr<cuda::Device> device;
  const std::shared_ptr<Heap> heap;
  const GpuSharing sharing;

  // Whether transfers with that PE are loads and stores.
  bool direct(int pe) const { return sharing.route != GpuRoute::Queued && heap->maps(pe); }

  const DeviceHandle& handle() const { return handle_; }
  // The same, with the heap's present size, which spares kernels a load when they check an operand.
  DeviceHandle latest_handle() const {
    DeviceHandle latest = handle_;
    latest.mapped = heap->bytes();
    return latest;
  }
  // Barriers for PEs that time-slice a GPU: on the direct path, and off it.
  const std::vector<cuda::StreamOp>& stream_barrier() const { return stream_barrier_; }
  const GateLaunch& gates() const { return gates_; }
  Bounce* bounce() const { return reinterpret_cast<Bounce*>(heap->base() + GpuLayout::bounce_offset()); }

  TeamLayout team(Members members, int slot) const {
    return GpuLayout::team(heap->base(), members, slot, direct_, sharing.sms, sharing.cliques);
  }
  void clear_team(int slot) const {
    device->zero(heap->base() + GpuLayout::team_offset(slot, direct_), GpuLayout::team_bytes(slot, direct_));
  }

  // Copies the heap's current chunk table to the GPU, where running kernels see it too.
  void publish_chunks();

  // From now on, keeps a table of the heap's live arrays on the GPU, for PYSHMEM_CHECK.
  void track_arrays();
  // Counts the calls of kernels that were compiled with PYSHMEM_CHECK.
  u64 checked_uses() const;

  // Adds what kernels count outside their rings: calls of Ctx::quiet, and the bytes on rings that PEs share.
  void add_counts(Usage& usage) const;

  // Makes kernels flush the NIC's writes. No handle may have been given out yet.
  void enable_flush();

 private:
  template <class T>
  T* allocate(u64 count = 1);
  template <class T>
  T* upload(const std::vector<T>& values);
  template <class T>
  T* seen_by_kernels(int pe, T* in_control) const;
  void open_queues(WaitContext& waiter, TransportManager& transport);
  void publish_arrays();
  void plan_stream_barrier();
  void route_gates(const Heap& cpu_heap);

  Health& health_;
  const bool direct_;  // for all
  std::vector<std::shared_ptr<char>> controls_, memory_;
  std::shared_ptr<char> rings_;
  std::vector<std::shared_ptr<Queue>> queues_;
  PeerKeys* peers_;
  Counters* traffic_ = nullptr;
  u8* chunk_numbers_;
  LiveArrays* arrays_ = nullptr;
  u64 arrays_version_ = 0;
  DeviceHandle handle_{};
  GateLaunch gates_{};
  std::vector<cuda::StreamOp> stream_barrier_;
};

}  // namespace pyshmem::core
