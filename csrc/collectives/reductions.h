// Reductions and scans. Whichever member folds a float does so in the order of tree.h.
#pragma once

#include "group.h"
#include "reducer.h"

namespace pyshmem::core {

// Up to this much of the others' data, one round in which everybody folds everything beats two.
constexpr u64 kOneRoundBytes = 16 << 10;

// The inputs of a fold over the first `count` ranks, whose data `data_of` gives.
class RankInputs {
 public:
  template <class DataOf>
  RankInputs(int count, DataOf data_of) : count_(count) {
    for (int rank = 0; rank < count; ++rank)
      inputs_[rank] = {data_of(rank), merges_after(rank, rank + 1, count)};
  }

  operator std::span<const FoldInput>() const { return {inputs_, count_}; }

 private:
  const size_t count_;
  FoldInput inputs_[kMaxPes];
};

// For any `kind` that is a reduction.
void reduce(Group& group, WaitContext& waiter, const Signature& signature, Collective kind,
            const Operands& operands, const Reducer& reducer);

}  // namespace pyshmem::core
