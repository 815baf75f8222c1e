// Access by index on the CPU heap.
#pragma once

#include <pyshmem/detail/rma/indexed.h>

#include "host_path.h"

namespace pyshmem::core {

// Throws, with nothing written, if an index or a rank is out of range. The operands are free on return, and
// the results are there. Returns how many of each member's bytes were accessed.
std::vector<u64> access_by_index(WaitContext& waiter, HostPath& path, const IndexedCall& call);

}  // namespace pyshmem::core
