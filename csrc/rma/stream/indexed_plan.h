// Chooses the kernels of an access by index on the GPU heap, and the temporary memory that they need.
#pragma once

#include <pyshmem/detail/rma/launches.h>

#include <functional>

#include "device_context.h"

namespace pyshmem::core {

struct IndexedPlan {
  // `allocate` returns that many bytes on the GPU, which last until the stream has run the call.
  IndexedPlan(const DeviceContext& context, const IndexedCall& call,
              const std::function<char*(u64)>& allocate);

  IndexedLaunch launch;
  bool posts = false;         // Some owner takes WQEs.
  bool reaches_some = false;  // Loads and stores reach some owner.
  bool combines_in_blocks = false;
};

}  // namespace pyshmem::core
