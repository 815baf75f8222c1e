// Host puts and gets on the GPU heap. Each is complete at the peer when its kernel ends, so that the
// stream's order is the order of delivery.
#include <pyshmem/detail/mlx5/strided_wqes.h>
#include <pyshmem/detail/rma/launches.h>
#include <pyshmem/device.cuh>

#include "shmem/bounce.cuh"

using namespace pyshmem;
using namespace pyshmem::core;

namespace {

// Part of a view: its bytes from `skip` on.
struct Cursor {
  char* data;
  const Strided* view;  // null: contiguous
  u64 skip;

  __device__ bool contiguous() const { return !view || !view->rank; }
  __device__ char* at(u64 byte) const { return data + (view ? view->offset(skip + byte) : skip + byte); }
};

template <u64 Width>
__device__ void assign(char* to, const char* from) {
  *reinterpret_cast<Unit<Width>*>(to) = *reinterpret_cast<const Unit<Width>*>(from);
}

__device__ __noinline__ void move(u32 unit, Cursor to, Cursor from, u64 bytes, u32 rank, u32 threads) {
  if (unit == 16 && to.contiguous() && from.contiguous() && __isGlobal(from.data)) {
    return copy_units<uint4, 4>(to.at(0), from.at(0), bytes, rank, threads);
  }
#pragma unroll 1
  for (u64 byte = u64{rank} * unit; byte < bytes; byte += u64{threads} * unit) {
    char* target = to.at(byte);
    const char* source = from.at(byte);
    if (unit == 16) assign<16>(target, source);
    if (unit == 8) assign<8>(target, source);
    if (unit == 4) assign<4>(target, source);
    if (unit == 2) assign<2>(target, source);
    if (unit == 1) assign<1>(target, source);
  }
}

__device__ char* local_data(const TransferLaunch& args) {
  return args.local.data ? args.local.data : const_cast<char*>(reinterpret_cast<const char*>(&args.value));
}

// The block posts the remote view's bytes within [begin, end), and completes them. A thread takes a strided
// WQE at a time or, where there are none, a run. `packed` holds that range contiguously.
__device__ bool post_runs(const DeviceHandle& handle, const TransferLaunch& args, u64 begin, u64 end,
                          char* packed) {
  const QueuePair queue(handle.queue(args.pe));
  Ring* ring = handle.queue(args.pe).ring;
  const u32 rank = ring->memory.by_engine ? strided_wqe_rank(args.remote) : 0;
  const u64 step = strided_wqe_bytes(args.remote, rank);
  __syncthreads();
  for (u64 i = begin / step + threadIdx.x; i * step < end; i += blockDim.x) {
    const u64 from = max(begin, i * step), count = min(end, (i + 1) * step) - from;
    char* there = args.remote.data + args.remote.offset(from);
    char* here = packed + (from - begin);
    if (rank) {
      const ChunkTable* heap = &handle.state->chunks;
      count_bytes(handle.queue(args.pe), args.direction, count);
      post_strided(ring, &handle.state->guard, args.direction, args.pe, heap, args.remote, rank, from,
                   from + count, {heap, here}, 0);
    } else if (args.direction == Direction::Put) {
      queue.put_nbi(there, here, count);
    } else {
      queue.get_nbi(here, there, count);
    }
  }
  return queue.quiet<Block>();
}

}  // namespace

// On the direct path, the remote address is already the peer's mapped one.

// A block for each slice. One aligned element is never torn.
extern "C" __global__ void __launch_bounds__(256)
    transfer_contiguous(char* to, const char* from, u64 bytes, u32 unit) {
  const u64 begin = blockIdx.x * kSliceBytes, size = min(kSliceBytes, bytes - begin);
  copy(unit, to + begin, from + begin, size, threadIdx.x, blockDim.x);
}

extern "C" __global__ void __launch_bounds__(256)
    transfer_strided(const __grid_constant__ TransferLaunch args) {
  const Cursor there{args.remote.data, &args.remote, 0}, here{local_data(args), &args.local, 0};
  const bool put = args.direction == Direction::Put;
  move(args.unit, put ? there : here, put ? here : there, args.bytes, blockIdx.x * blockDim.x + threadIdx.x,
       gridDim.x * blockDim.x);
}

// One block without the bounce buffer; with it, a block for each slot in use.
extern "C" __global__ void __launch_bounds__(512)
    transfer_queued(DeviceHandle handle, const __grid_constant__ TransferLaunch args) {
  if (!args.bounce) {
    post_runs(handle, args, 0, args.bytes, args.local.data);
    return;
  }
  if (!lock_bounce_slot(handle, args.bounce, args.pe)) return;

  const Cursor slot{args.bounce->slots[blockIdx.x], nullptr, 0};
  for (u64 begin = blockIdx.x * kBounceSlotBytes; begin < args.bytes; begin += gridDim.x * kBounceSlotBytes) {
    const u64 bytes = min(kBounceSlotBytes, args.bytes - begin);
    const Cursor here{local_data(args), &args.local, begin};
    if (args.direction == Direction::Put) move(args.unit, slot, here, bytes, threadIdx.x, blockDim.x);
    if (!post_runs(handle, args, begin, begin + bytes, slot.data)) break;
    if (args.direction == Direction::Get) move(args.unit, here, slot, bytes, threadIdx.x, blockDim.x);
  }
  unlock_bounce_slot(args.bounce);
}
