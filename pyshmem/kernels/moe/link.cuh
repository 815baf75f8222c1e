// A channel's link with the same channel of every other member: their slots, and the flags that announce
// them.
//
// Rounds take turns with 2 + 2 * lag banks of slots. A member sends round r before it receives round r - lag,
// so its flag for r also says that it is done with the bank that round r + lag + 1 will use.
#pragma once

#include "shmem/collectives/packs.cuh"

namespace pyshmem::core {

constexpr u32 kAllLanes = ~0u, kLineBytes = 128;

// Rounds are numbered from the start of the call.
class Link {
 public:
  PYSHMEM_FN Link(const DeviceHandle& handle, const GpuTeam& team, u32 lag, u32 index, u32 fingerprint)
      : handle_(handle),
        team_(team),
        memory_(team.memory + u64{index} * team.channel_bytes),
        banks_(2 + 2 * lag),
        fingerprint_(fingerprint),
        earlier_rounds_(load(&head().rounds)) {}

  // It lives in GPU memory, so a replayed graph still counts.
  struct Head {
    u32 rounds, dispatches;
    u32 claim;       // See roster.cuh.
    u64 ran_out_at;  // Likewise, of the first channel only.
  };
  PYSHMEM_FN static Head& head(const GpuTeam& team, u32 index) {
    return *reinterpret_cast<Head*>(team.memory + u64{index} * team.channel_bytes);
  }
  PYSHMEM_FN Head& head() const { return *reinterpret_cast<Head*>(memory_); }
  PYSHMEM_FN const GpuTeam& team() const { return team_; }
  PYSHMEM_FN SpinGuard* guard() const { return &handle_.state->guard; }

  PYSHMEM_FN u32 bank(u32 round) const { return (earlier_rounds_ + round) & (banks_ - 1); }

  // Where to write a round's data for a member. If stores reach the member, that is its own slot.
  PYSHMEM_FN char* outgoing(u32 round, int member) const {
    if (char* there = peer_ptr(member, incoming(round, members().rank))) return there;
    return incoming(round, member) + banks_ * members().size * team_.slot_bytes;
  }
  PYSHMEM_FN char* incoming(u32 round, int member) const {
    const u32 packets = (banks_ * members().size * u32(sizeof(FlagPacket)) + kLineBytes - 1) & -kLineBytes;
    return memory_ + (kLineBytes + packets + in_bank(round, member) * team_.slot_bytes);
  }
  PYSHMEM_FN bool holds(const char* address) const { return u64(address - memory_) < team_.channel_bytes; }
  PYSHMEM_FN FlagPacket* packet(u32 round, int member) const {
    return reinterpret_cast<FlagPacket*>(memory_ + kLineBytes) + in_bank(round, member);
  }

  // What a slot holds.
  struct Contents {
    u32 bytes;
    u16 note;  // It travels in the flag itself.
  };

  // One warp announces a round. The two words go with the first.
  template <class ContentsFor>
  PYSHMEM_FN void signal(u32 round, ContentsFor contents_for, u64 first, u64 second) const {
    FlagPacket* const mine = packet(round, members().rank);
    PYSHMEM_NO_UNROLL
    for (int member = lane_id(); member < members().size; member += 32) {
      const auto [bytes, note] = contents_for(member);
      const u64 flag = u64{tag(round)} << 48 | u64{note} << 32 | fingerprint_;
      if (FlagPacket* there = peer_ptr(member, mine)) {
        if (round == 0) store(&there->first, first), store(&there->second, second);
        store_fence(handle_.fence_scope);
        store(&there->flag, flag);
        continue;
      }
      const auto queue = [&] { return handle_.queue(members().pe(member)); };
      if (bytes)
        queue_copy(queue(), Direction::Put, incoming(round, members().rank), outgoing(round, member), bytes,
                   kDefer);
      if (round == 0) queue_store(queue(), mine, {first, second}, 2 * sizeof(u64), kDefer);
      queue_flag(queue(), &mine->flag, flag, 0);
    }
  }

  // One warp waits for a round, and gives `take` each member and its note. False if the job has failed, as it
  // does when a member is in another call, or if `gives_up` says so between two polls.
  template <class Take, class GivesUp>
  PYSHMEM_FN bool await(u32 round, Take take, GivesUp gives_up) const {
    bool ok = true;
    PYSHMEM_NO_UNROLL
    for (int member = lane_id(); ok && member < members().size; member += 32) {
      u64 flag;
      if ((ok = await_flag(round, member, flag, gives_up))) take(member, u16(flag >> 32));
    }
    if (!__all_sync(kAllLanes, ok)) return false;
    if (lane_id() == 0) {
      store(&head().rounds, earlier_rounds_ + round + 1);
      if (!team_.direct && handle_.needs_flush) ok = queue_consistency(handle_.state);
    }
    return __all_sync(kAllLanes, ok);
  }

 private:
  PYSHMEM_FN const Members& members() const { return team_.members; }
  PYSHMEM_FN u32 in_bank(u32 round, int member) const { return bank(round) * members().size + member; }
  PYSHMEM_FN u16 tag(u32 round) const { return earlier_rounds_ + round + 1; }

  template <class T>
  PYSHMEM_FN T* peer_ptr(int member, T* address) const {
    return member == members().rank ? address : handle_.peer_ptr(members().pe(member), address);
  }

  template <class GivesUp>
  PYSHMEM_FN bool await_flag(u32 round, int member, u64& flag, GivesUp gives_up) const {
    const int pe = members().pe(member);
    SpinGuard::Spin spin(guard(), Awaited::Collective, pe, fingerprint_);
    const u64* const word = &packet(round, member)->flag;
    while ((flag = load_acquire(word)) >> 48 != tag(round)) {
      if (gives_up()) return false;
      if (spin.again()) continue;
      store(&guard()->device_error->absent[member % DeviceError::kMaxAbsent], pe + 1u);
      return false;
    }
    if (u32(flag) != fingerprint_) guard()->report(Cause::Mismatch, pe, u64{fingerprint_} << 32 | u32(flag));
    return u32(flag) == fingerprint_;
  }

  const DeviceHandle& handle_;
  const GpuTeam& team_;
  char* const memory_;
  const u32 banks_, fingerprint_, earlier_rounds_;
};

}  // namespace pyshmem::core
