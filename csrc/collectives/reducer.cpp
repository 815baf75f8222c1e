#pragma GCC optimize("O3", "no-trapping-math", "fp-contract=off")

#include "reducer.h"

#include <pyshmem/detail/collectives/tree.h>

#include <bit>
#include <cstring>
#include <type_traits>

#include "csrc/common/clones.h"
#include "csrc/common/float_mode.h"

namespace pyshmem::core {
namespace {

constexpr u64 kTileBytes = 2048;

template <class In, class Out, Reduce Op>
PYSHMEM_CLONED void fold(char* target, std::span<const FoldInput> inputs, u64 count, int divisor) {
  using Wide = typename Arithmetic<In>::Wide;
  constexpr auto widen = Arithmetic<In>::widen;
  constexpr auto narrow = Arithmetic<Out>::narrow;
  constexpr u64 kTile = kTileBytes / sizeof(Wide);
  const auto input = [&](size_t k) { return reinterpret_cast<const In*>(inputs[k].data); };
  Out* const out = reinterpret_cast<Out*>(target);
  if (inputs.size() == 2 && divisor == 1) {
    const In *first = input(0), *second = input(1);
#pragma GCC ivdep  // The output is an input exactly, or apart from it.
    for (u64 i = 0; i < count; ++i) out[i] = narrow(combine<Op>(widen(first[i]), widen(second[i])));
    return;
  }
  Wide stack[kMaxTreeDepth][kTile];
  for (u64 at = 0; at < count; at += kTile) {
    const u64 n = smaller(kTile, count - at);
    for (size_t k = 0, depth = 0; k < inputs.size(); ++k) {
      const In* next = input(k) + at;
      if (!inputs[k].merges) {
        for (u64 i = 0; i < n; ++i) stack[depth][i] = widen(next[i]);
        ++depth;
        continue;
      }
      for (u64 i = 0; i < n; ++i) stack[depth - 1][i] = combine<Op>(stack[depth - 1][i], widen(next[i]));
      for (int merge = 1; merge < inputs[k].merges; ++merge, --depth) {
        Wide* __restrict const lower = stack[depth - 2];
        const Wide* __restrict const upper = stack[depth - 1];
        for (u64 i = 0; i < n; ++i) lower[i] = combine<Op>(lower[i], upper[i]);
      }
    }
    if constexpr (Op == Reduce::Sum && exists<In>(Reduce::Avg)) {
      for (u64 i = 0; divisor > 1 && i < n; ++i) stack[0][i] = mean(stack[0][i], divisor);
    }
    for (u64 i = 0; i < n; ++i) out[at + i] = narrow(stack[0][i]);
  }
}

template <class T, Reduce Op>
constexpr Reducer::Loops kLoops{fold<T, T, Op>, fold<T, typename Arithmetic<T>::Wide, Op>,
                                fold<typename Arithmetic<T>::Wide, T, Op>, sizeof(T)};

// Only a minimum and a maximum need a sign, and bitwise operations need no width either.
template <class T, Reduce Op>
Reducer::Loops loops_of() {
  if constexpr (!exists<T>(Op)) {
    return {};
  } else if constexpr (Op == Reduce::Avg) {
    return kLoops<T, Reduce::Sum>;
  } else if constexpr (Op >= Reduce::And) {
    return kLoops<u8, Op>;
  } else if constexpr (std::is_integral_v<T> && Op <= Reduce::Prod) {
    return kLoops<std::make_unsigned_t<T>, Op>;
  } else {
    return kLoops<T, Op>;
  }
}

template <class T>
Reducer::Loops loops_of(Reduce op) {
  constexpr Reducer::Loops (*kByOp[])() = {loops_of<T, Reduce::Sum>, loops_of<T, Reduce::Prod>,
                                           loops_of<T, Reduce::Min>, loops_of<T, Reduce::Max>,
                                           loops_of<T, Reduce::And>, loops_of<T, Reduce::Or>,
                                           loops_of<T, Reduce::Xor>, loops_of<T, Reduce::Avg>};
  return kByOp[int(op)]();
}

constexpr Reducer::Loops (*kByDataType[])(Reduce) = {loops_of<signed char>,
                                                     loops_of<short>,
                                                     loops_of<int>,
                                                     loops_of<i64>,
                                                     loops_of<u8>,
                                                     loops_of<u16>,
                                                     loops_of<u32>,
                                                     loops_of<u64>,
                                                     loops_of<Float16>,
                                                     loops_of<BFloat16>,
                                                     loops_of<float>,
                                                     loops_of<double>,
                                                     loops_of<Complex<float>>,
                                                     loops_of<Complex<double>>,
                                                     loops_of<long double>,
                                                     loops_of<Complex<long double>>};

}  // namespace

Reducer::Reducer(DataType data_type, Reduce op, int members)
    : data_type(data_type),
      op(op),
      loops_(kByDataType[int(data_type)](op)),
      divisor_(op == Reduce::Avg ? members : 1) {}

void Reducer::run(Loop loop, char* out, std::span<const FoldInput> inputs, u64 bytes, int divisor) const {
  if (inputs.empty()) return void(std::memset(out, 0, bytes));  // as rank 0 gets from an exclusive scan
  const DefaultFloatMode mode;
  loop(out, inputs, bytes >> std::countr_zero(loops_.element_bytes), divisor);
}

}  // namespace pyshmem::core
