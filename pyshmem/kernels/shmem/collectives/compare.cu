// How PEs make sure, on a stream, that they are making the same call; and what a result becomes if not.
#include <pyshmem/detail/rma/launches.h>

#include <pyshmem/detail/collectives/channel.cuh>

using namespace pyshmem;
using namespace pyshmem::core;

namespace {

// A hash of words from all over the operands. That is enough to detect weights that each PE initialised at
// random.
__device__ u64 fingerprint_values(const Replicas& replicas) {
  constexpr u32 kSamples = 128;
  u64 hash = 0;
  for (const auto& [words, count] : replicas.operands) {
    for (u32 i = threadIdx.x; count && i < kSamples; i += blockDim.x)
      hash = mix(hash + (i << 16), words[i * (count - 1) / (kSamples - 1)]);
  }
  for (int distance = 16; distance; distance /= 2) hash ^= __shfl_xor_sync(~0u, hash, distance);
  return hash;
}

}  // namespace

// One warp. A PE that does not know that the others have arrived makes its Offer first, which waits for
// nobody.
extern "C" __global__ void __launch_bounds__(32)
    compare(DeviceHandle handle, const __grid_constant__ CollectiveLaunch args) {
  Channel channel(handle, args.team, 0, args.fingerprint);
  const u64 layout = args.replicas.layout;
  if (args.stage != Stage::Finish)
    channel.start_exchange([](int) { return 0; }, layout ? fingerprint_values(args.replicas) : 0, layout);
  if (args.stage == Stage::Offer || !channel.finish_exchange() || !layout) return;
  const FlagPacket* packets = channel.packets();
  for (int member = threadIdx.x; member < channel.members.size; member += blockDim.x) {
    const FlagPacket &ours = packets[channel.members.rank], &theirs = packets[member];
    if (load(&theirs.second) == layout && load(&theirs.first) != load(&ours.first))
      channel.guard()->report(Cause::Mismatch, channel.members.pe(member),
                              u64{args.fingerprint} << 32 | args.fingerprint);
  }
}

// Once the job has failed, a result holds whatever its memory held, which could pass for an answer.
extern "C" __global__ void __launch_bounds__(kPoisonThreads)
    spoil(DeviceHandle handle, u8* result, u64 bytes, u8 filler) {
  if (handle.state->guard.cached_ok()) return;
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < bytes; i += gridDim.x * blockDim.x)
    result[i] = filler;
}
