#pragma GCC optimize("O3", "no-trapping-math", "fp-contract=off")

#include "weighted_rows.h"

#include "csrc/common/clones.h"

namespace pyshmem::core {
namespace {

constexpr u64 kTileBytes = 128, kPrefetchBytes = 1024;

// With a constant count, the sums stay in registers.
template <class T, u64 Count>
[[gnu::always_inline]] inline void sum_tile(T* target, std::span<const WeightedRow> rows, u64 at) {
  using Wide = typename Arithmetic<T>::Wide;
  Wide sums[Count] = {};
  for (const WeightedRow& row : rows) {
    const T* const values = reinterpret_cast<const T*>(row.data) + at;
    const Wide weight = row.weight;
    // The processor's own prefetcher stops at each page.
    for (u64 line = 0; line < Count * sizeof(T); line += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(values) + kPrefetchBytes + line);
    for (u64 i = 0; i < Count; ++i) sums[i] += weight * Arithmetic<T>::widen(values[i]);
  }
  for (u64 i = 0; i < Count; ++i) target[at + i] = Arithmetic<T>::narrow(sums[i]);
}

template <class T>
PYSHMEM_CLONED void sum_of(T* target, std::span<const WeightedRow> rows, u64 count) {
  constexpr u64 kTile = kTileBytes / sizeof(T), kShortTile = kTile / 4;
  u64 at = 0;
  for (; at + kTile <= count; at += kTile) sum_tile<T, kTile>(target, rows, at);
  for (; at + kShortTile <= count; at += kShortTile) sum_tile<T, kShortTile>(target, rows, at);
  for (; at < count; ++at) sum_tile<T, 1>(target, rows, at);
}

template <class T>
PYSHMEM_CLONED double dot_of(const T* one, const T* other, u64 count) {
  constexpr u64 kLanes = 32;
  const auto product = [&](u64 i) { return Arithmetic<T>::widen(one[i]) * Arithmetic<T>::widen(other[i]); };
  typename Arithmetic<T>::Wide sums[kLanes] = {};
  u64 at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    for (u64 i = 0; i < kLanes; ++i) sums[i] += product(at + i);
  }
  double total = 0;
  for (; at < count; ++at) total += product(at);
  for (const double sum : sums) total += sum;
  return total;
}

template <class F>
auto with_float(DataType type, F f) {
  if (type == DataType::Float16) return f(Float16{});
  if (type == DataType::BFloat16) return f(BFloat16{});
  return type == DataType::Float32 ? f(float{}) : f(double{});
}

}  // namespace

void weighted_sum(DataType type, char* target, std::span<const WeightedRow> rows, u64 bytes) {
  with_float(type, [&]<class T>(T) { sum_of(reinterpret_cast<T*>(target), rows, bytes / sizeof(T)); });
}

double dot(DataType type, const char* one, const char* other, u64 bytes) {
  return with_float(type, [&]<class T>(T) {
    return dot_of(reinterpret_cast<const T*>(one), reinterpret_cast<const T*>(other), bytes / sizeof(T));
  });
}

}  // namespace pyshmem::core
