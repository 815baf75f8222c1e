// atomic_add_at on the GPU heap.
#include <pyshmem/detail/rma/launches.h>

#include <pyshmem/device.cuh>

using namespace pyshmem;
using namespace pyshmem::core;

namespace {

__device__ u64 first_item() { return blockIdx.x * u64{blockDim.x} + threadIdx.x; }
__device__ u64 item_step() { return gridDim.x * u64{blockDim.x}; }

struct Add {
  const Ctx& ctx;
  const Additions& args;
  Members members;
  u64* shared;

  template <class T>
  __device__ bool operator()(T) const {
    const auto add = [&](u64 index, int member, T value) {
      ctx.atomic_add(reinterpret_cast<T*>(args.address(index)), value, members.pe(member));
    };
    if (args.bins() > kSharedBins) {
      for (u64 i = first_item(); i < args.count; i += item_step())
        add(args.index(i), args.member(i), args.value<T>(i));
      return true;
    }
    // Few bins: the block adds up its own items first, and sends one update for each bin.
    T* sums = reinterpret_cast<T*>(shared);
    for (u64 bin = threadIdx.x; bin < args.bins(); bin += blockDim.x) sums[bin] = 0;
    __syncthreads();
    for (u64 i = first_item(); i < args.count; i += item_step())
      atomicAdd(sums + args.bin(i), args.value<T>(i));
    __syncthreads();
    for (u64 bin = threadIdx.x; bin < args.bins(); bin += blockDim.x) {
      if (sums[bin] != 0) add(bin % args.length, args.member_of_bin(bin), sums[bin]);
    }
    return true;
  }
};

}  // namespace

// Runs first, so that one bad item stops them all.
extern "C" __global__ void add_at_check(DeviceHandle handle, const __grid_constant__ Additions args) {
  for (u64 i = first_item(); i < args.count; i += item_step()) {
    if (!args.valid_member(i)) handle.state->guard.report(Cause::BadPe, int(args.member(i)), 0);
    if (args.index(i) >= args.length) handle.state->guard.report(Cause::BadIndex, 0, args.indices[i]);
  }
}

extern "C" __global__ void __launch_bounds__(kAddThreads)
    add_at(DeviceHandle handle, const __grid_constant__ Additions args, const __grid_constant__ PeList list) {
  __shared__ u64 shared[kSharedBins];
  if (!__syncthreads_and(handle.state->guard.cached_ok())) return;
  const Ctx ctx(handle);
  Add add{ctx, args, args.members, shared};
  if (args.members.list) add.members.list = list.pes;
  // Signed integers add as unsigned ones do.
  if (width_of(args.word) == 4) {
    is_float(args.word) ? add(float{}) : add(u32{});
  } else {
    is_float(args.word) ? add(double{}) : add(u64{});
  }
  ctx.quiet<Block>();
}
