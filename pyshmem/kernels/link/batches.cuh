// Calls on a batch of scattered elements, which a block has listed in symmetric memory.
//
// Triton may give one element to several threads, or compute it twice. Only its own loads and stores act once
// for each, so it lists the elements with those, and then the block makes one of these calls.
#pragma once

#include "posts.cuh"

namespace pyshmem::link {

// A batch of `count` elements has these four arrays, one after another. Results replace the values.
template <class T>
struct Batch {
  static constexpr u64 kMasked = ~u64{0};  // in place of an address

  PYSHMEM_FN Batch(u64 address, u32 count)
      : addresses(at<u64>(address)),
        pes(addresses + count),
        values(at<T>(address + 16 * count)),
        conds(at<T>(address + 24 * count)),
        count(count) {}

  // Whether element `i` comes right after the one before it, on the same PE.
  PYSHMEM_FN bool continues(u32 i) const {
    return __ldcg(addresses + i) == __ldcg(addresses + i - 1) + sizeof(T) &&
           __ldcg(pes + i) == __ldcg(pes + i - 1);
  }

  const u64 *addresses, *pes;
  T* values;
  const T* conds;
  u32 count;
};

// As `put_nbi` or `get_nbi`, which it leaves out of the kernel if it has only to post.
template <core::Direction Dir, class T>
PYSHMEM_FN void transfer_run(const Ctx& ctx, T* remote, T* staged, u32 count, int pe) {
#ifdef PYSHMEM_CHECK
  constexpr bool kChecking = true;
#else
  constexpr bool kChecking = false;
#endif
  constexpr bool kPuts = Dir == core::Direction::Put;
  const auto handle = bit_cast<core::DeviceHandle>(ctx);
  if (kChecking || !handle.rings || handle.peer_offsets)
    return kPuts ? ctx.put_nbi(remote, staged, count, pe) : ctx.get_nbi(staged, remote, count, pe);
  if (u32(pe) >= u32(handle.pes)) return void(refuse_element(ctx, u64(remote), i64(pe)));
  if (!core::check_symmetric(handle.state, remote, count)) return;

  const core::QueueHandle queue = handle.queue(pe);
  const char *there = reinterpret_cast<char*>(remote), *here = reinterpret_cast<char*>(staged);
  core::count_bytes(queue, Dir, count * sizeof(T));
  PYSHMEM_NO_UNROLL
  for (u32 left = count * sizeof(T), bytes; left; there += bytes, here += bytes, left -= bytes) {
    bytes = core::smaller(left, room_at(queue, there));
    const core::Wqe wqe =
        kPuts && bytes <= core::kInlineLimit
            ? core::Wqe::write_inline(core::remote_of(queue, there), core::global(here), bytes)
            : run_wqe(queue, Dir, there, here, bytes);
    queue_wqe(queue, wqe, core::kSignalIfIdle);
  }
}

// Each run of adjacent elements becomes one put or get. A warp looks at 32 elements at a time, and the lane
// at which a run starts posts it.
template <core::Direction Dir, class T>
PYSHMEM_FN u64 transfer_batch(const Ctx& ctx, u64 address, u64 count) {
  const Batch<T> batch(address, count);
  const u32 lane = core::lane_id();
  bool in_use = false;  // A WQE may still read or write the batch.
  Block::sync();
  PYSHMEM_NO_UNROLL
  for (u32 first = Block::rank() - lane; first < batch.count; first += Block::size()) {
    const auto breaks_at = [&](u32 i) { return i >= batch.count || !i || !batch.continues(i); };
    const u32 i = first + lane, breaks = __ballot_sync(~0u, breaks_at(i));
    if (!breaks) continue;
    u32 last_end = first + 32, later;  // where the run ends that the last break begins
    PYSHMEM_NO_UNROLL
    while (!(later = __ballot_sync(~0u, breaks_at(last_end + lane)))) last_end += 32;
    const u32 ahead = breaks >> lane >> 1;
    const u32 length = ahead ? __ffs(ahead) : last_end + __ffs(later) - 1 - i;
    const u64 start = i < batch.count && breaks >> lane & 1 ? __ldcg(batch.addresses + i) : batch.kMasked;
    if (start != batch.kMasked) {
      transfer_run<Dir>(ctx, at<T>(start), batch.values + i, length, pe_of(__ldcg(batch.pes + i)));
      in_use |= Dir == core::Direction::Get || length * sizeof(T) > core::kInlineLimit;
    }
    __syncwarp();
  }
  return __syncthreads_or(in_use) ? ctx.quiet<Block>() : seems_ok<Block>(ctx);
}

template <Atomic Op, bool Fetching, class T>
PYSHMEM_FN u64 atomic_batch(const Ctx& ctx, u64 address, u64 count) {
  const Batch<Unit<sizeof(T)>> batch(address, count);
  Block::sync();
  PYSHMEM_NO_UNROLL
  for (u32 i = Block::rank(); i < batch.count; i += Block::size()) {
    const u64 target = __ldcg(batch.addresses + i);
    const u64 cond = Op == Atomic::CompareSwap ? __ldcg(batch.conds + i) : 0;
    u64 old = 0;
    if (target != batch.kMasked)
      old = atomic<Op, Fetching, T>(ctx, target, cond, __ldcg(batch.values + i), __ldcg(batch.pes + i));
    if (Fetching) __stcg(batch.values + i, Unit<sizeof(T)>(old));
  }
  return seems_ok<Block>(ctx);
}

}  // namespace pyshmem::link
