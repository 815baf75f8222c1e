#pragma GCC optimize("O3", "fp-contract=fast")

#include "csrc/ops/convolution.h"

#include <algorithm>
#include <thread>
#include <vector>

#include "csrc/ops/vectors.h"

namespace pyshmem::core {
namespace {

// A tile's sums take 12 of AVX2's 16 registers, which is enough to hide the latency of a multiply-add.
constexpr int64_t kTilePixels = 6;
// The tiles of a strip share each stretch of a panel while it is in the first-level cache.
constexpr int64_t kStripPixels = 32 * kTilePixels, kStretchTerms = 288;
// With fewer multiply-adds, starting a thread would cost more than it saves.
constexpr int64_t kMinThreadWork = 1 << 22;

constexpr int64_t count_of(int64_t all, int64_t each) { return (all + each - 1) / each; }

// A task is one strip of pixels and one panel of filters.
template <class T, int VectorBytes>
struct Tasks {
  using Vector [[gnu::vector_size(VectorBytes), gnu::aligned(sizeof(T))]] = T;
  static constexpr int64_t kWidth = 2 * VectorBytes / sizeof(T);

  template <int Vectors>
  [[gnu::always_inline]] static void add_tile(T (*sums)[kWidth], const T* const* pixels,
                                              const int64_t* offsets, const T* panel, int64_t terms) {
    Vector tile[kTilePixels][Vectors] = {};
    const Vector* weights = reinterpret_cast<const Vector*>(panel);
#pragma GCC unroll 4
    for (int64_t term = 0; term < terms; ++term, weights += 2) {
      for (int i = 0; i < kTilePixels; ++i) {
        for (int v = 0; v < Vectors; ++v) tile[i][v] += pixels[i][offsets[term]] * weights[v];
      }
    }
    for (int i = 0; i < kTilePixels; ++i) {
      for (int v = 0; v < Vectors; ++v) reinterpret_cast<Vector*>(sums[i])[v] += tile[i][v];
    }
  }

  [[gnu::always_inline]] static void run(const Convolution<T>& conv, int64_t task, int64_t end) {
    const int64_t terms = conv.offsets.size(), per_group = count_of(conv.filters, kWidth);
    for (; task < end; ++task) {
      const int64_t panel = task % (conv.groups * per_group), group = panel / per_group;
      const int64_t first = task / (conv.groups * per_group) * kStripPixels;
      const int64_t count = std::min<int64_t>(kStripPixels, conv.origins.size() - first);
      const int64_t filter = group * conv.filters + panel % per_group * kWidth;
      const int64_t filters = std::min(kWidth, (group + 1) * conv.filters - filter);

      const T* pixels[kStripPixels];  // The last one repeats, to fill its tile.
      alignas(VectorBytes) T sums[kStripPixels][kWidth], bias[kWidth] = {};
      std::copy_n(conv.bias + filter, filters, bias);
      for (int64_t i = 0; i < count_of(count, kTilePixels) * kTilePixels; ++i) {
        pixels[i] = conv.x + group * conv.group_step + conv.origins[first + std::min(i, count - 1)];
        __builtin_memcpy(sums[i], bias, sizeof bias);
      }
      for (int64_t term = 0; term < terms; term += kStretchTerms) {
        const T* const weights = conv.panels + (panel * terms + term) * kWidth;
        const int64_t now = std::min(kStretchTerms, terms - term);
        for (int64_t i = 0; i < count; i += kTilePixels) {
          if (filters > kWidth / 2)
            add_tile<2>(sums + i, pixels + i, &conv.offsets[term], weights, now);
          else
            add_tile<1>(sums + i, pixels + i, &conv.offsets[term], weights, now);
        }
      }

      T* const y = conv.y + filter * conv.filter_step;
      const int64_t* const places = &conv.places[first];
      if (conv.filter_step == 1 && filters == kWidth) {
        for (int64_t i = 0; i < count; ++i) __builtin_memcpy(y + places[i], sums[i], sizeof sums[i]);
      } else {
        for (int64_t f = 0, step = conv.filter_step; f < filters; ++f) {
          for (int64_t i = 0; i < count; ++i) y[f * step + places[i]] = sums[i][f];
        }
      }
    }
  }
};

}  // namespace

template <class T>
void Convolution<T>::run(int max_threads) const {
  const int64_t pixels = origins.size(), all_panels = groups * count_of(filters, width);
  const int64_t tasks = count_of(pixels, kStripPixels) * all_panels;
  const int64_t work = pixels * all_panels * width * offsets.size();
  const int64_t threads = std::clamp<int64_t>(std::min(work / kMinThreadWork, tasks), 1, max_threads);
  const auto run_share = [&](int64_t i) {
    with_vectors(width / 2 * sizeof(T), [&](auto bytes) {
      Tasks<T, bytes>::run(*this, tasks * i / threads, tasks * (i + 1) / threads);
    });
  };
  std::vector<std::jthread> others;
  for (int64_t i = 1; i < threads; ++i) others.emplace_back(run_share, i);
  run_share(0);
}

template struct Convolution<float>;
template struct Convolution<double>;

}  // namespace pyshmem::core
