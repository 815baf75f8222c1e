// An online softmax over scores that lie in the tensor cores' sums. A thread holds parts of two rows, 8
// apart, and shares them with the three other lanes of its quad: its value i is in row i / 2 % 2, and in
// column i / 4 * 8 + lane % 4 * 2 + i % 2.
#pragma once

#include "ops/attention.cuh"

__device__ constexpr int row_of(int i) { return i / 2 % 2; }

__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A bit for each of this thread's columns that lies before `column`.
template <int kColumns>
__device__ inline unsigned long columns_before(int column) {
  static_assert(kColumns < 256);
  column = min(max(column, 0), kColumns);
  const int in_last_eight = min(max(column % 8 - int(threadIdx.x % 4 * 2), 0), 2);
  return (1ul << (column / 8 * 2 + in_last_eight)) - 1;
}

// Sets to minus infinity the scores of keys outside the rows' spans.
template <int kCount>
__device__ inline void mask_scores(float (&scores)[kCount], const Spans* first_row, int first_key) {
  const auto before = [&](int key) { return columns_before<2 * kCount>(key - first_key); };
  unsigned long visible[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Spans spans = first_row[8 * row];
    visible[row] =
        (before(spans.a.stop) ^ before(spans.a.start)) | (before(spans.b.stop) ^ before(spans.b.start));
  }
  // In this order, one instruction turns several bits into predicates.
#pragma unroll
  for (int row = 0; row < 2; ++row) {
#pragma unroll
    for (int bit = 0; bit < kCount / 2; ++bit) {
      const unsigned word = visible[row] >> bit / 32 * 32;
      if (!(word & 1u << bit % 32)) scores[bit / 2 * 4 + row * 2 + bit % 2] = __uint_as_float(0xff800000);
    }
  }
}

// Works in powers of two: a key's weight is 2^(scale * (score - base)), with a positive scale.
class Softmax {
 public:
  // Turns scores into weights.
  template <int kCount>
  __device__ void exponentiate(float (&scores)[kCount], float scale) {
    float row_max[2][2] = {{scores[0], scores[1]}, {scores[2], scores[3]}};
#pragma unroll
    for (int i = 4; i < kCount; ++i) row_max[row_of(i)][i % 2] = fmaxf(row_max[row_of(i)][i % 2], scores[i]);
    const float top[2] = {fmaxf(row_max[0][0], row_max[0][1]), fmaxf(row_max[1][0], row_max[1][1])};

    // Even with a scale of nearly zero, a row's first key must move its base.
    const float rise = fmaxf(top[0] - base_[0], top[1] - base_[1]) * fmaxf(scale, 0x1p-120f);
    shifted_ = __any_sync(~0u, rise > kSlack) || large_;
    if (shifted_) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float base = fmaxf(base_[row], top[row]);
        base = fmaxf(base, __shfl_xor_sync(~0u, base, 1));
        base = fmaxf(base, __shfl_xor_sync(~0u, base, 2));
        decay_[row] = power_of_two((base_[row] - base) * scale);
        total_[row] *= decay_[row];
        base_[row] = base;
        shift_[row] = base == kLowest ? 0 : base * scale;
      }
      large_ = __any_sync(~0u, fmaxf(fabsf(shift_[0]), fabsf(shift_[1])) > kLargestShift);
      if (large_) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) scores[i] -= base_[row_of(i)];
        shift_[0] = shift_[1] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = power_of_two(fmaf(scores[i], scale, -shift_[row_of(i)]));
      total_[row_of(i)] += scores[i];
    }
  }

  // Brings sums of earlier weights to the base of the last call of `exponentiate`.
  template <int kCount>
  __device__ void rescale(float (&sums)[kCount]) const {
    if (!shifted_) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= decay_[row_of(i)];
  }

  __device__ float total(int row) const {
    const float half = total_[row] + __shfl_xor_sync(~0u, total_[row], 1);
    return half + __shfl_xor_sync(~0u, half, 2);
  }

  // In natural logarithms, the score whose weight is one.
  __device__ float peak(int row, float scale) const { return base_[row] * (scale * kLn2); }

  __device__ float log_sum_exp(int row, float total, float scale) const {
    return peak(row, scale) + __log2f(total) * kLn2;
  }

 private:
  // The base follows the maximum only when a weight would pass 2^kSlack, which float16 holds with ease. So
  // most tiles need no shuffles, and leave the sums alone.
  static constexpr float kSlack = 8;
  // One instruction scales a score and shifts it, but the shift's rounding error then lands in the exponent.
  // Past this, the base is subtracted first.
  static constexpr float kLargestShift = 1024;
  static constexpr float kLowest = -3.40282347e38f, kLn2 = 0.69314718f;

  float base_[2] = {kLowest, kLowest};  // finite, so that a row with no key yet does not compute inf - inf
  float total_[2] = {};                 // of this thread's columns
  float shift_[2] = {}, decay_[2];
  bool shifted_, large_ = false;
};
