#include "posting.h"

#include <memory>

#include "host_layout.h"

namespace pyshmem::core {
namespace {

// Contiguous memory that the ring's reader can reach. For a NIC, that is a slot of the heap's.
class Buffer {
 public:
  Buffer(Call& call, const Queue& queue, u64 bytes) : size(std::min(bytes, HostLayout::kBounceBytes)) {
    if (!queue.nic().has_rings()) {
      own_ = std::make_unique_for_overwrite<char[]>(size);
      data = own_.get();
      return;
    }
    table = &queue.nic().cpu_heap().table();
    HostLayout& layout = HostLayout::of(table->base);
    u32 slot = 0;
    call.wait(Awaited::Buffer, queue.memory().pe, [&] {
      slot = (slot + 1) % HostLayout::kBounceSlots;
      return try_lock(layout.bounce_locks + slot);
    });
    lock_.reset(layout.bounce_locks + slot);
    data = layout.bounce[slot];
  }

  const u64 size;
  const ChunkTable* table = nullptr;
  char* data;

 private:
  std::unique_ptr<char[]> own_;
  std::unique_ptr<u32, void (*)(u32*)> lock_{nullptr, unlock};
};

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
  const Heap& cpu_heap = queue.nic().cpu_heap();
  if (!local_heap && !local.rank && cpu_heap.table().covers(local.data, transfer.bytes))
    local_heap = &cpu_heap;
  const bool inlined = transfer.direction == Direction::Put && transfer.bytes <= kInlineLimit;
  if (!local.rank && (local_heap || inlined || !queue.nic().has_rings())) {
    const Located whole{local_heap ? &local_heap->table() : nullptr, local.data};
    return post_runs(call, queue, transfer, heap, 0, transfer.bytes, whole, flags);
  }
  // A scattered local view passes through a buffer, so that its gaps cost no WQEs. So does memory that a NIC
  // has not registered.
  const Buffer buffer(call, queue, transfer.bytes);
  const u64 size = buffer.size;
  const Strided packed = contiguous(buffer.data, size);
  for (u64 begin = 0; begin < transfer.bytes; begin += size) {
    const u64 bytes = std::min(size, transfer.bytes - begin);
    if (transfer.direction == Direction::Put) copy_strided(packed, 0, local, begin, bytes);
    post_runs(call, queue, transfer, heap, begin, begin + bytes, {buffer.table, buffer.data}, flags | kAwait);
    if (transfer.direction == Direction::Get) copy_strided(local, begin, packed, 0, bytes);
  }
}

}  // namespace pyshmem::core
