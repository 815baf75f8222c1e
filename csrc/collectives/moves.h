// The collectives that move data unchanged. None writes its target before all members have agreed.
#pragma once

#include "group.h"

namespace pyshmem::core {

// Operands of one T for each member, in memory that peers do not reach.
template <class T>
Operands private_operands(T* target, const T* source) {
  return {reinterpret_cast<char*>(target), reinterpret_cast<const char*>(source), sizeof(T), 0, false, false};
}

void broadcast(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands,
               int root);
void fcollect(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands);
void alltoall(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands);

// Each member has its own Slice of the `bytes` at `whole`, and gets the others.
void gather_slices(Group& group, WaitContext& waiter, const Signature& signature, char* whole, u64 bytes);

// Throws, on every member, if any one's target is too small.
void collect(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands);

}  // namespace pyshmem::core
