// What the engine asks of a back end. Nothing here is particular to mlx5.
#pragma once

#include <pyshmem/core/cqe.h>

#include <span>

#include "../job/call.h"
#include "../memory/regions.h"

namespace pyshmem::core {

// An atomic, in the two general forms that cover them all.
struct Update {
  bool adds;  // else swaps
  u64 operand;
  u64 mask;  // of a swap, the bits to replace; of an add, the bits whose carries are dropped
  u64 compare, compare_mask;

  u64 applied_to(u64 old) const {
    if (adds) return ((old & ~mask) + (operand & ~mask)) ^ ((old ^ operand) & mask);
    return (old ^ compare) & compare_mask ? old : (old & ~mask) | (operand & mask);
  }
};

struct Request {
  enum class Kind : u8 { Nothing, Write, Read, Atomic };

  Kind kind;
  bool fence;
  u32 bytes;
  Keyed remote;  // for the back end to check
  Place local;   // checked; of a write or a read
  Place mapped;  // the back end's note of `remote`
  Update update;
  u64 old;  // an atomic's result, from the back end
};

struct Outcome {
  size_t completed;
  Syndrome syndrome;  // of the next request, if not all completed
};

class Backend {
 public:
  virtual ~Backend() = default;

  // Carries out requests to one PE, stopping at the first that fails, and returns when they are complete.
  // A fenced request, and all after it, start once all before it have finished. Reads and atomics see
  // earlier writes; writes to the same bytes keep their order. Threads may call this at the same time.
  virtual Outcome execute(Call& call, int pe, std::span<Request> requests) = 0;
};

}  // namespace pyshmem::core
