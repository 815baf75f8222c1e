// The element types of the arithmetic kernels.
#pragma once

// 16-bit floats are only stored, never computed in, so they need none of the toolkit's headers.
struct Half {
  unsigned short bits;

  Half() = default;
  __device__ explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct BFloat16 {
  unsigned short bits;

  BFloat16() = default;
  // Rounds to nearest even by hand: GPUs before Ampere have no instruction for it.
  __device__ explicit BFloat16(float value) {
    const unsigned word = __float_as_uint(value);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  __device__ operator float() const { return __uint_as_float(unsigned{bits} << 16); }
};

#ifndef ELEMENT
#define ELEMENT float
#endif

using Element = ELEMENT;
using Real = decltype(Element(0.0f) + 0.0f);  // what sums are kept in: double for double, else float
