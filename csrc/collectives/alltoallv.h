// An alltoall of pieces whose sizes only their senders know.
#pragma once

#include "group.h"

namespace pyshmem::core {

// Fills `counts.received`, and returns the most rows that any member sends to another. It throws, on every
// member, if any one's target is too small.
u64 exchange_counts(Group& group, WaitContext& waiter, const Signature& signature, const RowCounts& counts);

// The operands are apart.
void alltoallv(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands,
               const RowCounts& counts);

}  // namespace pyshmem::core
