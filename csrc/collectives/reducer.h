// The CPU's reduction loops, vectorised for the processor that they turn out to run on.
#pragma once

#include <pyshmem/detail/collectives/reduction.h>

#include <span>

namespace pyshmem::core {

// One input of a fold: the values of a rank, or the partial results of a subtree of ranks.
struct FoldInput {
  const char* data;
  int merges;  // see tree.h
};

class Reducer {
 public:
  // Folds `count` elements of each input into `out`, which may be one of them, and divides by `divisor`.
  using Loop = void (*)(char* out, std::span<const FoldInput> inputs, u64 count, int divisor);

  struct Loops {
    Loop whole, to_partial, from_partials;
    u32 element_bytes;
  };

  Reducer() = default;
  // It is false if the operation does not exist for the type.
  Reducer(DataType data_type, Reduce op, int members);
  explicit operator bool() const { return loops_.whole; }

  // In these, `bytes` counts the operands' elements. Partial results take `widening` times as many.
  void fold(char* out, std::span<const FoldInput> inputs, u64 bytes) const {
    run(loops_.whole, out, inputs, bytes, divisor_);
  }
  void fold_to_partial(char* out, std::span<const FoldInput> inputs, u64 bytes) const {
    run(loops_.to_partial, out, inputs, bytes, 1);
  }
  void fold_partials(char* out, std::span<const FoldInput> inputs, u64 bytes) const {
    run(loops_.from_partials, out, inputs, bytes, divisor_);
  }

  DataType data_type{};
  Reduce op{};

 private:
  void run(Loop loop, char* out, std::span<const FoldInput> inputs, u64 bytes, int divisor) const;

  Loops loops_{};
  int divisor_ = 1;
};

}  // namespace pyshmem::core
