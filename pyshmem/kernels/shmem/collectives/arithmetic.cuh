// The arithmetic of reduction.h, on packs. Sums of the types that models train in are inline, and all other
// reductions share one set of functions, so that each algorithm is compiled only a few times.
#pragma once

#include "shmem/collectives/packs.cuh"

namespace pyshmem::core {

// A pack's partial results. Only 16-bit floats need `high`.
struct WidePack {
  Pack low, high;
};

template <class T, class F>
PYSHMEM_FN Pack each_element(Pack a, Pack b, F f) {
  T left[kPackBytes / sizeof(T)], right[kPackBytes / sizeof(T)];
  memcpy(left, &a, sizeof a);
  memcpy(right, &b, sizeof b);
  PYSHMEM_UNROLL
  for (u32 i = 0; i < kPackBytes / sizeof(T); ++i) left[i] = f(left[i], right[i]);
  return bit_cast<Pack>(left);
}

// Two 16-bit floats to and from two float32, all as their bits.
PYSHMEM_FN uint2 widen_pair(BFloat16, u32 pair) { return {pair << 16, pair & 0xffff0000}; }

PYSHMEM_FN uint2 widen_pair(Float16, u32 pair) {
  uint2 wide;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=r"(wide.x), "=r"(wide.y)
      : "r"(pair));
  return wide;
}

template <class T>
PYSHMEM_FN u32 narrow_pair(T, u32 low, u32 high) {
  return u32{Arithmetic<T>::narrow(bit_cast<float>(high)).bits} << 16 |
         Arithmetic<T>::narrow(bit_cast<float>(low)).bits;
}

#if __CUDA_ARCH__ >= 800
PYSHMEM_FN u32 narrow_pair(BFloat16, u32 low, u32 high) {
  asm("cvt.rn.bf16x2.f32 %0, %1, %0;" : "+r"(low) : "r"(high));
  return low;
}

PYSHMEM_FN u32 narrow_pair(Float16, u32 low, u32 high) {
  asm("cvt.rn.f16x2.f32 %0, %1, %0;" : "+r"(low) : "r"(high));
  return low;
}
#endif

template <class T>
PYSHMEM_FN WidePack widen_halves(Pack pack) {
  const uint2 a = widen_pair(T{}, pack.x), b = widen_pair(T{}, pack.y), c = widen_pair(T{}, pack.z),
              d = widen_pair(T{}, pack.w);
  return {{a.x, a.y, b.x, b.y}, {c.x, c.y, d.x, d.y}};
}

template <class T>
PYSHMEM_FN Pack narrow_halves(Pack low, Pack high) {
  return {narrow_pair(T{}, low.x, low.y), narrow_pair(T{}, low.z, low.w), narrow_pair(T{}, high.x, high.y),
          narrow_pair(T{}, high.z, high.w)};
}

// A sum, or an average over a power of two, where multiplying gives the same bits as dividing.
template <class T>
struct InlineSum {
  float scale;

  PYSHMEM_FN WidePack widen(Pack pack) const {
    if constexpr (sizeof(T) == 2) {
      return widen_halves<T>(pack);
    } else {
      return {pack, {}};
    }
  }

  PYSHMEM_FN WidePack combine(WidePack a, WidePack b) const {
    const auto add = [](float x, float y) { return plus(x, y); };
    return {each_element<float>(a.low, b.low, add), each_element<float>(a.high, b.high, add)};
  }

  // The multiplication also makes any NaN the canonical one.
  PYSHMEM_FN Pack narrow(WidePack sums) const {
    const auto scaled = [&](Pack pack) {
      return each_element<float>(pack, pack, [&](float x, float) { return times(x, scale); });
    };
    if constexpr (sizeof(T) == 2) {
      return narrow_halves<T>(scaled(sums.low), scaled(sums.high));
    } else {
      return scaled(sums.low);
    }
  }
};

template <class T>
PYSHMEM_FN Pack combine_as(Reduce op, Pack a, Pack b) {
  return each_element<T>(a, b, [=](T x, T y) { return combine(op, x, y); });
}

// 16-bit floats have been widened.
PYSHMEM_COLD Pack combine_packs(DataType type, Reduce op, Pack a, Pack b) {
  // clang-format off
  switch (type) {
    case DataType::Int8: return combine_as<signed char>(op, a, b);
    case DataType::Int16: return combine_as<short>(op, a, b);
    case DataType::Int32: return combine_as<int>(op, a, b);
    case DataType::Int64: return combine_as<i64>(op, a, b);
    case DataType::Uint8: return combine_as<u8>(op, a, b);
    case DataType::Uint16: return combine_as<u16>(op, a, b);
    case DataType::Uint32: return combine_as<u32>(op, a, b);
    case DataType::Uint64: return combine_as<u64>(op, a, b);
    case DataType::Float64: return combine_as<double>(op, a, b);
    case DataType::Complex64: return combine_as<Complex<float>>(op, a, b);
    case DataType::Complex128: return combine_as<Complex<double>>(op, a, b);
    default: return combine_as<float>(op, a, b);
  }
  // clang-format on
}

template <class Real>
PYSHMEM_FN Pack finish_as(Pack pack, int divisor) {
  return each_element<Real>(pack, pack,
                            [=](Real x, Real) { return canonical(divisor > 1 ? mean(x, divisor) : x); });
}

PYSHMEM_COLD Pack finish_pack(DataType type, int divisor, WidePack sums) {
  if (is_integer(type)) return sums.low;
  if (type == DataType::Float64 || type == DataType::Complex128) return finish_as<double>(sums.low, divisor);
  const Pack low = finish_as<float>(sums.low, divisor);
  if (widening(type) == 1) return low;
  const Pack high = finish_as<float>(sums.high, divisor);
  return type == DataType::Float16 ? narrow_halves<Float16>(low, high) : narrow_halves<BFloat16>(low, high);
}

struct AnyReduction {
  DataType type;
  Reduce op;
  int divisor;

  PYSHMEM_FN explicit AnyReduction(const CollectiveLaunch& args)
      : type(args.data_type), op(args.op), divisor(op == Reduce::Avg ? args.team.members.size : 1) {}

  PYSHMEM_FN WidePack widen(Pack pack) const {
    if (widening(type) == 1) return {pack, {}};
    return type == DataType::Float16 ? widen_halves<Float16>(pack) : widen_halves<BFloat16>(pack);
  }

  PYSHMEM_FN WidePack combine(WidePack a, WidePack b) const {
    return {combine_packs(type, op, a.low, b.low),
            widening(type) == 1 ? Pack{} : combine_packs(type, op, a.high, b.high)};
  }

  PYSHMEM_FN Pack narrow(WidePack sums) const { return finish_pack(type, divisor, sums); }
};

// Calls `f` with the quickest arithmetic that does the same as `any`.
template <class F>
PYSHMEM_FN void with_arithmetic(const AnyReduction& any, F f) {
  const bool sums = any.op == Reduce::Sum || (any.op == Reduce::Avg && count_ones(any.divisor) == 1);
  const float scale = bit_cast<float>((127 - count_ones(any.divisor - 1)) << 23);
  if (sums && any.type == DataType::Float32) return f(InlineSum<float>{scale});
  if (sums && any.type == DataType::BFloat16) return f(InlineSum<BFloat16>{scale});
  if (sums && any.type == DataType::Float16) return f(InlineSum<Float16>{scale});
  f(any);
}

// The subtree of `Size` ranks from `First` on, of which those below `count` exist.
template <int First, int Size, class PackArithmetic, int N>
PYSHMEM_FN WidePack fold_subtree(const PackArithmetic& arithmetic, const Pack (&packs)[N], int count) {
  if constexpr (Size == 1) {
    return arithmetic.widen(packs[First]);
  } else {
    const WidePack lower = fold_subtree<First, Size / 2>(arithmetic, packs, count);
    if (First + Size / 2 >= count) return lower;
    return arithmetic.combine(lower, fold_subtree<First + Size / 2, Size / 2>(arithmetic, packs, count));
  }
}

// Folds the first `count` packs, in the order of tree.h. None gives zeros.
template <class PackArithmetic, int N>
PYSHMEM_FN Pack fold_packs(const PackArithmetic& arithmetic, const Pack (&packs)[N], int count) {
  return count ? arithmetic.narrow(fold_subtree<0, N>(arithmetic, packs, count)) : Pack{};
}

}  // namespace pyshmem::core
