// The collectives that move data unchanged. None writes its target before all members have agreed.
#pragma once

#include "group.h"

namespace pyshmem::core {

void broadcast(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands,
               int root);
void fcollect(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands);
void alltoall(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands);

// Each member has its own Slice of the `bytes` at `whole`, and gets the others.
void gather_slices(Group& group, WaitContext& waiter, const Signature& signature, char* whole, u64 bytes);

// Throws, on every member, if any one's target is too small.
void collect(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands);

}  // namespace pyshmem::core
