// Broadcast and reduction for a team that spans hosts. The data crosses between them through a leader on
// each.
#pragma once

#include <optional>

#include "group.h"
#include "reducer.h"

namespace pyshmem::core {

class Hierarchy {
 public:
  static constexpr int kGroups = 2;

  // Whether these PEs are on several hosts, and some share one. `hosts` numbers each PE's host.
  static bool applies(const std::vector<int>& pes, const std::vector<int>& hosts);

  Hierarchy(const GroupResources& resources, const std::vector<int>& pes, const std::vector<int>& hosts);

  // Whether folding on each host leaves less to send between them.
  bool helps(const Reducer& reducer) const;

  // All members have agreed on these calls already.
  void broadcast(WaitContext& waiter, const Signature& signature, const Operands& operands, int root);
  void reduce(WaitContext& waiter, const Signature& signature, const Operands& operands,
              const Reducer& reducer);

  void clear();

 private:
  struct Location {
    int host, rank;  // among the team's hosts, and among its members there
  };

  // A largest subtree of ranks that lies on one host, which can therefore fold it into a partial result.
  struct Subtree {
    Location first;
    int size;
    int index;   // among its host's subtrees
    int merges;  // see tree.h
  };

  class FloatReduction;

  // How much of a message one slot between leaders holds the partial results of.
  u64 bytes_per_slot(const Reducer& reducer) const;

  std::vector<Location> locations_;
  Location here_;
  std::vector<int> host_sizes_;
  std::vector<Subtree> subtrees_, own_subtrees_;  // in rank order
  int most_subtrees_ = 0;                         // of any host
  std::optional<Group> host_, leaders_;
  std::vector<char> partials_;
};

}  // namespace pyshmem::core
