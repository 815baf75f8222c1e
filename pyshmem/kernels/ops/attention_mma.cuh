// What the two passes of attention on Ampere's tensor cores share. ops/_attention/mma.py packs these structs.
#pragma once

#include "common/matrix.cuh"
#include "ops/softmax.cuh"

constexpr int kWidth = WIDTH, kValueWidth = VALUE_WIDTH;
constexpr int kTileQueries = TILE_QUERIES, kTileKeys = TILE_KEYS, kThreads = 32 * WARPS;
constexpr float kLog2E = 1.44269504f;

// What becomes of a product of a query and a key, before a positive scale makes it a score.
enum class Scoring { Plain, Negated, Capped };
constexpr Scoring kScoring = Scoring::SCORING;

// Says which keys each query sees, so that the host plans nothing for a plain or a causal mask.
struct Mask {
  Spans all;           // of every query, if there is no table
  const Spans* table;  // of each query
  int first_key;       // its position in those spans
  int causal_stop;     // Query i sees no key from i + causal_stop on.
};

struct Inputs {
  Mask mask;
  Batch<const Element> q, k, v;
  Grouping grouping;
  int entries, queries, keys, heads, key_heads;
  float scale, scale_to_cap;

  __device__ Spans spans_of(int query) const {
    const Spans given = mask.table ? mask.table[query] : mask.all;
    const int stop = min(long{query} + mask.causal_stop, long{keys});
    const auto clipped = [&](Span span) {
      span = {max(span.start - mask.first_key, 0), min(span.stop - mask.first_key, stop)};
      return span.start < span.stop ? span : Span{};
    };
    return {clipped(given.a), clipped(given.b)};
  }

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
