// The one function through which a Triton kernel posts its blocks' WQEs, and their signals. The header has
// one for each kind of WQE, and each would take a tenth of a second to compile again for each new kernel.
#pragma once

#include "calls.cuh"

namespace pyshmem::link {

// It fetches nothing, and does not wait for completion.
PYSHMEM_COLD void queue_wqe(core::QueueHandle queue, core::Wqe wqe, u32 flags) {
  core::keep_on_stack(wqe);
  flags &= core::kSignal | core::kSignalIfIdle;
  queue.ring->post(&queue.state->guard, wqe.count(), flags, [&] { return wqe; });
}

// How many bytes from `address` on lie in its chunk. Where there is none, the NIC refuses the WQE.
PYSHMEM_FN u32 room_at(core::QueueHandle queue, const char* address) {
  return core::larger(core::smaller(queue.state->chunks.local(address).bytes, u64{~0u}), u64{1});
}

// `staged` is in the batch area, which is part of one chunk.
PYSHMEM_FN core::Wqe run_wqe(core::QueueHandle queue, core::Direction direction, const char* remote,
                             const char* staged, u32 bytes) {
  const core::Opcode opcode = direction == core::Direction::Put ? core::Opcode::Write : core::Opcode::Read;
  return core::Wqe::with_data_segment(opcode, core::remote_of(queue, remote),
                                      queue.state->chunks.local(staged).start, bytes);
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
  const core::QueueHandle queue = handle.queue(pe);
  const core::AtomicCall call = core::signal_call(Signal(op), value);
  return queue_wqe(queue, core::atomic_wqe(core::remote_of(queue, at<u64>(word)), call), core::kSignalIfIdle),
         0;
}

}  // namespace pyshmem::link
