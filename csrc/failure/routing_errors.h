// The messages of a dispatch's errors, which are the same whether the host or a kernel finds them.
#pragma once

#include <pyshmem/detail/platform/platform.h>

#include "csrc/common/error.h"

namespace pyshmem::core {

inline std::string describe_bad_expert(int pe, u64 token, i64 expert) {
  return text("dispatch on PE ", pe, " chose expert ", expert, " for token ", token,
              ", but expert numbers go from 0 to n_experts - 1, and -1 chooses none");
}

inline std::string describe_over_capacity(int pe, u64 rows, u64 capacity) {
  return text("dispatch sends ", rows, " rows to PE ", pe, ", more than its capacity of ", capacity);
}

}  // namespace pyshmem::core
