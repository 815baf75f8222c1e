// Collectives on the world team for one block of each PE, as Ctx offers them.
#pragma once

#include <pyshmem/detail/collectives/block_folds.cuh>
#include <pyshmem/detail/collectives/block_moves.cuh>

namespace pyshmem::core {

struct BlockCall {
  Collective kind;
  char* target;
  const char* source;
  u64 bytes;
  u32 element;  // tells types apart
  int root;
  Reduce op;
};

// Distinguishes element types of the same size.
template <class T>
constexpr u32 kTypeTag = Arithmetic<T>::kInteger;
template <>
inline constexpr u32 kTypeTag<BFloat16> = 2;

// Returns the operands, as far as peers may reach them, once the whole block has written its part.
PYSHMEM_FN Operands operands_of(const DeviceHandle& handle, const BlockCall& call) {
  __syncthreads();
  const u64 all = call.bytes * handle.pes;
  const u64 source_bytes = call.kind == Collective::AllToAll ? all : call.bytes;
  const u64 target_bytes =
      call.kind == Collective::AllToAll || call.kind == Collective::FCollect ? all : call.bytes;
  const bool apart = call.source + source_bytes <= call.target || call.target + target_bytes <= call.source;
  const bool in_place =
      call.source == call.target + (call.kind == Collective::FCollect ? handle.me * call.bytes : 0);
  const bool clear = apart || (in_place && call.kind != Collective::AllToAll);
  const ChunkTable& heap = handle.state->chunks;
  return {call.target,
          call.source,
          call.bytes,
          target_bytes,
          clear && heap.covers(call.target, target_bytes),
          clear && heap.covers(call.source, source_bytes)};
}

PYSHMEM_FN BlockChannel channel_for(const DeviceHandle& handle, const BlockCall& call) {
  const u64 what =
      mix(mix(u64(call.kind) << 32 | call.element, u64(call.op) << 32 | u32(call.root)), call.bytes);
  return {handle, u32(what)};
}

PYSHMEM_COLD bool block_move(const DeviceHandle& handle, const BlockCall& call) {
  keep_on_stack(handle, call);
  if (u32(call.root) >= u32(handle.pes)) return handle.state->guard.report(Cause::BadPe, call.root, 0), false;
  const Operands operands = operands_of(handle, call);
  BlockChannel channel = channel_for(handle, call);
  return move_pieces(channel, call.kind, operands, call.root);
}

template <class T>
PYSHMEM_COLD bool block_reduce(const DeviceHandle& handle, const BlockCall& call) {
  keep_on_stack(handle, call);
  const Operands operands = operands_of(handle, call);
  BlockChannel channel = channel_for(handle, call);
  keep_on_stack(channel, operands);
  return BlockReduction<T>(channel, operands, call.op).run();
}

}  // namespace pyshmem::core
