// Access by index on the GPU heap: the kernels that post WQEs. Each owner's go to its ring, where lanes share
// a doorbell and the engine takes hundreds at a time. They are complete when the kernel ends.
#include <pyshmem/device.cuh>

#include "shmem/bounce.cuh"
#include "shmem/indexed.cuh"

using namespace pyshmem;
using namespace pyshmem::core;

namespace {

// Moves the bytes from `begin` to `end` of the values into a slot, or of the results out of it.
struct Tile : IndexedKernel {
  char* slot;
  u64 begin, end;

  template <class U>
  __device__ void operator()(U) const {
    U *const staged = reinterpret_cast<U*>(slot), *const results = reinterpret_cast<U*>(call.results);
    const u64 first = begin / sizeof(U);
    for (u32 i = threadIdx.x; i < (end - begin) / sizeof(U); i += blockDim.x) {
      if (results) {
        results[first + i] = __ldcg(staged + i);
      } else {
        staged[i] = unit_of<U>(call.values, first + i);
      }
    }
  }

  // A thread posts a run at a time, as far as it lies in the slot.
  __device__ void post() const {
    const u64 run = call.run();
    for (u64 i = begin / run + threadIdx.x; i * run < end; i += blockDim.x) {
      const Place place = place_of_unit(i, run);
      if (!place.valid || superseded(place) || mapped_address(place)) continue;
      const u64 from = max(begin, i * run), bytes = min(end, (i + 1) * run) - from;
      char *there = own_address(place) + (from - i * run), *here = slot + (from - begin);
      const QueuePair queue(handle.queue(pe_of(place.rank)));
      call.results ? queue.get_nbi(here, there, bytes) : queue.put_nbi(there, here, bytes);
    }
  }
};

struct PostUpdates : IndexedKernel {
  template <class Bits>
  __device__ void operator()(Bits) const {
    if (args.mirror.data) return post_bins<Bits>();
    Bits* const results = reinterpret_cast<Bits*>(call.results);
    each(units(sizeof(Bits)), [&](u64 i) {
      const u64 old = post(place_of_unit(i, sizeof(Bits)), atomic_of<Bits>(i));
      if (results) results[i] = old;
    });
  }

  __device__ u64 post(const Place& place, const AtomicCall& atomic) const {
    if (!place.valid || !healthy()) return 0;
    return queue_atomic(handle.queue(pe_of(place.rank)), own_address(place), atomic,
                        call.results ? kFetch : kSignalIfIdle);
  }

  // A warp takes consecutive bins, and posts those that have changed when most of its lanes hold one. So
  // neighbours reach the engine together, which reads them by one copy.
  template <class Bits>
  __device__ void post_bins() const {
    const Bits* const mirror = reinterpret_cast<const Bits*>(args.mirror.data);
    const Bits identity = call.access.identity();
    const u32 count = bins(), threads = gridDim.x * blockDim.x, share = (count + threads - 1) / threads * 32;
    const u32 begin = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * share, end = min(begin + share, count);
    u32 holders = 0, held = 0;
    PYSHMEM_NO_UNROLL
    for (u32 first = begin; first < end || holders; first += 32) {
      const u32 bin = first + lane_id(), changed = __ballot_sync(~0u, bin < end && mirror[bin] != identity);
      if (first >= end || holders + __popc(changed) > 32) {
        if (lane_id() < holders)
          post(place_of_bin(held), {call.access.op, call.access.word, mirror[held], 0});
        holders = 0;
      }
      if (changed && lane_id() >= holders) held = first + __fns(changed, 0, lane_id() - holders + 1);
      holders += __popc(changed);
    }
  }
};

}  // namespace

// A get or a put, with a block for each bounce slot in use. It leaves out the rows that loads reach.
extern "C" __global__ void __launch_bounds__(kIndexedQueuedThreads)
    indexed_post_copies(PYSHMEM_INDEXED_PARAMETERS) {
  const IndexedKernel kernel{handle, args, list};
  if (!__syncthreads_and(kernel.healthy()) || !lock_bounce_slot(handle, args.bounce, handle.me))
    return kernel.give_up();
  const u64 bytes = kernel.units(1);
  for (u64 begin = blockIdx.x * kBounceSlotBytes; begin < bytes; begin += gridDim.x * kBounceSlotBytes) {
    const Tile tile{kernel, args.bounce->slots[blockIdx.x], begin, min(bytes, begin + kBounceSlotBytes)};
    if (!args.call.results) with_unit(args.unit, tile);
    __syncthreads();
    tile.post();
    if (!Ctx(handle).quiet<Block>()) break;
    if (args.call.results) with_unit(args.unit, tile);
  }
  unlock_bounce_slot(args.bounce);
}

// Posts an atomic for each word of the items or, where a mirror has combined them, of the mirror.
extern "C" __global__ void __launch_bounds__(kIndexedQueuedThreads)
    indexed_post_updates(PYSHMEM_INDEXED_PARAMETERS) {
  const PostUpdates kernel{{handle, args, list}};
  args.unit == 4 ? kernel(u32{}) : kernel(u64{});
  Ctx(handle).quiet<Block>();
}
