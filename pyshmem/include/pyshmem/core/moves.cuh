// The collectives that move data unchanged. Block `part` of `parts` moves its share of every piece.
#pragma once

#include "channel.cuh"

namespace pyshmem::core {

// Reads each piece where it is, once `all_open` has said that it can.
PYSHMEM_COLD void read_pieces(const Channel& channel, Collective kind, const Operands& operands, int root,
                              u32 part, u32 parts) {
  const int rank = channel.members.rank, size = channel.members.size;
  const Share share(operands.bytes, part, parts);
  const u64 skip = kind == Collective::AllToAll ? rank * operands.bytes : 0;
  const Spread sources = channel.offered(channel.letters()->first) + (skip + share.begin);
  char* target = operands.target + share.begin;
  if (kind == Collective::Broadcast) return block_copy(target, sources[root], share.bytes);
  for (int i = 0; i < size; ++i) {
    const int from = (rank + i) % size;  // Not all from the same PE at once.
    block_copy(target + from * operands.bytes, sources[from], share.bytes);
  }
}

// Broadcast, fcollect and alltoall. No target is written before the first exchange has found all agreed.
PYSHMEM_COLD bool move_pieces(Channel& channel, Collective kind, const Operands& operands, int root, u32 part,
                              u32 parts) {
  const int rank = channel.members.rank, size = channel.members.size;
  const bool broadcast = kind == Collective::Broadcast, sends = !broadcast || rank == root;
  const int first = broadcast ? root : 0, last = broadcast ? root : size - 1;
  const Share share(operands.bytes, part, parts);
  const u64 source_step = kind == Collective::AllToAll ? operands.bytes : 0;
  const u64 target_step = broadcast ? 0 : operands.bytes;
  const char* source = operands.source + share.begin;
  char* target = operands.target + share.begin;

  bool ok = true;
  if (share.bytes > channel.slot_bytes && channel.direct() && all_open(channel, operands, false, ok)) {
    read_pieces(channel, kind, operands, root, part, parts);
    return channel.exchange(0);
  }

  u64 done = 0;
  do {
    const u64 bytes = share.in_round(done, channel.slot_bytes);
    for (int to = 0; ok && sends && to < size; ++to) {
      block_copy(channel.outgoing(to), source + to * source_step + done, bytes);
    }
    if (!ok || !channel.exchange(sends ? bytes : 0)) return false;
    for (int from = first; from <= last; ++from) {
      block_copy(target + from * target_step + done, channel.incoming()[from], bytes);
    }
    done += bytes;
  } while (done < share.bytes);
  __syncthreads();
  return true;
}

// Pieces of any length, which only the letters tell.
PYSHMEM_COLD bool collect_pieces(Channel& channel, const Operands& operands, u32 part, u32 parts) {
  const int size = channel.members.size;
  const Share mine(operands.bytes, part, parts);
  for (u64 done = 0, longest = 1; done < longest; done += channel.slot_bytes) {
    const u64 bytes = mine.in_round(done, channel.slot_bytes);
    for (int to = 0; to < size; ++to)
      block_copy(channel.outgoing(to), operands.source + mine.begin + done, bytes);
    if (!channel.exchange(bytes, operands.bytes, operands.capacity)) return false;

    u64 total = 0, room = ~u64{0};
    for (int from = 0; from < size; ++from) {
      total += channel.letters()[from].first;
      room = smaller(room, channel.letters()[from].second);
    }
    if (total > room) return channel.watch()->report(Cause::Overflow, 0, total), false;

    char* target = operands.target;
    for (int from = 0; from < size; target += channel.letters()[from++].first) {
      const Share theirs(channel.letters()[from].first, part, parts);
      block_copy(target + theirs.begin + done, channel.incoming()[from],
                 theirs.in_round(done, channel.slot_bytes));
      if (theirs.bytes > longest) longest = theirs.bytes;
    }
  }
  return true;
}

}  // namespace pyshmem::core
