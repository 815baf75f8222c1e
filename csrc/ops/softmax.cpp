#pragma GCC optimize("O3", "no-trapping-math", "fp-contract=fast")

#include "csrc/ops/softmax.h"

#include "csrc/ops/vectors.h"

namespace pyshmem::core {
namespace {

constexpr int64_t kLanes = 32;

// These take no positive number. Shortly before they would underflow they give zero, since subnormal numbers
// would slow the product with the values many times over.
[[gnu::always_inline]] inline double weight_of(double x) { return x < -700 ? 0 : __builtin_exp(x); }

// The compiler can vectorise this, unlike the C library's. It is within two units in the last place.
[[gnu::always_inline]] inline float weight_of(float x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // The sum's low bits are then a biased exponent.
  const float rounded = x * 1.44269504f + kRounder, power = rounded - kRounder;
  const float r = x - power * 0.693359375f + power * 2.12194440e-4f;  // ln 2, in two parts
  const float high = ((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24;
  const float series = (((high * r + 1.f / 6) * r + 0.5f) * r + 1) * r + 1;
  const float weight = series * __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, rounded) << 23);
  return x < -80 ? 0 : weight;
}

// Combines the lanes by halves, so that few steps wait for one another.
template <int64_t Count = kLanes, class T, class Combine>
T reduced(T* lanes, Combine combine) {
  for (int64_t i = 0; i < Count / 2; ++i) lanes[i] = combine(lanes[i], lanes[Count / 2 + i]);
  if constexpr (Count > 2) return reduced<Count / 2>(lanes, combine);
  return lanes[0];
}

// A NaN passes by the peak, but reaches the total.
template <class T>
T update(T* __restrict scores, int64_t count, T& peak, T& total) {
  const int64_t most = count / kLanes * kLanes;
  const auto higher = [](T top, T score) { return score > top ? score : top; };
  T tops[kLanes], totals[kLanes];
  for (int64_t i = 0; i < kLanes; ++i) tops[i] = peak, totals[i] = 0;
  for (int64_t at = 0; at < most; at += kLanes) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < kLanes; ++i) tops[i] = higher(tops[i], scores[at + i]);
  }
  T top = reduced(tops, higher);
  for (int64_t at = most; at < count; ++at) top = higher(top, scores[at]);

  const T decay = weight_of(peak - top);
#pragma GCC unroll 4
  for (int64_t at = 0; at < count; ++at) scores[at] = weight_of(scores[at] - top);
  for (int64_t at = 0; at < most; at += kLanes) {
    for (int64_t i = 0; i < kLanes; ++i) totals[i] += scores[at + i];
  }
  for (int64_t at = most; at < count; ++at) totals[at - most] += scores[at];
  peak = top, total = total * decay + reduced(totals, [](T a, T b) { return a + b; });
  return decay;
}

}  // namespace

float exponentiate(float* scores, int64_t count, float& peak, float& total) {
  return with_vectors(vector_bytes(), [&](auto) { return update(scores, count, peak, total); });
}

double exponentiate(double* scores, int64_t count, double& peak, double& total) {
  return with_vectors(vector_bytes(), [&](auto) { return update(scores, count, peak, total); });
}

}  // namespace pyshmem::core
