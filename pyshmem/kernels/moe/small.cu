// The kernels of a dispatcher that move no rows between PEs.
#include "moe/share.cuh"

using namespace pyshmem;
using namespace pyshmem::core;

// Stands in for a call that the host refused, with a warp for a block. If another member makes the call, both
// learn of the mismatch.
extern "C" __global__ void moe_refuse(const __grid_constant__ DeviceHandle handle,
                                      const __grid_constant__ Geometry geometry, u32 fingerprint) {
  for (u32 index = blockIdx.x; index < geometry.team.channels; index += gridDim.x) {
    const Link link(handle, geometry.team, geometry.lag, index, fingerprint);
    if (!__all_sync(kAllLanes, link.guard()->cached_ok())) return;
    link.signal(0, [](int) { return Link::Contents{}; }, 0, 0);
    link.await(0, [](int, u16) {}, [] { return false; });
  }
}

struct DotsLaunch {
  Routing routing;
  const char *kept, *source;
  u64 source_pitch;
  void* target;  // float64 for such rows, and otherwise float32
  u64 bytes;
  u32 top_k, unit;
  DataType type;
};
static_assert(sizeof(DotsLaunch) == 88, "moe/_gpu.py packs it");

namespace {

struct Dots {
  const DotsLaunch& args;

  template <class T, class U>
  PYSHMEM_FN void run() const {
    using Wide = typename Arithmetic<T>::Wide;
    struct Elements {
      T at[sizeof(U) / sizeof(T)];
    };
    const u64 choice = (u64{blockIdx.x} * blockDim.x + threadIdx.x) / 32;
    if (choice >= args.routing.tokens * args.top_k) return;
    const U* const one = reinterpret_cast<const U*>(args.kept + choice * args.bytes);
    const U* const other = reinterpret_cast<const U*>(args.source + choice / args.top_k * args.source_pitch);
    const u64 units = args.routing.experts[choice] < 0 ? 0 : args.bytes / sizeof(U);
    Wide sum = 0;
#pragma unroll 4
    for (u64 i = lane_id(); i < units; i += 32) {
      const Elements a = bit_cast<Elements>(__ldcs(one + i)), b = bit_cast<Elements>(__ldg(other + i));
      PYSHMEM_UNROLL
      for (u32 k = 0; k < sizeof(U) / sizeof(T); ++k)
        sum += Arithmetic<T>::widen(a.at[k]) * Arithmetic<T>::widen(b.at[k]);
    }
    for (int hop = 16; hop; hop /= 2) sum += __shfl_xor_sync(kAllLanes, sum, hop);
    if (lane_id() == 0) static_cast<Wide*>(args.target)[choice] = sum;
  }
};

}  // namespace

// The gradient of the weights. A warp multiplies a choice's row by its token's.
extern "C" __global__ void moe_dots(const __grid_constant__ DotsLaunch args) {
  with_floats(args.type, args.unit, Dots{args});
}
