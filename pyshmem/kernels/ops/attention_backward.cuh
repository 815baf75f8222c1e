// What attention's backward pass knows of its queries before it starts, and the kernel that finds that.
#pragma once

#include "ops/attention_mma.cuh"

struct Statistics {
  float lse;    // for powers of two
  float delta;  // the dot product of the result and its gradient
};

// Of a tile of queries: spans that hold every key that any of them sees, and spans of keys that all see.
struct Coverage {
  Spans any, all;
};

struct Problem {
  Inputs in;
  Batch<const Element> y, dy;
  Batch<const float> lse;
  Batch<float> dq, dk, dv;  // to which the gradients are added
  // These are padded to whole tiles of queries.
  Statistics* statistics;  // [entries, heads, queries]
  Spans* spans;
  Coverage* coverage;  // of each tile

  __device__ int query_tiles() const { return (in.queries + kTileQueries - 1) / kTileQueries; }
  __device__ Statistics* statistics_of(long entry, int head) const {
    return statistics + (entry * in.heads + head) * query_tiles() * kTileQueries;
  }
};

// One warp.
__device__ inline void describe_mask(const Problem& p, int tile) {
  Coverage own{{{kNoKey, 0}, {kNoKey, 0}}, {{0, kNoKey}, {0, kNoKey}}};
  const auto join = [](Span& any, Span& all, Span span) {
    if (span.stop) any = {min(any.start, span.start), max(any.stop, span.stop)};
    all = {max(all.start, span.start), min(all.stop, span.stop)};
  };
  for (int query = tile * kTileQueries + lane(); query < (tile + 1) * kTileQueries; query += 32) {
    const Spans spans = p.spans[query] = p.in.spans_of(min(query, p.in.queries - 1));
    join(own.any.a, own.all.a, spans.a);
    join(own.any.b, own.all.b, spans.b);
  }
  const auto hull = [](Span span) {
    return Span{__reduce_min_sync(~0u, span.start), __reduce_max_sync(~0u, span.stop)};
  };
  const auto common = [](Span span) {
    return Span{__reduce_max_sync(~0u, span.start), __reduce_min_sync(~0u, span.stop)};
  };
  own = {{hull(own.any.a), hull(own.any.b)}, {common(own.all.a), common(own.all.b)}};
  if (lane() == 0) p.coverage[tile] = own;
}

// A block takes a tile of queries of one head, and eight threads take a query.
extern "C" __global__ void __launch_bounds__(kThreads) prepare(const __grid_constant__ Problem p) {
  const int head = blockIdx.x % p.in.heads, entry = blockIdx.x / p.in.heads % p.in.entries;
  const int tile = blockIdx.x / p.in.heads / p.in.entries;
  if (head == 0 && entry == 0 && threadIdx.x < 32) describe_mask(p, tile);

  for (int row = threadIdx.x / 8; row < kTileQueries; row += kThreads / 8) {
    const int query = tile * kTileQueries + row;
    const bool exists = query < p.in.queries;
    float delta = 0;
    for (int column = threadIdx.x % 8 * 8; exists && column < kValueWidth; column += 64) {
      struct alignas(16) Chunk {
        Element at[8];
      };
      const Chunk y = *reinterpret_cast<const Chunk*>(p.y.at(entry, query, head) + column);
      const Chunk dy = *reinterpret_cast<const Chunk*>(p.dy.at(entry, query, head) + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) delta += float(y.at[i]) * float(dy.at[i]);
    }
    for (int other = 1; other < 8; other *= 2) delta += __shfl_xor_sync(~0u, delta, other);
    const float lse = exists ? *p.lse.at(entry, query, head) * kLog2E : 0;
    if (threadIdx.x % 8 == 0) p.statistics_of(entry, head)[query] = {lse, delta};
  }
}
