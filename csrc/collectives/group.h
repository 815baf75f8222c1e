// PEs that make collective calls together on the CPU, and the steps of which those calls are made.
#pragma once

#include <vector>

#include "csrc/common/page_map.h"
#include "csrc/rma/host/host_path.h"
#include "write_gate.h"

namespace pyshmem::core {

constexpr u64 kPayloadBytes = 4096 - 32;
// With more readers of the same pages, Linux's locks cost more than one copy into shared memory.
constexpr int kMaxPrivateReaders = 8;

// What a barrier's flag carries: the merged contributions of the members heard from so far.
struct BarrierPayload {
  u64 lowest, highest;  // of fingerprint << 16 | rank
  u64 votes;            // the AND of all
  char
      blocks[kPayloadBytes];  // their data, the nearest first; the first 32 bytes share the flag's cache line
};

// The start of a group's symmetric memory, which two banks of scratch follow. Its pages cost nothing until
// they are used.
struct alignas(4096) GroupMemory {
  struct alignas(64) BarrierSlot {
    u64 epoch;  // stored last
    BarrierPayload payload;
  };

  // Each has one writer. A PE is at most one `agree` ahead of another, so two banks suffice.
  BarrierSlot barrier_slots[2][kMaxRounds];
  alignas(64) u64 step_flag;            // see `send_step`
  WriteGate gates[kMaxPrivateReaders];  // through which this PE writes each member's private target

  // Read by others only to explain a failure.
  struct alignas(64) Counts {
    u64 launches;  // counts collectives on the GPU; kUncounted once a graph can replay one
    u64 epoch;
  } counts;
  RecordedCall last_call;
};

constexpr u64 group_bytes(u64 bank_bytes) { return sizeof(GroupMemory) + 2 * bank_bytes; }

// What a group is made of, apart from its PEs.
struct GroupResources {
  Health& health;
  HostPath& path;
  const PageMap& pages;
  char* memory;
  u64 bank_bytes;
  u64 first_epoch;

  // The same, with the memory that follows.
  GroupResources next() const {
    return {health, path, pages, memory + group_bytes(bank_bytes), bank_bytes, first_epoch};
  }
};

// Waits for a store of another member of a collective call. An interrupt fails the job, since the others have
// seen this PE's flag, so that it cannot come back and try again.
template <class Condition>
void await_member(WaitContext& waiter, const CollectiveMembers& members, int pe, Condition holds) {
  waiter.collective_members = &members;
  try {
    waiter.wait_for_store(Awaited::Collective, pe, holds);
  } catch (const std::exception&) {
    waiter.health.fail(ErrorKind::Peer, text("PE ", waiter.health.me(), " was interrupted in ", waiter.name));
    throw;
  }
}

class Group : CollectiveMembers {
 public:
  Group(const GroupResources& resources, std::vector<int> pes);

  int size() const { return size_; }
  int rank() const { return rank_; }
  int pe(int member) const { return pes_[member]; }
  // Whether loads and stores reach every member.
  bool direct() const { return direct_; }

  // Starts with the next member, so that not all access the same member at once.
  template <class F>
  void for_others(F f) const {
    for (int i = 1; i < size_; ++i) f((rank_ + i) % size_);
  }

  // On the direct path, a member's copy of a symmetric address.
  template <class T>
  T* peer_ptr(int member, T* address) const {
    return path_.heap().peer_ptr(pes_[member], address);
  }
  char* heap_base() const { return path_.heap().base(); }

  // A barrier whose flags carry a fingerprint of the call, so that PEs that disagree all find out. It also
  // brings every member's `bytes` to all, if they fit in a payload together. Returns the AND of the votes.
  u64 agree(WaitContext& waiter, const Signature& signature, u64 votes = 0, const void* data = nullptr,
            u64 bytes = 0);
  // The data that a member passed to the last `agree`.
  const char* payload_of(int member, u64 bytes) const {
    return merged_.blocks + (rank_ - member + (member > rank_ ? size_ : 0)) * bytes;
  }

  // Scratch memory is used in rounds, which alternate between two banks. Whoever finishes a round knows
  // that all have entered it, and so have finished with the bank that the next will use.
  char* next_bank() { return reinterpret_cast<char*>(&memory_ + 1) + (++round_ & 1) * bank_bytes_; }
  u64 bank_bytes() const { return bank_bytes_; }

  // Off the direct path: puts that `complete` finishes.
  void put(WaitContext& waiter, char* target, const char* source, u64 bytes, int member) {
    path_.put(waiter, target, source, bytes, pes_[member], 0);
  }
  void complete(WaitContext& waiter) { path_.quiet(waiter); }

  // Sends step `step` of this round to a member that has only one sender, and waits for such a step.
  void send_step(WaitContext& waiter, char* target, const char* source, u64 bytes, int member, int step);
  void await_step(WaitContext& waiter, int step, int sender);

  // Notes a collective on the GPU, so that a member that waits here instead can tell.
  void count_launch(bool captured) {
    u64& launches = memory_.counts.launches;
    store(&launches, captured || launches == kUncounted ? kUncounted : launches + 1);
  }

  // See PrivateOperands.
  const PageMap& pages;
  bool refuses_private_access = false;
  WriteGate& gate(int writer, int owner) const { return *peer_ptr(writer, &memory_.gates[owner]); }

  // Leaves the memory as another group expects to find it. No member may be using it.
  void clear();

 private:
  static constexpr u64 kUncounted = ~u64{0};

  std::vector<int> missing(WaitContext& waiter, int awaited) const override;
  void check_devices(WaitContext& waiter, int remote_pe) const override;
  [[noreturn]] void report_mismatch(WaitContext& waiter, int one, int other);

  Health& health_;
  HostPath& path_;
  const std::vector<int> pes_;
  const int size_, rank_;
  const bool direct_;
  GroupMemory& memory_;
  const u64 bank_bytes_;
  u64 epoch_, round_ = 0;
  GroupMemory::BarrierSlot outgoing_;
  BarrierPayload& merged_ = outgoing_.payload;  // as in a BarrierSlot, its blocks are aligned for any element
};

}  // namespace pyshmem::core
