// A team on the CPU.
#pragma once

#include <optional>

#include "csrc/rma/host_layout.h"
#include "hierarchy.h"
#include "member_list.h"

namespace pyshmem::core {

// A collective call whose arguments have been checked.
struct CollectiveCall {
  CollectiveCall(Collective kind, const Signature& signature) : kind(kind), signature(signature) {}

  Collective kind;
  Signature signature;
  Operands operands{};
  int root = -1;
  Reducer reducer;
  RowCounts counts{};
};

class Team {
 public:
  // Where a team's memory starts in the CPU heap. A small slot has no room for a hierarchy.
  static constexpr u64 offset(int slot) {
    const u64 full = std::min(slot, kFirstSmallSlot);
    return kFirstOffset + full * (1 + Hierarchy::kGroups) * group_bytes(kBankBytes) +
           (slot - full) * group_bytes(kSmallBankBytes);
  }

  // All members pass the same `slot`, which is free on each. `hosts` numbers each PE's host.
  Team(Health& health, HostPath& path, const PageMap& pages, const std::vector<int>& pes, int slot,
       const std::vector<int>& hosts, u64 first_epoch);

  const MemberList member_list;
  const Members members = member_list.members();
  const int slot;

  u64 agree(WaitContext& waiter, const Signature& signature, u64 votes = 0) {
    return all_.agree(waiter, signature, votes);
  }
  void count_launch(bool captured) {
    captured_ |= captured;
    all_.count_launch(captured);
  }
  // Whether a CUDA graph may replay one of its collectives.
  bool captured() const { return captured_; }
  void run(WaitContext& waiter, const CollectiveCall& collective);
  // The first step of an alltoallv, for one whose rows then move on the GPU.
  void exchange_counts(WaitContext& waiter, const CollectiveCall& collective);

  // Leaves the slot ready for another team. No member may be using this one.
  void clear();

 private:
  static constexpr u64 kBankBytes = 512 << 10, kSmallBankBytes = 64 << 10;
  static constexpr u64 kFirstOffset = sizeof(HostLayout);
  static_assert(kFirstOffset % alignof(GroupMemory) == 0);

  Team(const GroupResources& resources, const std::vector<int>& pes, int slot, const std::vector<int>& hosts);

  Group all_;
  std::optional<Hierarchy> hierarchy_;
  bool captured_ = false;
};

}  // namespace pyshmem::core
