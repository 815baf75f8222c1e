#include "team.h"

#include "alltoallv.h"
#include "moves.h"
#include "reductions.h"
#include "round.h"

namespace pyshmem::core {

Team::Team(Health& health, HostPath& path, const PageMap& pages, const std::vector<int>& pes, int slot,
           const std::vector<int>& hosts, u64 first_epoch)
    : Team({health, path, pages, path.heap().base() + offset(slot),
            slot < kFirstSmallSlot ? kBankBytes : kSmallBankBytes, first_epoch},
           pes, slot, hosts) {}

Team::Team(const GroupResources& resources, const std::vector<int>& pes, int slot,
           const std::vector<int>& hosts)
    : member_list(pes, resources.health.me()), slot(slot), all_(resources, pes) {
  if (slot < kFirstSmallSlot && Hierarchy::applies(pes, hosts))
    hierarchy_.emplace(resources.next(), pes, hosts);
}

void Team::run(WaitContext& waiter, const CollectiveCall& collective) {
  const auto& [kind, signature, operands, root, reducer, counts] = collective;
  if (operands.bytes >= WaitContext::kLongCopyBytes) waiter.before_blocking();
  const bool by_hosts = hierarchy_ && !fits_in_payload(all_, operands.bytes);
  switch (kind) {
    case Collective::Nothing:
      return void(agree(waiter, signature));
    case Collective::Broadcast:
      if (!by_hosts) return broadcast(all_, waiter, signature, operands, root);
      agree(waiter, signature);
      return hierarchy_->broadcast(waiter, signature, operands, root);
    case Collective::Collect:
      return collect(all_, waiter, signature, operands);
    case Collective::FCollect:
      return fcollect(all_, waiter, signature, operands);
    case Collective::AllToAll:
      return alltoall(all_, waiter, signature, operands);
    case Collective::AllToAllV:
      return alltoallv(all_, waiter, signature, operands, counts);
    case Collective::Reduce:
      if (!by_hosts || !hierarchy_->helps(reducer)) break;
      agree(waiter, signature);
      return hierarchy_->reduce(waiter, signature, operands, reducer);
    case Collective::ReduceScatter:
    case Collective::InclusiveScan:
    case Collective::ExclusiveScan:
      break;
  }
  reduce(all_, waiter, signature, kind, operands, reducer);
}

void Team::exchange_counts(WaitContext& waiter, const CollectiveCall& collective) {
  core::exchange_counts(all_, waiter, collective.signature, collective.counts);
}

void Team::clear() {
  all_.clear();
  if (hierarchy_) hierarchy_->clear();
}

}  // namespace pyshmem::core
