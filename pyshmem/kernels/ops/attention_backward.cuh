// What the two kernels for attention's backward pass share, and the kernels that run before and after them.
//
// A block holds a tile of keys of one head, and takes it past the tiles of queries that see it. Scores are
// transposed, so each warp has a strip of keys and keeps their gradients in registers. Those of the queries
// are summed atomically, in scratch memory that is laid out as the tensor cores' sums are.
#pragma once

#include "ops/attention_mma.cuh"

constexpr int kSumColumns = round_up(kWidth, 64);
constexpr int kGroupTiles = 32;  // of queries

// Of two adjacent queries, which the same lanes need.
struct alignas(16) Statistics {
  float lse[2];    // for powers of two
  float delta[2];  // the dot product of the result and its gradient
};

// Of some queries: spans that hold every key that any of them sees, and spans of keys that all see.
struct Coverage {
  Spans any, all;
};

// As ops/_attention/backward.py packs it.
struct Problem {
  Inputs in;
  Batch<const Element> y, dy;
  Batch<const float> lse;
  Batch<Element> dq, dk, dv;
  // The rest is scratch memory, for whole tiles of queries.
  float* sums;             // [entries, heads, strips, a lane's values, lanes]
  Statistics* statistics;  // [entries, heads, pairs of queries]
  Spans* spans;
  Coverage *of_tiles, *of_groups;
  // Heads of keys whose blocks run together. With few, they share queries in L2. The last section has more,
  // so that its longest blocks start early.
  int section_heads, last_section_heads;

  __device__ int query_tiles() const { return (in.queries + kTileQueries - 1) / kTileQueries; }
  __device__ long row(long entry, int query, int head) const {
    return (entry * in.heads + head) * query_tiles() * kTileQueries + query;
  }
  // Of the strip that starts at `row`. A lane's value i is at 32 * i + lane from there.
  __device__ float* sums_at(long row, int column) const {
    return sums + row * kSumColumns + column * kStripRows;
  }

  // The constant factor in a score's derivative, which is applied after the rounding to 16 bits.
  __device__ float score_slope() const {
    return in.scale * (kScoring == Scoring::Capped ? in.scale_to_cap : kScoring == Scoring::Negated ? -1 : 1);
  }
};
static_assert(sizeof(Problem) == 416);

// A block's keys. Within a section the first ones go first, since a causal mask gives them the most to do.
struct KeyTile {
  int entry, head, first_key;

  __device__ explicit KeyTile(const Problem& p) {
    const unsigned tiles = (p.in.keys + kTileKeys - 1) / kTileKeys;
    const unsigned nth = blockIdx.x / tiles, last = p.in.entries * p.in.key_heads - p.last_section_heads;
    const unsigned first = nth < last ? nth / p.section_heads * p.section_heads : last;
    const unsigned heads = nth < last ? min(last - first, p.section_heads) : p.last_section_heads;
    const unsigned index = blockIdx.x - first * tiles, own = first + index % heads;
    entry = own / p.in.key_heads, head = own % p.in.key_heads, first_key = index / heads * kTileKeys;
  }
};

// Walks the tiles of queries that see any of the block's keys, and each one's heads. It starts from the last,
// so that under a causal mask all blocks read the same ones at once. A warp finds them by itself.
class QueryTiles {
 public:
  __device__ QueryTiles(const Problem& p, const KeyTile& keys)
      : p_(p),
        first_key_(keys.first_key),
        first_head_(keys.head * p.in.grouping.size),
        head_(first_head_),
        first_group_((p.query_tiles() + kGroupTiles - 1) / kGroupTiles) {
    seek();
  }

  __device__ bool done() const { return !tiles_; }
  __device__ int first_query() const { return (first_tile_ + last_bit(tiles_)) * kTileQueries; }
  __device__ int head() const { return head_; }
  __device__ bool needs_masking() const { return !(unmasked_ >> last_bit(tiles_) & 1); }

  __device__ void advance() {
    if (++head_ < first_head_ + p_.in.grouping.size) return;
    head_ = first_head_;
    tiles_ ^= 1u << last_bit(tiles_);
    seek();
  }

 private:
  __device__ static int last_bit(unsigned bits) { return 31 - __clz(bits); }

  __device__ bool meets(Spans spans) const {
    const auto one = [&](Span span) { return span.start < first_key_ + kTileKeys && first_key_ < span.stop; };
    return one(spans.a) || one(spans.b);
  }

  __device__ void seek() {
    while (!tiles_) {
      while (!groups_ && first_group_ > 0) {
        first_group_ -= 32;
        const int group = first_group_ + lane();
        groups_ = __ballot_sync(~0u, group >= 0 && meets(p_.of_groups[group].any));
      }
      if (!groups_) return;
      first_tile_ = (first_group_ + last_bit(groups_)) * kGroupTiles;
      groups_ ^= 1u << last_bit(groups_);
      const int tile = first_tile_ + lane();
      const Coverage coverage = tile < p_.query_tiles() ? p_.of_tiles[tile] : Coverage{};
      tiles_ = __ballot_sync(~0u, meets(coverage.any));
      unmasked_ = __ballot_sync(~0u, coverage.all.next_hidden(first_key_) >= first_key_ + kTileKeys);
    }
  }

  const Problem& p_;
  const int first_key_, first_head_;
  int head_, first_group_, first_tile_;
  unsigned groups_ = 0, tiles_ = 0, unmasked_ = 0;  // a bit for each of the 32 from the first
};

// A query's weight for a key, and what multiplies the weight's gradient to give that of their product.
struct Weight {
  float value, slope;

  __device__ Weight(const Inputs& in, float product, float lse) {
    const float score = in.unscaled_score(product);
    float exponent = fmaf(score, in.scale * kLog2E, -lse);
    // For a very large score, the rounding of the log-sum-exp could make it overflow. This passes a NaN on.
    asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(exponent));
    value = power_of_two(exponent);
    slope = kScoring == Scoring::Capped ? value * fmaf(-score, score, 1) : value;
  }
};

// A bit for each of a lane's scores in a strip of keys, which is set if its query does not see its key.
template <int kScores>
__device__ inline unsigned long find_hidden(const Spans* queries, int first_key) {
  unsigned long hidden = 0;
#pragma unroll 2
  for (int i = 0; i < kScores; i += 4) {
    unsigned four = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Spans spans = queries[2 * i + sum_column(j)];
      four |= !spans.contains(first_key + sum_row(j)) << j;
    }
    hidden |= static_cast<unsigned long>(four) << i;
  }
  return hidden;
}

template <int kPairs>
__device__ inline void zero_hidden(unsigned (&pairs)[kPairs], unsigned long hidden) {
#pragma unroll
  for (int i = 0; i < 2 * kPairs; ++i) {
    if (hidden >> i & 1) pairs[i / 2] &= i % 2 ? 0x0000ffff : 0xffff0000;
  }
}

// One warp.
__device__ inline void find_coverage(Coverage* result, const Inputs& in, int first_query, int count) {
  Coverage own{{{kNoKey, 0}, {kNoKey, 0}}, {{0, kNoKey}, {0, kNoKey}}};
  const auto join = [](Span& any, Span& all, Span span) {
    if (span.stop) any = {min(any.start, span.start), max(any.stop, span.stop)};
    all = {max(all.start, span.start), min(all.stop, span.stop)};
  };
  count = min(count, in.queries - first_query);
#pragma unroll 8
  for (int query = lane(); query < count; query += 32) {
    const Spans spans = in.spans_of(first_query + query);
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
  if (lane() == 0) *result = own;
}

// In the next two kernels, a block takes a tile of queries of one head.
constexpr int kTileThreads = 256;

struct BlockQueries {
  const int head, entry, tile, first;

  __device__ explicit BlockQueries(const Inputs& in)
      : head(blockIdx.x % in.heads),
        entry(blockIdx.x / in.heads % in.entries),
        tile(blockIdx.x / in.heads / in.entries),
        first(tile * kTileQueries) {}
};

struct alignas(16) Chunk {
  Element at[8];
};

extern "C" __global__ void __launch_bounds__(kTileThreads) prepare(const __grid_constant__ Problem p) {
  const BlockQueries own(p.in);
  const long first_row = p.row(own.entry, own.first, own.head);
  if (own.head == 0 && own.entry == 0) {
    const int warp = threadIdx.x / 32, query = own.first + threadIdx.x;
    if (threadIdx.x < kTileQueries) p.spans[query] = p.in.spans_of(min(query, p.in.queries - 1));
    if (warp == 0) find_coverage(p.of_tiles + own.tile, p.in, own.first, kTileQueries);
    if (warp == 1 && own.tile % kGroupTiles == 0)
      find_coverage(p.of_groups + own.tile / kGroupTiles, p.in, own.first, kGroupTiles * kTileQueries);
  }
  for (int i = threadIdx.x; i < kTileQueries * kSumColumns / 4; i += kTileThreads)
    reinterpret_cast<float4*>(p.sums_at(first_row, 0))[i] = {};

  for (int row = threadIdx.x / 8; row < kTileQueries; row += kTileThreads / 8) {
    const int query = own.first + row;
    const bool exists = query < p.in.queries;
    float delta = 0;
    for (int column = threadIdx.x % 8 * 8; exists && column < kValueWidth; column += 64) {
      const Chunk y = *reinterpret_cast<const Chunk*>(p.y.at(own.entry, query, own.head) + column);
      const Chunk dy = *reinterpret_cast<const Chunk*>(p.dy.at(own.entry, query, own.head) + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) delta += float(y.at[i]) * float(dy.at[i]);
    }
    for (int other = 1; other < 8; other *= 2) delta += __shfl_xor_sync(~0u, delta, other);
    const float lse = exists ? *p.lse.at(own.entry, query, own.head) * kLog2E : 0;
    Statistics& pair = p.statistics[(first_row + row) / 2];
    if (threadIdx.x % 8 == 0) pair.lse[row % 2] = lse, pair.delta[row % 2] = delta;
  }
}

// Rounds the queries' sums into their gradient. Four lanes' pairs of values make a chunk of a row.
extern "C" __global__ void __launch_bounds__(kTileThreads) finish(const __grid_constant__ Problem p) {
  constexpr int kChunks = kSumColumns / 8;
  const BlockQueries own(p.in);
  const float slope = p.score_slope();
#pragma unroll
  for (int i = threadIdx.x; i < kTileQueries * kChunks; i += kTileThreads) {
    const int row = i / (8 * kChunks) * 8 + i % 8, column = i / 8 % kChunks * 8, query = own.first + row;
    if (query >= p.in.queries || column >= kWidth) continue;
    const float* strip = p.sums_at(p.row(own.entry, query - row % kStripRows, own.head), column);
    const float4* pairs = reinterpret_cast<const float4*>(strip + row / 8 % 2 * 64) + row % 8;
    const float4 even = pairs[0], odd = pairs[8];
    *reinterpret_cast<uint4*>(p.dq.at(own.entry, query, own.head) + column) = {
        pack(even.x * slope, odd.x * slope), pack(even.y * slope, odd.y * slope),
        pack(even.z * slope, odd.z * slope), pack(even.w * slope, odd.w * slope)};
  }
}
