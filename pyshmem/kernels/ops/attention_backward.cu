// The backward pass of attention on the tensor cores of Ampere and later, for 16-bit floats.
//
// A block holds a tile of keys of one head, and takes it past the tiles of queries that see it. Scores are
// transposed, so each warp has a strip of keys and keeps their gradients in registers. Those of the queries
// are added atomically. For wide heads, blocks along y each take some of the gradients' columns.
#include "ops/attention_backward.cuh"

static_assert(kTileKeys == WARPS * kStripRows);
constexpr int kColumns = round_up(kWidth, 16 * PARTS) / PARTS,
              kValueColumns = round_up(kValueWidth, 16 * PARTS) / PARTS;
// For the gradient of the queries, each warp takes two strips of them and some of the columns.
constexpr int kQueryStrips = 2, kQueryGroups = kTileQueries / (kQueryStrips * kStripRows);
constexpr int kColumnGroups = WARPS / kQueryGroups,
              kQueryColumns = round_up(kColumns, 16 * kColumnGroups) / kColumnGroups;

// Products may read past the end of a row, into sums that are never stored. So no matrix comes last here.
struct Stage {
  Matrix<kTileQueries, kWidth> q;
  Matrix<kTileQueries, kValueWidth> dy;
  Statistics statistics[kTileQueries];
  Spans spans[kTileQueries];
};

struct Shared {
  Matrix<kTileKeys, kWidth> k;
  Matrix<kTileKeys, kValueWidth> v;
  Matrix<kTileKeys, kTileQueries> dscores;
  Stage stages[2];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Walks the tiles of queries that see any of the block's keys, and each one's heads. It starts from the last,
// so that under a causal mask all blocks read the same ones at once. Every warp finds them by itself.
class QueryTiles {
 public:
  __device__ QueryTiles(const Problem& p, int first_key, int key_head)
      : p_(p),
        first_key_(first_key),
        first_head_(max(p.in.grouping.query_head(key_head, 0), 0)),
        stop_head_(min(p.in.grouping.query_head(key_head + 1, 0), p.in.heads)),
        head_(first_head_),
        first_tile_(p.query_tiles()) {
    seek();
  }

  __device__ bool done() const { return !seeing_; }
  __device__ int first_query() const { return (first_tile_ + last_bit()) * kTileQueries; }
  __device__ int head() const { return head_; }
  __device__ bool needs_masking() const { return !(all_seeing_ >> last_bit() & 1); }

  __device__ void advance() {
    if (++head_ < stop_head_) return;
    head_ = first_head_;
    seeing_ ^= 1u << last_bit();
    seek();
  }

 private:
  __device__ int last_bit() const { return 31 - __clz(seeing_); }

  __device__ void seek() {
    const auto meets = [&](Span span) {
      return span.start < first_key_ + kTileKeys && first_key_ < span.stop;
    };
    while (!seeing_ && first_tile_ > 0) {
      first_tile_ -= 32;
      const Coverage tile = first_tile_ + lane() >= 0 ? p_.coverage[first_tile_ + lane()] : Coverage{};
      seeing_ = __ballot_sync(~0u, meets(tile.any.a) || meets(tile.any.b));
      all_seeing_ = __ballot_sync(~0u, tile.all.next_hidden(first_key_) >= first_key_ + kTileKeys);
    }
  }

  const Problem& p_;
  const int first_key_, first_head_, stop_head_;
  int head_, first_tile_;
  unsigned seeing_ = 0, all_seeing_ = 0;  // a bit for each of the 32 tiles from the first
};

// It passes a NaN on.
__device__ inline float at_most_zero(float x) {
  asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

__device__ inline void add_atomically(float* pair, float low, float high) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(pair), "f"(low), "f"(high));
#else
  atomicAdd(pair, low);
  atomicAdd(pair + 1, high);
#endif
}

class Block {
 public:
  __device__ Block(Shared& s, const Problem& p)
      : s_(s),
        p_(p),
        in_(p.in),
        key_head_(blockIdx.x % in_.key_heads),
        entry_(blockIdx.x / in_.key_heads % in_.entries),
        first_key_(blockIdx.x / in_.key_heads / in_.entries * kTileKeys) {}

  __device__ void run() {
    QueryTiles tiles(p_, first_key_, key_head_);
    if (tiles.done()) return;
    fetch(s_.k, in_.k, first_key_, key_head_, in_.keys);
    fetch(s_.v, in_.v, first_key_, key_head_, in_.keys);
    fetch(s_.stages[0], tiles);
    await_copies();
    // A gradient of zero would not hide a NaN. The queries that do see one have it in their log-sum-exp.
    if (!s_.k.own_are_finite<kThreads>()) s_.k.zero_own_nonfinite<kThreads>();

    for (int stage = 0; !tiles.done(); stage ^= 1) {
      const int first_query = tiles.first_query(), head = tiles.head();
      const bool masks = tiles.needs_masking();
      __syncthreads();
      tiles.advance();
      if (!tiles.done()) fetch(s_.stages[stage ^ 1], tiles);
      sum_for_keys(s_.stages[stage], masks);
      __syncthreads();
      add_to_queries(first_query, head);
      await_copies();
    }
    add_to_keys<kWidth>(p_.dk, dk_, blockIdx.y * kColumns, score_slope());
    add_to_keys<kValueWidth>(p_.dv, dv_, blockIdx.y * kValueColumns, 1);
  }

 private:
  __device__ static int warp() { return threadIdx.x / 32; }

  // The constant factor in a score's derivative, which is applied after the rounding to 16 bits.
  __device__ float score_slope() const {
    return in_.scale * (kScoring == Scoring::Capped    ? in_.scale_to_cap
                        : kScoring == Scoring::Negated ? -1
                                                       : 1);
  }

  template <class M>
  __device__ void fetch(M& tile, const Batch<const Element>& from, int first, int head, int tokens) const {
    fetch_tokens(tile, from.at(entry_, first, head), from.first.token_stride, tokens - first);
  }

  __device__ void fetch(Stage& stage, const QueryTiles& tiles) const {
    const int first = tiles.first_query(), own = threadIdx.x;
    fetch(stage.q, in_.q, first, tiles.head(), in_.queries);
    fetch(stage.dy, p_.dy, first, tiles.head(), in_.queries);
    if (own < kTileQueries / 2)
      start_copy(stage.statistics + 2 * own, p_.statistics_of(entry_, tiles.head()) + first + 2 * own);
    if (own < kTileQueries && tiles.needs_masking()) start_copy(stage.spans + own, p_.spans + first + own);
    commit_copies();
  }

  // It leaves the gradient of the scores in shared memory too.
  __device__ void sum_for_keys(const Stage& stage, bool masks) {
    constexpr int kCount = kTileQueries / 2;
    const int first_row = warp() * kStripRows;
    float weights[1][kCount] = {}, dscores[1][kCount] = {};
    multiply_transposed(weights, s_.k, first_row, stage.q);
    multiply_transposed(dscores, s_.v, first_row, stage.dy);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Statistics query = stage.statistics[sum_column(i)];
      const float score = in_.unscaled_score(weights[0][i]);
      // For a very large score, the rounding of the log-sum-exp could make the weight overflow.
      weights[0][i] = power_of_two(at_most_zero(fmaf(score, in_.scale * kLog2E, -query.lse)));
      dscores[0][i] = weights[0][i] * (dscores[0][i] - query.delta);
      if constexpr (kScoring == Scoring::Capped) dscores[0][i] *= fmaf(-score, score, 1);
    }
    if (masks) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (!stage.spans[sum_column(i)].contains(first_key_ + first_row + sum_row(i)))
          weights[0][i] = dscores[0][i] = 0;
      }
    }

    const Rounded rounded_weights(weights), rounded_dscores(dscores);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      *reinterpret_cast<unsigned*>(&s_.dscores.at[first_row + sum_row(i)][sum_column(i)]) =
          rounded_dscores.pairs[0][i / 2];
    }
    multiply<kTileQueries>(dv_, rounded_weights, stage.dy, blockIdx.y * kValueColumns);
    multiply<kTileQueries>(dk_, rounded_dscores, stage.q, blockIdx.y * kColumns);
  }

  __device__ void add_to_queries(int first_query, int head) const {
    const int first_row = warp() % kQueryGroups * kQueryStrips * kStripRows;
    const int first_column = blockIdx.y * kColumns + warp() / kQueryGroups * kQueryColumns;
    const int columns = min(int(blockIdx.y + 1) * kColumns, kWidth) - first_column;
    if (columns <= 0) return;
    float sums[kQueryStrips][kQueryColumns / 2] = {};
    multiply<kTileKeys>(sums, Transposed<decltype(s_.dscores)>{s_.dscores, first_row}, s_.k, first_column);
#pragma unroll
    for (int row = 0; row < 2 * kQueryStrips; ++row) {
      const int query = first_query + first_row + 8 * row + sum_row(0);
      float* dq = p_.dq.at(entry_, query, head) + first_column;
#pragma unroll
      for (int i = row % 2 * 2; i < kQueryColumns / 2; i += 4) {
        if (query >= in_.queries || sum_column(i) >= columns) continue;
        add_atomically(dq + sum_column(i), sums[row / 2][i] * score_slope(),
                       sums[row / 2][i + 1] * score_slope());
      }
    }
  }

  template <int kLimit, int kCount>
  __device__ void add_to_keys(const Batch<float>& to, const float (&sums)[1][kCount], int first_column,
                              float factor) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const int key = first_key_ + warp() * kStripRows + sum_row(i), column = first_column + sum_column(i);
      if (key >= in_.keys || column >= kLimit) continue;
      add_atomically(to.at(entry_, key, key_head_) + column, sums[0][i] * factor, sums[0][i + 1] * factor);
    }
  }

  Shared& s_;
  const Problem& p_;
  const Inputs& in_;
  const int key_head_, entry_, first_key_;
  float dk_[1][kColumns / 2] = {}, dv_[1][kValueColumns / 2] = {};
};

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_backward(const __grid_constant__ Problem problem) {
  extern __shared__ Shared shared[];
  Block(*shared, problem).run();
}
