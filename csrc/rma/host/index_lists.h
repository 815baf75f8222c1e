// Access by index where engines serve the rings: runs are sorted by owner, and each owner gets a list.
#pragma once

#include "host_path.h"
#include "indexed_runs.h"

namespace pyshmem::core {

// Returns once all runs have been accessed, and counts them by rank in `accessed`.
void send_index_lists(WaitContext& waiter, HostPath& path, const IndexedRuns& runs, u64* accessed);

// Posts one run as single calls would. Its operands are in use until the next quiet.
void post_run(WaitContext& waiter, HostPath& path, const IndexedRuns& runs, u64 run, char* address, int pe,
              u32 flags);

}  // namespace pyshmem::core
