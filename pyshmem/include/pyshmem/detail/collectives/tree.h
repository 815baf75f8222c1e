// The one order in which every reduction combines its members' values, so that a float result has the same
// bits however it was computed. Ranks pair up, 0 with 1 and 2 with 3, then the pairs do, and so on. An odd
// one out waits for a later level: five ranks give ((0 + 1) + (2 + 3)) + 4.
//
// A fold takes subtrees in rank order and keeps a stack. It pushes each, and then merges the top two entries
// as often as `merges_after` says.
#pragma once

#include <pyshmem/detail/platform/platform.h>

namespace pyshmem::core {

constexpr int kMaxPes = 1024;
constexpr int kMaxTreeDepth = 10;

// For the subtree of ranks from `first` up to `end`. The stack has an entry for each one bit of the number of
// ranks that it covers, until the last rank merges them all.
PYSHMEM_FN int merges_after(int first, int end, int members) {
  return count_ones(first) + 1 - (end == members ? 1 : count_ones(end));
}

// Where the largest subtree ends that starts at rank `first` and has no rank from `limit` on.
PYSHMEM_FN int subtree_end(int first, int limit, int members) {
  int size = first ? first & -first : kMaxPes;
  while (smaller(first + size, members) > limit) size /= 2;
  return smaller(first + size, members);
}

}  // namespace pyshmem::core
