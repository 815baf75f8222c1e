// Folds by a block, between arrays of whole packs that a table in shared memory lists.
#pragma once

#include "shmem/collectives/arithmetic.cuh"

namespace pyshmem::core {

// A row of the table. The inputs are by rank.
struct FoldRow {
  const Pack* input;
  Pack* output;
  Reuse input_reuse, output_reuse;
  int end;  // The input stands for the ranks up to this one, whose rows are passed over.
};
static_assert(sizeof(FoldRow) <= kSharedBytesPerMember);

extern __shared__ FoldRow fold_table[];

PYSHMEM_FN FoldRow row_for(int rank, const char* input, Reuse input_reuse, char* output, Reuse output_reuse) {
  return {reinterpret_cast<const Pack*>(input), reinterpret_cast<Pack*>(output), input_reuse, output_reuse,
          rank + 1};
}

// Has `fill(i)` run for each i below `count`, between the last fold and the next.
template <class Fill>
PYSHMEM_FN void fill_table(int count, Fill fill) {
  __syncthreads();
  PYSHMEM_NO_UNROLL
  for (int i = threadIdx.x; i < count; i += kCollectiveThreads) fill(i);
  __syncthreads();
}

struct Fold {
  int inputs;
  int first_output, end_output;  // These rows' outputs each get the result.
  u64 packs;
};

// For up to `Width` inputs, whose loads are all in flight together.
template <int Width, class PackArithmetic>
PYSHMEM_COLD void fold_few(PackArithmetic arithmetic, Fold fold) {
  constexpr int kDepth = kLoadsInFlight / Width;
  PYSHMEM_NO_UNROLL
  for (u64 at = threadIdx.x; at < fold.packs; at += kDepth * kCollectiveThreads) {
    const u32 left = in_round(fold.packs, at, kDepth * kCollectiveThreads);
    Pack packs[kDepth][Width] = {}, results[kDepth];
    PYSHMEM_UNROLL
    for (int i = 0; i < Width; ++i) {
      if (i >= fold.inputs) break;
      const Pack* const input = fold_table[i].input + at;
      const Cached cached(fold_table[i].input_reuse);
      PYSHMEM_UNROLL
      for (int k = 0; k < kDepth; ++k) {
        if (k * kCollectiveThreads < left) packs[k][i] = cached.load(input + k * kCollectiveThreads);
      }
    }
    PYSHMEM_UNROLL
    for (int k = 0; k < kDepth; ++k) results[k] = fold_packs(arithmetic, packs[k], fold.inputs);
    PYSHMEM_NO_UNROLL
    for (int i = fold.first_output; i < fold.end_output; ++i) {
      Pack* const output = fold_table[i].output + at;
      const Cached cached(fold_table[i].output_reuse);
      PYSHMEM_UNROLL
      for (int k = 0; k < kDepth; ++k) {
        if (k * kCollectiveThreads < left) cached.store(output + k * kCollectiveThreads, results[k]);
      }
    }
  }
}

// What a fold's inputs and outputs hold. A pack's partial results take `widening` packs.
enum class Form : u32 { Whole, ToPartials, FromPartials };

// For any subtrees. With ToPartials, the outputs do not each get the result, but equal shares of it.
PYSHMEM_COLD void fold_many(AnyReduction reduction, Fold fold, Form form) {
  const u32 wide = widening(reduction.type), input_packs = form == Form::FromPartials ? wide : 1;
  PYSHMEM_NO_UNROLL
  for (u64 at = threadIdx.x; at < fold.packs; at += kCollectiveThreads) {
    const auto load = [&](int rank) {
      const Pack* const input = fold_table[rank].input + at * input_packs;
      return WidePack{__ldcg(input), input_packs > 1 ? __ldcg(input + 1) : Pack{}};
    };
    WidePack stack[kMaxTreeDepth], top, next = load(0);
    PYSHMEM_NO_UNROLL
    for (int first = 0, end, depth = 0; first < fold.inputs; first = end) {
      end = fold_table[first].end;
      top = form == Form::FromPartials ? next : reduction.widen(next.low);
      if (end < fold.inputs) next = load(end);
      PYSHMEM_NO_UNROLL
      for (int merges = merges_after(first, end, fold.inputs); merges; --merges)
        top = reduction.combine(stack[--depth], top);
      stack[depth++] = top;
    }
    if (form == Form::ToPartials) {
      const u32 share = u32(fold.packs) / fold.end_output;
      Pack* const output = fold_table[u32(at) / share].output + u32(at) % share * wide;
      __stcg(output, top.low);
      if (wide > 1) __stcg(output + 1, top.high);
      continue;
    }
    const Pack result = reduction.narrow(top);
    PYSHMEM_NO_UNROLL
    for (int i = fold.first_output; i < fold.end_output; ++i) __stcg(fold_table[i].output + at, result);
  }
}

template <class T>
PYSHMEM_FN void fold_ranks(InlineSum<T> sum, Fold fold) {
  if (fold.inputs <= 2) return fold_few<2>(sum, fold);
  if (fold.inputs <= 4) return fold_few<4>(sum, fold);
  fold_few<8>(sum, fold);
}

// Its folds are mostly calls, so another width would only take longer to compile.
PYSHMEM_FN void fold_ranks(AnyReduction reduction, Fold fold) {
  fold.inputs <= 2 ? fold_few<2>(reduction, fold) : fold_few<8>(reduction, fold);
}

// Each input is one rank's.
PYSHMEM_FN void fold_table_rows(const AnyReduction& reduction, Fold fold) {
  if (fold.inputs > 8) return fold_many(reduction, fold, Form::Whole);
  with_arithmetic(reduction, [&](auto arithmetic) { fold_ranks(arithmetic, fold); });
}

PYSHMEM_FN u32 packs_in(u32 bytes) { return (bytes + kPackBytes - 1) / kPackBytes; }

}  // namespace pyshmem::core
