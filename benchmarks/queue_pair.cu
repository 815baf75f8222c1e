// Posting alone: rings in GPU memory that nothing reads, with every completion credited in advance.
#include <pyshmem/device.cuh>

using namespace pyshmem::core;

constexpr u32 kDepth = 1024;

struct alignas(256) LoneRing {
  Segment wqes[kDepth * kSegmentsPerBlock];
  u64 doorbell;
  u32 record;
  BlockNote notes[kDepth];
  Ring ring;
};

extern "C" __global__ void ring_size(u64* bytes) { *bytes = sizeof(LoneRing); }

extern "C" __global__ void set_up(LoneRing* rings, int peer) {
  LoneRing& lone = rings[blockIdx.x];
  lone.ring = {};
  RingMemory& memory = lone.ring.memory;
  memory.wqes = lone.wqes;
  memory.doorbell = &lone.doorbell;
  memory.record = &lone.record;
  memory.notes = lone.notes;
  memory.depth = kDepth;
  memory.qpn = blockIdx.x;
  memory.pe = peer;
  memory.reach = Reach::Gpu;
  lone.ring.done = 1ull << 62;
}

// Each thread puts its own 64 bytes, by the call that a user would make.
extern "C" __global__ void post(DeviceHandle job, LoneRing* rings, int count, u64* target, const u64* source,
                                int rounds) {
  const pyshmem::QueuePair queue({job.state, &rings[blockIdx.x % count].ring});
  for (int i = 0; i < rounds; ++i) queue.put_nbi(target + 8 * threadIdx.x, source + 8 * threadIdx.x, 8);
}
