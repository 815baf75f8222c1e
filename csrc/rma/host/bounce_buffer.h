// Contiguous memory that a ring's reader can reach. For a NIC, that is a slot of the heap's.
#pragma once

#include <memory>

#include "csrc/rma/host_layout.h"
#include "csrc/rma/queue.h"

namespace pyshmem::core {

class BounceBuffer {
 public:
  BounceBuffer(WaitContext& waiter, const TransportManager& transport, int pe, u64 bytes)
      : size(std::min(bytes, HostLayout::kBounceBytes)) {
    if (!transport.has_rings()) {
      own_ = std::make_unique_for_overwrite<char[]>(size);
      data = own_.get();
      return;
    }
    table = &transport.cpu_heap().table();
    HostLayout& layout = HostLayout::of(table->base);
    u32 slot = 0;
    waiter.wait(Awaited::Buffer, pe, [&] {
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

}  // namespace pyshmem::core
