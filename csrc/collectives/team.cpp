#include "team.h"

#include <algorithm>

#include "moves.h"
#include "reductions.h"
#include "round.h"

namespace pyshmem::core {
namespace {

CircleMemory& memory_of(const HostPath& path, int slot, int circle) {
  return reinterpret_cast<CircleMemory*>(path.heap().base() + Team::offset(slot))[circle];
}

std::vector<int> pes_of(Members members) {
  std::vector<int> pes;
  for (int member = 0; member < members.size; ++member) pes.push_back(members.pe(member));
  return pes;
}

// A later stage, which carries on from what an earlier one left in the target.
Operands onward(const Operands& operands) {
  return {operands.target,   operands.target,      operands.bytes,
          operands.capacity, operands.target_open, operands.target_open};
}

}  // namespace

Team::Team(Health& health, HostPath& path, Members members, int slot, const std::vector<int>& hosts,
           u64 first_epoch)
    : members(members),
      slot(slot),
      all_(health, path, pes_of(members), memory_of(path, slot, 0), first_epoch) {
  std::vector<int> leaders, crowds, neighbours;
  for (const int pe : pes_of(members)) {
    const size_t host =
        std::ranges::find(leaders, hosts[pe], [&](int leader) { return hosts[leader]; }) - leaders.begin();
    if (host == leaders.size()) leaders.push_back(pe), crowds.push_back(0);
    seats_.push_back({int(host), crowds[host]++});
    if (hosts[pe] == hosts[health.me()]) neighbours.push_back(pe);
  }
  if (leaders.size() == 1 || leaders.size() == seats_.size()) return;
  host_.emplace(health, path, neighbours, memory_of(path, slot, 1), first_epoch);
  if (host_->rank() == 0) leaders_.emplace(health, path, leaders, memory_of(path, slot, 2), first_epoch);
}

void Team::run(Call& call, const CollectiveCall& collective) {
  const auto& [kind, signature, operands, root, number, op, folder] = collective;
  if (operands.bytes >= Call::kLongCopyBytes) call.block();
  const bool by_hosts = host_ && !travels_with_flags(all_, operands.bytes);
  switch (kind) {
    case Collective::Nothing:
      return void(agree(call, signature));
    case Collective::Broadcast:
      return by_hosts ? broadcast_by_hosts(call, collective)
                      : broadcast(all_, call, signature, operands, root);
    case Collective::Collect:
      return collect(all_, call, signature, operands);
    case Collective::FCollect:
      return fcollect(all_, call, signature, operands);
    case Collective::AllToAll:
      return alltoall(all_, call, signature, operands);
    case Collective::ReduceScatter:
      return reduce_scatter(all_, call, signature, operands, folder);
    case Collective::Reduce:
      return by_hosts && !folder.widens ? reduce_by_hosts(call, collective)
                                        : reduce(all_, call, signature, operands, folder);
  }
}

void Team::broadcast_by_hosts(Call& call, const CollectiveCall& collective) {
  const Signature& signature = collective.signature;
  const Seat root = seats_[collective.root];
  const bool at_home = seats_[members.rank].host == root.host;
  agree(call, signature);
  if (at_home) broadcast(*host_, call, signature, collective.operands, root.rank);
  if (leaders_) broadcast(*leaders_, call, signature, onward(collective.operands), root.host);
  if (!at_home) broadcast(*host_, call, signature, onward(collective.operands), 0);
}

void Team::reduce_by_hosts(Call& call, const CollectiveCall& collective) {
  const Folder folder = collective.folder;
  const Signature& signature = collective.signature;
  agree(call, signature);
  reduce(*host_, call, signature, collective.operands, folder);
  if (leaders_) reduce(*leaders_, call, signature, onward(collective.operands), folder);
  broadcast(*host_, call, signature, onward(collective.operands), 0);
}

void Team::clear() {
  all_.clear();
  if (host_) host_->clear();
  if (leaders_) leaders_->clear();
}

}  // namespace pyshmem::core
