// Looks for failed WQEs on kernels' rings. A NIC tells of one only by a CQE, and the kernel that posted it
// may never poll the CQ, while a peer waits for what it sent.
#pragma once

#include <pyshmem/detail/mlx5/ring.h>

#include <vector>

#include "csrc/common/wait_hint.h"

namespace pyshmem::core::mlx5 {

class CqWatch {
 public:
  void add(const RingMemory& ring) { rings_.push_back(&ring); }
  void remove(const RingMemory& ring) { std::erase(rings_, &ring); }

  // Throws if it is time to look, and a CQ holds an error. It consumes nothing.
  void poll();
  u64 ns_until_poll() const { return rings_.empty() ? kForever : kIntervalNs; }

 private:
  // This leaves a kernel that does poll the time to report the error, with the call that it was in.
  static constexpr u64 kIntervalNs = 500'000'000;

  std::vector<const RingMemory*> rings_;
  u64 next_ns_ = 0;
};

}  // namespace pyshmem::core::mlx5
