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

PYSHMEM_COLD void queue_unfenced_signal(core::QueueHandle queue, u64* signal, u64 value, Signal op) {
  core::post_one_atomic(queue.ring, &queue.state->guard, core::remote_of(queue, signal),
                        core::signal_call(op, value), core::kSignalIfIdle);
}

// A signal that waits for no earlier WQE. A fenced one would keep the engine from joining the copies on
// either side of it.
template <class Scope>
PYSHMEM_FN u64 unfenced_signal(const Ctx& ctx, u64 word, u64 value, u64 op, u64 pe) {
  const auto handle = bit_cast<core::DeviceHandle>(ctx);
  Scope::sync();
  if (Scope::rank() != 0) return 0;
  if (pe >= u64(handle.pes) || word - u64(handle.heap) >= handle.stride || word % sizeof(u64))
    return core::report_element(handle.state, at<u64>(word), sizeof(u64), pe_of(pe), handle.pes), 0;
  return queue_unfenced_signal(handle.queue(pe), at<u64>(word), value, Signal(op)), 0;
}

}  // namespace pyshmem::link
