#include "posting.h"

#include <pyshmem/detail/mlx5/strided_wqes.h>

#include "bounce_buffer.h"

namespace pyshmem::core {
namespace {

// Posts the remote view's bytes within [begin, end), with one doorbell. `packed` holds that range
// contiguously.
void post_runs(WaitContext& waiter, Endpoint to, const Transfer& transfer, const Heap& heap, u64 begin,
               u64 end, BufferRef packed, u32 flags) {
  const Strided& remote = transfer.remote;
  Ring* ring = to->ring();
  bool ok;
  if (!remote.rank || begin / remote.run == (end - 1) / remote.run) {
    const BufferRef there{&heap.table(), remote.data + remote.offset(begin)};
    ok = post_transfer(ring, &waiter, transfer.direction, to.pe, there, packed, end - begin, flags);
  } else {
    const u32 rank = to->memory().by_engine && !transfer.inlined() ? strided_wqe_rank(remote) : 0;
    if (end - begin >= WaitContext::kLongCopyBytes) ring->times.polling.restart();
    const u32 last = flags & kAwait ? (flags & ~kAwait) | kSignal : flags;
    ok = post_strided(ring, &waiter, transfer.direction, to.pe, &heap.table(), remote, rank, begin, end,
                      packed, last) &&
         (!(flags & kAwait) || ring->quiet(&waiter));
  }
  ok && flags & kDefer ? wake_engine(*to.queue) : to->after_post(waiter, ok);
}

}  // namespace

void post_transfer(WaitContext& waiter, Endpoint to, const Transfer& transfer, const Heap& heap,
                   const Heap* local_heap, u32 flags) {
  const Strided& local = transfer.local;
  const Heap& cpu_heap = to->transport().cpu_heap();
  if (!local_heap && !local.rank && cpu_heap.table().covers(local.data, transfer.bytes))
    local_heap = &cpu_heap;
  const bool inlined = transfer.direction == Direction::Put && transfer.bytes <= kInlineLimit;
  if (!local.rank && (local_heap || inlined || !to->transport().has_rings())) {
    const BufferRef whole{local_heap ? &local_heap->table() : nullptr, local.data};
    return post_runs(waiter, to, transfer, heap, 0, transfer.bytes, whole, flags);
  }
  // A scattered local view passes through a buffer, so that its gaps cost no WQEs. So does memory that a NIC
  // has not registered.
  const BounceBuffer buffer(waiter, to->transport(), to.pe, transfer.bytes);
  const u64 size = buffer.size;
  const Strided packed = contiguous(buffer.data, size);
  for (u64 begin = 0; begin < transfer.bytes; begin += size) {
    const u64 bytes = std::min(size, transfer.bytes - begin);
    if (transfer.direction == Direction::Put) copy_strided(packed, 0, local, begin, bytes);
    post_runs(waiter, to, transfer, heap, begin, begin + bytes, {buffer.table, buffer.data}, flags | kAwait);
    if (transfer.direction == Direction::Get) copy_strided(local, begin, packed, 0, bytes);
  }
}

}  // namespace pyshmem::core
