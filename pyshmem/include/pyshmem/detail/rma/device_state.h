// What the host sets up in GPU memory for kernels to use.
#pragma once

#include <pyshmem/detail/collectives/team.h>
#include <pyshmem/detail/mlx5/chunks.h>
#include <pyshmem/detail/mlx5/ring.h>
#include <pyshmem/detail/mlx5/self_test.h>

namespace pyshmem::core {

constexpr int kMaxRounds = 10;  // of a dissemination barrier among kMaxPes

// The value of a PE's gate while its stream is in a barrier that runs without a kernel. See GateLaunch.
constexpr u64 kGateClosed = 1;

// Private to a PE, and at a fixed address until finalize.
struct DeviceState {
  SpinGuard guard;
  alignas(128) u64 epoch;  // the barrier's; kept here so that a replayed graph still counts
  u64 quiets;
  Ring* flush_ring;   // this PE's ring to itself if the GPU needs flushes, and otherwise null
  Counters* traffic;  // by PE, for the bytes on rings that PEs share
  GpuTeam world;
  i64 direct_stride;  // between the PEs' heaps if the GPU's own atomics serve the job, and otherwise 0
  alignas(128) ChunkTable chunks;
  LiveArrays* arrays;  // null without PYSHMEM_CHECK
};

// Symmetric: the start of the GPU heap.
struct DeviceControl {
  // A PE is at most one barrier ahead of another, so two banks of single-writer flags suffice.
  u64 flags[2][kMaxRounds];
  u64 arrivals;  // at stream barriers that wait at a gate; only PE 0's is used
  SelfTestMemory self_test;
};

// The way to one PE, and the bytes of a pyshmem::QueuePair.
struct QueueHandle {
  DeviceState* state;
  Ring* ring;
  int pe;
};

// The bytes of a pyshmem::Ctx. Kernels receive them as an argument, where reading them costs nothing.
struct DeviceHandle {
  DeviceState* state;
  Ring* rings;  // null if loads, stores and atomics reach every PE
  // Otherwise, if loads and stores reach some: the distance to each PE's heap, or kUnmapped. All atomics then
  // take the rings, since a GPU's do not exclude an engine's.
  const i64* peer_offsets;
  char* heap;
  u64 stride;  // between the PEs' heaps in this address space
  u64 mapped;  // bytes of the heap when this handle was made; there may be more by now
  int me;
  int pes;
  FenceScope fence_scope;  // Gpu when all PEs share this one, which halves the cost of a fence
  u32 needs_flush;         // A NIC's writes need `post_consistency`.
  u32 ring_mask;           // This picks a PE's ring. It is all ones, unless PEs share DC initiators.

  PYSHMEM_FN QueueHandle queue(int pe) const { return {state, rings + (pe & ring_mask), pe}; }
  PYSHMEM_FN int ring_count() const { return smaller(u32(pes - 1), ring_mask) + 1; }

  // A PE's copy of a symmetric address, or null where loads and stores do not reach it.
  template <class T>
  PYSHMEM_FN T* peer_ptr(int pe, T* address) const {
    const i64 shift = !rings ? (pe - me) * i64(stride) : peer_offsets ? peer_offsets[pe] : kUnmapped;
    return rings && shift == kUnmapped ? nullptr
                                       : reinterpret_cast<T*>(reinterpret_cast<u64>(address) + shift);
  }
};

}  // namespace pyshmem::core
