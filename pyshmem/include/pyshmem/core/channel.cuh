// One block's link with the same block of every other PE of a team.
//
// Work goes in rounds: fill the outgoing slots, exchange letters with every member, read the incoming
// slots. Rounds alternate between two banks. Whoever has finished a round knows that all have entered
// it, and so have finished with the bank that the next will use.
#pragma once

#include "../scope.cuh"
#include "direct.cuh"
#include "queued.cuh"

namespace pyshmem::core {

// An address on, or for, each member.
struct Spread {
  char* base;
  i64 step;
  const u64* offsets;  // if not null, a further one in each member's letter

  PYSHMEM_FN char* operator[](int member) const {
    return global(base + member * step + (offsets ? offsets[member * (sizeof(Letter) / sizeof(u64))] : 0));
  }
  PYSHMEM_FN Spread operator+(u64 bytes) const { return {base + bytes, step, offsets}; }
};

// The block copies between any two addresses in global memory.
PYSHMEM_COLD void block_copy(char* to, const char* from, u64 bytes) {
  if (to == from) return;
  const u64 bits = reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from) | bytes;
  if (bits % 4) return copy<1>(to, from, bytes, Block::rank(), Block::size());
  copy<4>(to, from, bytes, Block::rank(), Block::size());
}

class Channel {
 public:
  PYSHMEM_FN Channel(const DeviceHandle& job, const GpuTeam& team, u32 index, u32 fingerprint)
      : members(team.members),
        slot_bytes(channel_slot_bytes(team, !job.rings)),
        job_(job),
        memory_(team.memory + u64{index} * team.channel_bytes),
        fingerprint_(fingerprint),
        epoch_(load(reinterpret_cast<u32*>(memory_))) {}

  const Members members;
  const u64 slot_bytes;

  PYSHMEM_FN bool direct() const { return !job_.rings; }
  PYSHMEM_FN Watch* watch() const { return &job_.state->watch; }

  // Where the coming round's data for a member goes: where stores reach, straight into its slot.
  PYSHMEM_FN char* outgoing(int member) const {
    if (char* there = on(member, slot(epoch_ + 1, members.rank))) return there;
    return slot(epoch_ + 1, member) + 2 * members.size * slot_bytes;
  }

  PYSHMEM_FN Spread incoming() const { return {slot(epoch_, 0), i64(slot_bytes), nullptr}; }
  PYSHMEM_FN const Letter* letters() const { return letter(0); }

  // For the direct path: each member's heap, at the offset in that word of its letter.
  PYSHMEM_FN Spread offered(const u64& word) const {
    return {on(0, job_.heap), members.stride * i64(job_.stride), &word};
  }
  PYSHMEM_FN u64 offset_of(const char* symmetric) const { return symmetric - job_.heap; }

  // A word that outlives the kernel, for the next on this channel.
  PYSHMEM_FN u32* memo() const { return reinterpret_cast<u32*>(memory_) + 1; }

  // Ends a round, in which `bytes` of each outgoing slot were filled. False if the job has failed, as it
  // does when a member is in another call.
  PYSHMEM_COLD bool exchange(u64 bytes, u64 first = 0, u64 second = 0) {
    bool ok = watch()->known_ok();  // If not, a letter might pair this call with a peer's earlier one.
    const u64 flag = u64{epoch_ + 1} << 32 | fingerprint_;
    __syncthreads();
    for (int member = Block::rank(); ok && member < members.size; member += Block::size()) {
      send(member, bytes, {first, second, flag});
    }
    ++epoch_;
    if (Block::rank() == 0) store(reinterpret_cast<u32*>(memory_), epoch_);
    for (int member = Block::rank(); ok && member < members.size; member += Block::size())
      ok = receive(member, flag);
    ok = __syncthreads_and(ok);
    if (!ok || !job_.lagging) return ok;
    return by_leader<Block>([&] { return aside(queue_consistency)(job_.state); });
  }

 private:
  // Null where stores do not reach.
  template <class T>
  PYSHMEM_FN T* on(int member, T* address) const {
    return member == members.rank ? address : job_.mapped_on(members.pe(member), address);
  }

  PYSHMEM_FN Letter* letter(int member, u32 ahead = 0) const {
    return reinterpret_cast<Letter*>(memory_ + 128) + (epoch_ + ahead) % 2 * members.size + member;
  }

  PYSHMEM_FN char* slot(u32 epoch, int member) const {
    return memory_ + channel_header_bytes(members.size) + (epoch % 2 * members.size + member) * slot_bytes;
  }

  PYSHMEM_FN void send(int member, u64 bytes, const Letter& mine) const {
    Letter* box = letter(members.rank, 1);
    if (Letter* there = on(member, box)) {
      store(&there->first, mine.first);
      store(&there->second, mine.second);
      fence(job_.reach);
      return store(&there->flag, mine.flag);
    }
    const QueueHandle queue{job_.state, job_.rings + members.pe(member)};
    if (bytes)
      aside(queue_transfer)(queue, Direction::Put, slot(epoch_ + 1, members.rank), outgoing(member), bytes,
                            kDefer);
    aside(queue_store)(queue, box, {mine.first, mine.second}, 2 * sizeof(u64), kDefer);
    aside(queue_signal)(queue, &box->flag, mine.flag, Signal::Set, 0);
  }

  PYSHMEM_FN bool receive(int member, u64 mine) const {
    Watch::Spin spin(watch(), Awaited::Collective, members.pe(member), u32(mine));
    u64 theirs;
    while (((theirs = load_acquire(&letter(member)->flag)) ^ mine) >> 32) {
      if (spin.again()) continue;
      store(&watch()->trouble->absent[member % Trouble::kMarks], members.pe(member) + 1u);
      return false;
    }
    if (theirs != mine) watch()->report(Cause::Mismatch, members.pe(member), mine << 32 | u32(theirs));
    return theirs == mine;
  }

  const DeviceHandle job_;
  char* const memory_;
  const u32 fingerprint_;
  u32 epoch_;  // of the last round. It lives in GPU memory, so a replayed graph still counts.
};

// The part of `bytes` that falls to one of `parts`, on 16-byte bounds.
struct Share {
  u64 begin, bytes;

  PYSHMEM_FN Share(u64 total, u32 part, u32 parts) {
    const u64 each = ((total + parts - 1) / parts + 15) / 16 * 16;
    begin = smaller(total, part * each);
    bytes = smaller(each, total - begin);
  }

  // Of those, how many the round that starts `done` into the share takes.
  PYSHMEM_FN u64 in_round(u64 done, u64 most) const { return done < bytes ? smaller(most, bytes - done) : 0; }
};

// In a letter, in place of the offset of an operand that peers cannot reach.
constexpr u64 kClosed = ~u64{0};

// Offers the operands to the team, and says whether all did likewise. They must be 16-byte aligned.
PYSHMEM_FN bool all_open(Channel& channel, const Operands& operands, bool target_too, bool& ok) {
  const auto offer = [&](const char* address, bool open) {
    return open && reinterpret_cast<u64>(address) % 16 == 0 ? channel.offset_of(address) : kClosed;
  };
  ok = channel.exchange(0, offer(operands.source, operands.source_open),
                        target_too ? offer(operands.target, operands.target_open) : 0);
  bool open = ok;
  for (int member = 0; open && member < channel.members.size; ++member) {
    open = channel.letters()[member].first != kClosed && channel.letters()[member].second != kClosed;
  }
  return open;
}

}  // namespace pyshmem::core
