// What the host sets up in GPU memory for kernels to use.
#pragma once

#include "chunks.h"
#include "ring.h"
#include "team.h"

namespace pyshmem::core {

constexpr int kMaxPes = 1024;
constexpr int kMaxRounds = 10;  // of a dissemination barrier among that many

// In a PE's gate while its stream is in a barrier that no kernel watches over.
constexpr u64 kGateClosed = 1;

// Private to a PE, and at a fixed address until finalize.
struct DeviceState {
  Watch watch;
  alignas(128) u64 epoch;  // of the barrier; kept here so that a replayed graph still counts
  u64 quiets;
  GpuTeam world;
  alignas(128) ChunkTable chunks;
};

// Symmetric: the start of the GPU heap.
struct DeviceControl {
  // A PE is at most one barrier ahead of another, so two banks of single-writer flags suffice.
  u64 flags[2][kMaxRounds];
  u64 arrivals;  // at stream barriers that wait at a gate; PE 0's counts
};

// The bytes of a pyshmem::Ctx. Kernels receive them as an argument, where reading them costs nothing.
struct DeviceHandle {
  DeviceState* state;
  Ring* rings;  // one for each PE; null if loads and stores reach every PE
  char* heap;
  u64 stride;  // between the PEs' heaps in this address space
  u64 mapped;  // bytes of the heap when this handle was made; there may be more by now
  int me;
  int pes;
  Reach reach;  // Gpu when all PEs share this one, which halves the cost of a fence
};

// The bytes of a pyshmem::QueuePair.
struct QueueHandle {
  DeviceState* state;
  Ring* ring;
};

}  // namespace pyshmem::core
