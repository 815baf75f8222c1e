// A program that puts a tile from a slot of the batch area does not wait for it. It leaves a record for each
// part of the slot, and whoever takes a part next makes sure that the put is complete.
#pragma once

#include "calls.cuh"

namespace pyshmem::link {

// A record is the ring's index after the put, and then the PE in these bits. It is 0 for an unused part.
constexpr int kPeBits = 12;
static_assert(core::kMaxPes <= 1 << kPeBits);

// Called by a block that has just posted its WQEs.
PYSHMEM_FN void record_put(core::QueueHandle queue, u64 records, u32 parts) {
  Block::sync();
  if (Block::rank() < parts)
    __stcg(at<u64>(records) + Block::rank(), core::load_local(&queue.ring->reserved) << kPeBits | queue.pe);
}

PYSHMEM_FN u64 await_slot(const Ctx& ctx, u64 records, u64 parts) {
  const auto handle = bit_cast<core::DeviceHandle>(ctx);
  const u64 record = Block::rank() < parts ? __ldcg(at<u64>(records) + Block::rank()) : 0;
  const bool in_use = record && handle.queue(record % (1 << kPeBits)).ring->done.value() < record >> kPeBits;
  return __syncthreads_or(in_use) ? ctx.quiet<Block>() : 1;
}

}  // namespace pyshmem::link
