// A channel for a user's kernel, where registers are scarce. It lies on the stack, and its steps are out of
// line.
#pragma once

#include <pyshmem/detail/collectives/channel.cuh>

namespace pyshmem::core {

// One address for each member of a team.
struct MemberPointers {
  char* base;
  i64 step;
  const u64* offsets;  // if not null, a further offset in each member's flag packet

  PYSHMEM_FN char* operator[](int member) const {
    return global(base + member * step +
                  (offsets ? offsets[member * (sizeof(FlagPacket) / sizeof(u64))] : 0));
  }
  PYSHMEM_FN MemberPointers operator+(u64 bytes) const { return {base + bytes, step, offsets}; }
};

// The block copies between any two addresses in global memory.
PYSHMEM_COLD void block_copy(char* to, const char* from, u64 bytes) {
  may_change_stack();
  if (to == from) return;
  const u64 bits = reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from) | bytes;
  if (bits % 4) return copy<1>(to, from, bytes, Block::rank(), Block::size());
  copy<4>(to, from, bytes, Block::rank(), Block::size());
}

// It is the world's first, so a kernel's collectives are matched with the host's too.
class BlockChannel : public Channel {
 public:
  PYSHMEM_FN BlockChannel(const DeviceHandle& handle, u32 fingerprint)
      : Channel(handle, handle.state->world, 0, fingerprint) {}

  PYSHMEM_FN MemberPointers all_incoming() const { return {incoming(0), slot_bytes, nullptr}; }

  // If the world is direct, each member's heap at the offset that this word of its flag packet gives.
  PYSHMEM_FN MemberPointers peer_operands(const u64& word) const {
    return {peer_operand(0, 0), i64(handle_.stride), &word};
  }

  PYSHMEM_FN bool exchange(u64 bytes, u64 first = 0, u64 second = 0) {
    keep_on_stack(*this, bytes, first, second);
    if (send_out_of_line(first, second) && !direct) {
      int member = thread_;
      keep_on_stack(member);
      PYSHMEM_NO_UNROLL
      for (; member < members.size; member += threads_) post(member, bytes, first, second);
    }
    return receive_out_of_line() && flush();
  }

  // Tells the team where the operands are, and returns whether every member's are accessible. They must be
  // 16-byte aligned.
  PYSHMEM_FN bool all_accessible(const Operands& operands, bool target_too, bool& ok) {
    const auto offer = [&](const char* address, bool accessible) {
      return offset_of(address, accessible && reinterpret_cast<u64>(address) % 16 == 0);
    };
    ok = exchange(0, offer(operands.source, operands.source_accessible),
                  target_too ? offer(operands.target, operands.target_accessible) : 0);
    bool accessible = ok;
    PYSHMEM_NO_UNROLL
    for (int member = 0; accessible && member < members.size; ++member)
      accessible = packets()[member].first != kInaccessible && packets()[member].second != kInaccessible;
    return accessible;
  }

 private:
  PYSHMEM_COLD bool send_out_of_line(u64 first, u64 second) { return send(first, second); }
  PYSHMEM_COLD bool receive_out_of_line() { return receive(); }

  const int thread_ = Block::rank(), threads_ = Block::size();
};

}  // namespace pyshmem::core
