// Convolution as a matrix product that finds its input through tables, so that no window is copied.
#pragma once

#include <cstdint>
#include <span>

namespace pyshmem::core {

// For each pixel p and filter f of group g, with F = g * filters + f,
//   y[places[p] + F * filter_step] = bias[F] + sum over t of x[origins[p] + offsets[t] + g * group_step] * w,
// where w is panels[g, f / width, t, f % width].
template <class T>
struct Convolution {
  T* y;
  const T *x, *panels, *bias;
  std::span<const int64_t> places, origins, offsets;
  int64_t groups, filters, filter_step, group_step;
  int64_t width;  // A panel's row is two vectors, which need not be the widest.

  void run(int max_threads) const;
};

}  // namespace pyshmem::core
