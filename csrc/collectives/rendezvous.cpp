#include "rendezvous.h"

#include <algorithm>

namespace pyshmem::core {

Rendezvous::Rendezvous(Health& health, HostPath& path)
    : health_(health),
      path_(path),
      ballots_(HostLayout::of(path.heap().base()).ballots),
      finished_(health.pes()) {}

u64 Rendezvous::agree(WaitContext& waiter, const std::vector<int>& pes, const Signature& signature,
                      u64 votes) {
  const int me = health_.me(), lowest = std::ranges::min(pes);
  if (me != lowest) {
    send(waiter, lowest, signature, votes);
    votes = receive(waiter, lowest, signature);
    ++finished_[lowest];
    return votes;
  }
  for (const int pe : pes) {
    if (pe != me) votes &= receive(waiter, pe, signature);
  }
  for (const int pe : pes) {
    if (pe != me) send(waiter, pe, signature, votes), ++finished_[pe];
  }
  return votes;
}

void Rendezvous::send(WaitContext& waiter, int pe, const Signature& signature, u64 votes) {
  const Ballot ballot{signature.fingerprint, votes, finished_[pe] + 1};
  Ballot* const there = ballots_ + health_.me();
  path_.put_with_flag(waiter, there, &ballot, offsetof(Ballot, number), &there->number, ballot.number, pe);
}

u64 Rendezvous::receive(WaitContext& waiter, int pe, const Signature& signature) {
  const Ballot& ballot = ballots_[pe];
  await_member(waiter, *this, pe, [&] { return load(&ballot.number) > finished_[pe]; });
  if (ballot.fingerprint == signature.fingerprint) return ballot.votes;
  health_.fail(ErrorKind::Mismatch, text("PE ", health_.me(), " called ", signature.name, " while PE ", pe,
                                         " called it with other PEs, or in another order"));
  health_.raise();
}

}  // namespace pyshmem::core
