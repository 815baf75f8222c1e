// Broadcast, fcollect and alltoall by one block of a user's kernel.
#pragma once

#include <pyshmem/detail/collectives/block_channel.cuh>

namespace pyshmem::core {

// Reads each piece where it is, once `all_accessible` has said that it can.
PYSHMEM_FN void read_pieces(const BlockChannel& channel, Collective kind, const Operands& operands,
                            int root) {
  int i = 0;
  keep_on_stack(i, kind, root);
  PYSHMEM_NO_UNROLL
  for (; i < (kind == Collective::Broadcast ? 1 : channel.members.size); ++i) {
    const int rank = channel.members.rank;
    // Not all read from the same PE at once.
    const int from = kind == Collective::Broadcast ? root : (rank + i) % channel.members.size;
    const u64 skip = kind == Collective::AllToAll ? rank * operands.bytes : 0;
    const u64 place = kind == Collective::Broadcast ? 0 : from * operands.bytes;
    block_copy(operands.target + place, channel.peer_operands(channel.packets()->first)[from] + skip,
               operands.bytes);
  }
}

// No target is written before the first exchange has shown that all members are in the same call.
PYSHMEM_FN bool move_pieces(BlockChannel& channel, Collective kind, const Operands& operands, int root) {
  u64 done = 0, bytes = 0;
  int member = 0;
  keep_on_stack(channel, kind, operands, root, done, bytes, member);
  const auto broadcast = [&] { return kind == Collective::Broadcast; };
  const auto sends = [&] { return !broadcast() || channel.members.rank == root; };

  bool ok = true;
  if (operands.bytes > channel.slot_bytes && channel.direct && channel.all_accessible(operands, false, ok)) {
    read_pieces(channel, kind, operands, root);
    return channel.exchange(0);
  }
  if (!ok) return false;

  do {
    bytes = in_round(operands.bytes, done, channel.slot_bytes);
    PYSHMEM_NO_UNROLL
    for (member = 0; sends() && member < channel.members.size; ++member) {
      const u64 skip = kind == Collective::AllToAll ? member * operands.bytes : 0;
      block_copy(channel.outgoing(member), operands.source + skip + done, bytes);
    }
    if (!channel.exchange(sends() ? bytes : 0)) return false;
    PYSHMEM_NO_UNROLL
    for (member = broadcast() ? root : 0; member < (broadcast() ? root + 1 : channel.members.size);
         ++member) {
      const u64 place = broadcast() ? 0 : member * operands.bytes;
      block_copy(operands.target + place + done, channel.incoming(member), bytes);
    }
    done += bytes;
  } while (done < operands.bytes);
  __syncthreads();
  return true;
}

}  // namespace pyshmem::core
