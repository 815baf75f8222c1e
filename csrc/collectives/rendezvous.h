// A vote among any PEs, which need not have a team yet. The lowest of them collects the ballots and answers.
//
// Of any two PEs, the lower one thus always answers the higher, so one ballot each way is all that they need.
#pragma once

#include "csrc/rma/host_layout.h"
#include "group.h"

namespace pyshmem::core {

class Rendezvous : CollectiveMembers {
 public:
  Rendezvous(Health& health, HostPath& path);

  // As Group::agree. One thread at a time may call it.
  u64 agree(WaitContext& waiter, const std::vector<int>& pes, const Signature& signature, u64 votes);

 private:
  void send(WaitContext& waiter, int pe, const Signature& signature, u64 votes);
  u64 receive(WaitContext& waiter, int pe, const Signature& signature);

  std::vector<int> missing(WaitContext&, int awaited) const override { return {awaited}; }
  void check_devices(WaitContext&, int) const override {}

  Health& health_;
  HostPath& path_;
  Ballot* const ballots_;
  std::vector<u64> finished_;  // by PE, the votes that have been held with it
};

}  // namespace pyshmem::core
