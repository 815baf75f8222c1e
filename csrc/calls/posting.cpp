#include "posting.h"

#include <memory>

namespace pyshmem::core {
namespace {

constexpr u64 kPackBytes = 256 << 10;

// A WQE for each run of the remote view within [begin, end), and one doorbell. `packed` holds that
// range contiguously.
void post_runs(Call& call, Queue& queue, const Transfer& transfer, const Heap& heap, u64 begin, u64 end,
               Located packed, u32 flags) {
  const Strided& remote = transfer.remote;
  const bool one_run = !remote.rank || begin / remote.run == (end - 1) / remote.run;
  for (u64 from = begin; from < end;) {
    const u64 to = one_run ? end : std::min(end, (from / remote.run + 1) * remote.run);
    const u32 these = one_run ? flags : to == end ? flags & ~kAwait : kDefer;
    const Located there{&heap.table(), remote.data + remote.offset(from)};
    const Located here{packed.heap, packed.address + (from - begin)};
    if (!post_transfer(queue.ring(), &call, transfer.direction, there, here, to - from, these)) {
      queue.posted(call, false);
    }
    from = to;
  }
  if (flags & kAwait && !one_run) quiet(call, queue);
  if (!(flags & kDefer)) queue.posted(call, true);
}

}  // namespace

void post_transfer(Call& call, Queue& queue, const Transfer& transfer, const Heap& heap,
                   const Heap* local_heap, u32 flags) {
  const Strided& local = transfer.local;
  if (!local.rank) {
    const Located whole{local_heap ? &local_heap->table() : nullptr, local.data};
    return post_runs(call, queue, transfer, heap, 0, transfer.bytes, whole, flags);
  }
  // A scattered local view passes through a buffer, so that its gaps cost no WQEs.
  const u64 size = std::min(transfer.bytes, kPackBytes);
  const auto buffer = std::make_unique_for_overwrite<char[]>(size);
  const Strided packed = contiguous(buffer.get(), size);
  for (u64 begin = 0; begin < transfer.bytes; begin += size) {
    const u64 bytes = std::min(size, transfer.bytes - begin);
    if (transfer.direction == Direction::Put) copy_strided(packed, 0, local, begin, bytes);
    post_runs(call, queue, transfer, heap, begin, begin + bytes, {nullptr, buffer.get()}, flags | kAwait);
    if (transfer.direction == Direction::Get) copy_strided(local, begin, packed, 0, bytes);
  }
}

}  // namespace pyshmem::core
