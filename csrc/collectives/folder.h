// The CPU's reduction loops, vectorised for the processor that they turn out to run on.
#pragma once

#include <pyshmem/core/reduction.h>

namespace pyshmem::core {

struct Folder {
  // Folds `bytes` of each input, in order. `out` may be one of them.
  void (*fold)(char* out, const char* const* inputs, int count, u64 bytes);
  // Whether it accumulates in a wider type, so that folding in stages would round more than once.
  bool widens;
};

// `fold` is null if the operation does not exist for the type.
Folder find_folder(Number number, Reduce op);

// Copies past the caches, for data that is too large to stay in them. Follow it with `end_streaming`.
void stream_bytes(char* to, const char* from, u64 bytes);
void end_streaming();

}  // namespace pyshmem::core
