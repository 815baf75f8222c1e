// The instructions of Ampere and later that feed and run the tensor cores, for 16-bit elements.
#pragma once

#include "common/element.cuh"

template <class T>
constexpr bool kIsHalf = false;
template <>
constexpr bool kIsHalf<Half> = true;

constexpr unsigned kExponents = kIsHalf<Element> ? 0x7c007c00 : 0x7f807f80;  // of a pair of elements

__device__ inline uint4 finite_or_zero(uint4 elements) {
  const auto clean = [](unsigned pair) { return pair & ~__vcmpeq2(pair & kExponents, kExponents); };
  return {clean(elements.x), clean(elements.y), clean(elements.z), clean(elements.w)};
}

enum class Cache { L1, L2 };  // the nearest one that keeps what is copied

// Starts a copy of 16 bytes to shared memory. Unless `valid`, it writes zeros and reads nothing.
template <Cache kCache = Cache::L2>
__device__ inline void start_copy(void* target, const void* source, bool valid = true) {
  const unsigned to = __cvta_generic_to_shared(target), bytes = valid ? 16 : 0;
  if constexpr (kCache == Cache::L1) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(source), "r"(bytes));
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(source), "r"(bytes));
  }
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits for this thread's committed groups of copies, except the latest `kPending`.
template <int kPending = 0>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads four 8 x 8 matrices from shared memory. Each lane names one of their rows.
__device__ inline void load_matrices(unsigned (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(unsigned(__cvta_generic_to_shared(row))));
}

__device__ inline void load_transposed(unsigned (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(unsigned(__cvta_generic_to_shared(row))));
}

// Adds the product of a 16 x 16 and a 16 x 8 matrix to four sums in each lane.
__device__ inline void mma(float* sums, const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsHalf<Element>) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
#undef MMA
}

// Rounds two floats to adjacent elements.
__device__ inline unsigned pack(float low, float high) {
  unsigned pair;
  if constexpr (kIsHalf<Element>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}
