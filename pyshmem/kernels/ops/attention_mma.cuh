// What Ampere's kernel for attention shares with those for the backward pass.
#pragma once

#include "common/matrix.cuh"
#include "ops/softmax.cuh"

constexpr int kWidth = WIDTH, kValueWidth = VALUE_WIDTH;
constexpr int kTileQueries = TILE_QUERIES, kTileKeys = TILE_KEYS, kThreads = 32 * WARPS;
constexpr float kLog2E = 1.44269504f;

// What becomes of a product of a query and a key, before a positive scale makes it a score.
enum class Scoring { Plain, Negated, Capped };
constexpr Scoring kScoring = Scoring::SCORING;

// As ops/_attention/launch.py packs them.
struct Inputs {
  Mask mask;
  Batch<const Element> q, k, v;
  Grouping grouping;
  int entries, queries, keys, heads, key_heads;
  float scale, scale_to_cap;

  __device__ Spans spans_of(int query) const { return mask.spans_of(query, keys); }

  __device__ float unscaled_score(float product) const {
    if constexpr (kScoring == Scoring::Capped)
      asm("tanh.approx.f32 %0, %1;" : "=f"(product) : "f"(product * scale_to_cap));
    return kScoring == Scoring::Negated ? -product : product;
  }
};

// Starts the block's copies of consecutive tokens of one head. Those past the last get zeros.
template <class M>
__device__ inline void fetch_tokens(M& tile, const Element* first, long stride, int count) {
  tile.template fetch<kThreads>([&](int row) { return first + row * stride; },
                                [&](int row) { return row < count; });
}
