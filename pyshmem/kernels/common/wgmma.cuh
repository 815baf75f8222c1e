// Hopper's asynchronous matrix products. A warpgroup multiplies 64 x 16 elements of 16 bits by 16 x N, into
// float accumulators of which each thread has N / 2.
#pragma once

#include "common/mma.cuh"

// PTX's name for the element type.
#define TYPE_Half "f16"
#define TYPE_BFloat16 "bf16"
#define JOIN(a, b) a##b
#define EXPAND_AND_JOIN(a, b) JOIN(a, b)
#define TYPE EXPAND_AND_JOIN(TYPE_, ELEMENT)

// Tells the compiler that a warp agrees on `value`, so that descriptors stay in uniform registers.
__device__ inline int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// A matrix in shared memory, laid out as a Tile of tma.cuh.
class Operand {
 public:
  __device__ explicit Operand(unsigned address) : sixteenths_(address / 16) {}

  // The descriptor of the part that starts `offset` bytes in. Only a product that reads across panels uses
  // their size.
  __device__ unsigned long at(unsigned offset, unsigned panel_bytes = 16) const {
    constexpr unsigned long kSwizzle128 = 1, kEightRows = 1024;
    return kSwizzle128 << 62 | kEightRows / 16 << 32 | (sixteenths_ + offset / 16 + (panel_bytes / 16 << 16));
  }

 private:
  unsigned sixteenths_;
};

// Keeps the compiler from moving uses of the registers across this point.
template <int kCount>
__device__ inline void fence_registers(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

__device__ inline void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for the product into `d`, after which kLater more were committed.
template <int kLater, int kCount>
__device__ inline void await_product(float (&d)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  fence_registers(d);
}

// An instruction names each of its accumulators, so these list them for every N in use.
#define NAMES_48                                                                                         \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, " \
  "%22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_128                                                                           \
  NAMES_80                                                                                  \
  ", %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, " \
  "%57, %58, %59, %60, %61, %62, %63"
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define VALUES_48 FOUR(0), FOUR(4), FOUR(8), FOUR(12), FOUR(16), FOUR(20)
#define VALUES_64 VALUES_48, FOUR(24), FOUR(28)
#define VALUES_80 VALUES_64, FOUR(32), FOUR(36)
#define VALUES_128 VALUES_80, FOUR(40), FOUR(44), FOUR(48), FOUR(52), FOUR(56), FOUR(60)
#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" NAMES_##N "}, "

// d = kSign * a * transpose(b), plus d if `add`. Both are descriptors.
#define DEFINE_MULTIPLY_TRANSPOSED(N, A, B, ADD, SIGN)                                                       \
  template <int kSign>                                                                                       \
  __device__ inline void multiply_transposed(float (&d)[N / 2], unsigned long a, unsigned long b, int add) { \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " ADD ", 0; " WGMMA(N) A ", " B ", add, " SIGN          \
                                                                              ", 1, 0, 0; }"                 \
                 : VALUES_##N                                                                                \
                 : "l"(a), "l"(b), "r"(add), "n"(kSign));                                                    \
  }
DEFINE_MULTIPLY_TRANSPOSED(48, "%24", "%25", "%26", "%27")
DEFINE_MULTIPLY_TRANSPOSED(64, "%32", "%33", "%34", "%35")
DEFINE_MULTIPLY_TRANSPOSED(80, "%40", "%41", "%42", "%43")
DEFINE_MULTIPLY_TRANSPOSED(128, "%64", "%65", "%66", "%67")

// d = transpose(a) * b, plus d if `add`.
__device__ inline void multiply_columns(float (&d)[32], unsigned long a, unsigned long b, int add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0; " WGMMA(64) "%32, %33, add, 1, 1, 1, 1; }"
               : VALUES_64
               : "l"(a), "l"(b), "r"(add));
}

// d += a * b, where a is 8 accumulators of an earlier product, packed in pairs.
#define DEFINE_MULTIPLY_ADD(N, OPERANDS)                                                            \
  __device__ inline void multiply_add(float (&d)[N / 2], const unsigned (&a)[4], unsigned long b) { \
    asm volatile(WGMMA(N) OPERANDS ", 1, 1, 1, 1;"                                                  \
                 : VALUES_##N                                                                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                             \
  }
DEFINE_MULTIPLY_ADD(64, "{%32, %33, %34, %35}, %36")
DEFINE_MULTIPLY_ADD(128, "{%64, %65, %66, %67}, %68")
