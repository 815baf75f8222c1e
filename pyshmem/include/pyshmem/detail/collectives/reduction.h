// The arithmetic of reductions, which gives the same bits on the CPU and the GPU.
#pragma once

#include <pyshmem/constants.h>
#include <pyshmem/detail/platform/platform.h>

// CUDA's own, which a kernel has included if it uses them.
struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;

namespace pyshmem::core {

// clang-format off
enum class DataType : u32 {
  Int8, Int16, Int32, Int64, Uint8, Uint16, Uint32, Uint64,
  Float16, BFloat16, Float32, Float64, Complex64, Complex128,
  LongDouble, LongComplex,  // on the CPU only
};
// clang-format on

PYSHMEM_FN constexpr bool is_integer(DataType type) { return type <= DataType::Uint64; }

// How many times as large as the elements their partial results are.
PYSHMEM_FN constexpr u32 widening(DataType type) {
  return type == DataType::Float16 || type == DataType::BFloat16 ? 2 : 1;
}

struct Float16 {
  u16 bits;
};

struct BFloat16 {
  u16 bits;
};

template <class Real>
struct Complex {
  Real re, im;
};

// The type in which a kernel's elements are reduced.
// clang-format off
template <class T> struct Reduced { using Type = T; };
template <> struct Reduced<__half> { using Type = Float16; };
template <> struct Reduced<__half2> { using Type = Float16; };
template <> struct Reduced<__nv_bfloat16> { using Type = BFloat16; };
template <> struct Reduced<__nv_bfloat162> { using Type = BFloat16; };
// clang-format on

// IEEE operations, each rounded by itself.
// clang-format off
template <class T> PYSHMEM_FN T plus(T a, T b) { return a + b; }
template <class T> PYSHMEM_FN T minus(T a, T b) { return a - b; }
template <class T> PYSHMEM_FN T times(T a, T b) { return a * b; }
template <class T> PYSHMEM_FN T divided(T a, T b) { return a / b; }
template <class T> PYSHMEM_FN bool is_less(T a, T b) { return a < b; }
// clang-format on

// A kernel's compiler would fuse these and, as CuPy calls it, flush subnormal numbers to zero.
#ifdef __CUDACC__
#define PYSHMEM_ROUNDED(name, instruction)                     \
  PYSHMEM_FN float name(float a, float b) {                    \
    asm(instruction ".rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); \
    return a;                                                  \
  }                                                            \
  PYSHMEM_FN double name(double a, double b) {                 \
    asm(instruction ".rn.f64 %0, %0, %1;" : "+d"(a) : "d"(b)); \
    return a;                                                  \
  }
PYSHMEM_ROUNDED(plus, "add")
PYSHMEM_ROUNDED(minus, "sub")
PYSHMEM_ROUNDED(times, "mul")
PYSHMEM_ROUNDED(divided, "div")
#undef PYSHMEM_ROUNDED

PYSHMEM_FN bool is_less(float a, float b) {
  u32 less;
  asm("set.lt.u32.f32 %0, %1, %2;" : "=r"(less) : "f"(a), "f"(b));
  return less;
}
#endif

// Processors differ in which NaN an operation gives, so every result has the one that GPUs make.
// clang-format off
template <class T> PYSHMEM_FN T canonical(T value) { return value; }
PYSHMEM_FN float canonical(float value) { return value != value ? bit_cast<float>(~0u >> 1) : value; }
PYSHMEM_FN double canonical(double value) { return value != value ? bit_cast<double>(~u64{0} >> 1) : value; }
// clang-format on

// A reduction widens its inputs, combines them in the order of tree.h, and narrows the result once.
template <class T>
struct Arithmetic {
  using Wide = T;
  static constexpr bool kInteger = T(0.5) == T(0), kOrdered = true;
  PYSHMEM_FN static T widen(T value) { return value; }
  PYSHMEM_FN static T narrow(T value) { return canonical(value); }
};

template <class Real>
struct Arithmetic<Complex<Real>> {
  using Wide = Complex<Real>;
  static constexpr bool kInteger = false, kOrdered = false;
  PYSHMEM_FN static Wide widen(Wide value) { return value; }
  PYSHMEM_FN static Wide narrow(Wide value) { return {canonical(value.re), canonical(value.im)}; }
};

template <>
struct Arithmetic<BFloat16> {
  using Wide = float;
  static constexpr bool kInteger = false, kOrdered = true;
  PYSHMEM_FN static float widen(BFloat16 value) { return bit_cast<float>(u32{value.bits} << 16); }
  PYSHMEM_FN static BFloat16 narrow(float value) {
    const u32 bits = bit_cast<u32>(value), to_even = 0x7fff + (bits >> 16 & 1);
    return {u16(value != value ? 0x7fff : (bits + to_even) >> 16)};
  }
};

// Without branches, so that loops over these vectorise on any processor.
template <>
struct Arithmetic<Float16> {
  using Wide = float;
  static constexpr bool kInteger = false, kOrdered = true;

  PYSHMEM_FN static float widen(Float16 value) {
    const u32 sign = u32{value.bits} >> 15 << 31, magnitude = value.bits & 0x7fff;
    const u32 subnormal = bit_cast<u32>(float(int(magnitude)) * 0x1p-24f);
    const u32 normal = (magnitude << 13) + (magnitude < 0x7c00 ? kRebias : 2 * kRebias);
    return bit_cast<float>(sign | (magnitude < 0x400 ? subnormal : normal));
  }

  PYSHMEM_FN static Float16 narrow(float value) {
    const u32 bits = bit_cast<u32>(value), magnitude = bits & 0x7fffffff;
    // Beside 0.5, a float's last bit is worth 2^-24, so the adder does the rounding.
    const u32 subnormal = bit_cast<u32>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<u32>(0.5f);
    const u32 normal = smaller((magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13, 0x7c00u);
    const u32 half = bits >> 31 << 15 | (magnitude < kRebias + (1 << 23) ? subnormal : normal);
    return {u16(magnitude > 0x7f800000 ? 0x7fff : half)};
  }

 private:
  static constexpr u32 kRebias = (127 - 15) << 23;
};

template <class T>
PYSHMEM_FN constexpr bool exists(Reduce op) {
  if (op == Reduce::Sum || op == Reduce::Prod) return true;
  if (op == Reduce::Avg) return !Arithmetic<T>::kInteger;
  return op == Reduce::Min || op == Reduce::Max ? Arithmetic<T>::kOrdered : Arithmetic<T>::kInteger;
}

// Integers wrap. As in NumPy, a NaN wins a minimum or a maximum. An average is a sum, and then a `mean`.
template <Reduce Op, class T>
PYSHMEM_FN T combine(T a, T b) {
  if constexpr (Op == Reduce::Min || Op == Reduce::Max) {
    return (b != b) | (Op == Reduce::Min ? is_less(b, a) : is_less(a, b)) ? b : a;
  } else if constexpr (!Arithmetic<T>::kInteger) {
    return Op == Reduce::Sum ? plus(a, b) : times(a, b);
  } else {
    const u64 x = a, y = b;
    return T(Op == Reduce::Sum    ? x + y
             : Op == Reduce::Prod ? x * y
             : Op == Reduce::And  ? x & y
             : Op == Reduce::Or   ? x | y
                                  : x ^ y);
  }
}

template <Reduce Op, class Real>
PYSHMEM_FN Complex<Real> combine(Complex<Real> a, Complex<Real> b) {
  if (Op == Reduce::Sum) return {plus(a.re, b.re), plus(a.im, b.im)};
  return {minus(times(a.re, b.re), times(a.im, b.im)), plus(times(a.re, b.im), times(a.im, b.re))};
}

// The same, for an operation that is known only as it runs.
template <class T>
PYSHMEM_FN T combine(Reduce op, T a, T b) {
  if (op == Reduce::Prod) return combine<Reduce::Prod>(a, b);
  if constexpr (exists<T>(Reduce::Min)) {
    if (op == Reduce::Min) return combine<Reduce::Min>(a, b);
    if (op == Reduce::Max) return combine<Reduce::Max>(a, b);
  }
  if constexpr (exists<T>(Reduce::And)) {
    if (op == Reduce::And) return combine<Reduce::And>(a, b);
    if (op == Reduce::Or) return combine<Reduce::Or>(a, b);
    if (op == Reduce::Xor) return combine<Reduce::Xor>(a, b);
  }
  return combine<Reduce::Sum>(a, b);
}

template <class T>
PYSHMEM_FN T mean(T sum, int count) {
  return divided(sum, T(count));
}

template <class Real>
PYSHMEM_FN Complex<Real> mean(Complex<Real> sum, int count) {
  return {mean(sum.re, count), mean(sum.im, count)};
}

}  // namespace pyshmem::core
