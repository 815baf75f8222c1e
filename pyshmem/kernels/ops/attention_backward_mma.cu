// The backward pass of attention on the tensor cores of Ampere and later, for 16-bit floats.
//
// For wide heads, blocks along y each take some of the gradients' columns.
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
  Statistics statistics[kTileQueries / 2];
  Spans spans[kTileQueries];
};

struct Shared {
  Matrix<kTileKeys, kWidth> k;
  Matrix<kTileKeys, kValueWidth> v;
  Matrix<kTileKeys, kTileQueries> dscores;
  Stage stages[2];
};
static_assert(sizeof(Shared) == SHARED_BYTES);

__device__ inline void add_atomically(float* to, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" : : "l"(to), "f"(value));
}

class Block {
 public:
  __device__ Block(Shared& s, const Problem& p) : s_(s), p_(p), in_(p.in), keys_(p) {}

  __device__ void run() {
    if (QueryTiles tiles(p_, keys_); !tiles.done()) visit(tiles);
    write<kWidth>(p_.dk, dk_, blockIdx.y * kColumns, p_.score_slope());
    write<kValueWidth>(p_.dv, dv_, blockIdx.y * kValueColumns, 1);
  }

 private:
  __device__ static int warp() { return threadIdx.x / 32; }

  __device__ void visit(QueryTiles& tiles) {
    fetch(s_.k, in_.k, keys_.first_key, keys_.head, in_.keys);
    fetch(s_.v, in_.v, keys_.first_key, keys_.head, in_.keys);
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
  }

  template <class M>
  __device__ void fetch(M& tile, const Batch<const Element>& from, int first, int head, int tokens) const {
    fetch_tokens(tile, from.at(keys_.entry, first, head), from.first.token_stride, tokens - first);
  }

  __device__ void fetch(Stage& stage, const QueryTiles& tiles) const {
    const int first = tiles.first_query(), own = threadIdx.x;
    fetch(stage.q, in_.q, first, tiles.head(), in_.queries);
    fetch(stage.dy, p_.dy, first, tiles.head(), in_.queries);
    if (own < kTileQueries / 2)
      start_copy(stage.statistics + own, p_.statistics + p_.row(keys_.entry, first, tiles.head()) / 2 + own);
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
      const Statistics pair = stage.statistics[i / 4 * 4 + lane() % 4];
      const Weight weight(in_, weights[0][i], pair.lse[i % 2]);
      weights[0][i] = weight.value;
      dscores[0][i] = weight.slope * (dscores[0][i] - pair.delta[i % 2]);
    }
    Rounded rounded_weights(weights), rounded_dscores(dscores);
    if (masks) {
      const unsigned long hidden = find_hidden<kCount>(stage.spans, keys_.first_key + first_row);
      zero_hidden(rounded_weights.pairs[0], hidden);
      zero_hidden(rounded_dscores.pairs[0], hidden);
    }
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
    constexpr bool kAllExist = kColumnGroups * kQueryColumns == kColumns && PARTS * kColumns == kWidth;
    if (!kAllExist && columns <= 0) return;
    float sums[kQueryStrips][kQueryColumns / 2] = {};
    multiply<kTileKeys>(sums, Transposed<decltype(s_.dscores)>{s_.dscores, first_row}, s_.k, first_column);
    float* to = p_.sums_at(p_.row(keys_.entry, first_query + first_row, head), first_column) + lane();
#pragma unroll
    for (int strip = 0; strip < kQueryStrips; ++strip, to += kStripRows * kSumColumns) {
#pragma unroll
      for (int i = 0; i < kQueryColumns / 2; ++i) {
        if (kAllExist || i / 4 * 8 < columns) add_atomically(to + 32 * i, sums[strip][i]);
      }
    }
  }

  template <int kLimit, int kCount>
  __device__ void write(const Batch<Element>& to, const float (&sums)[1][kCount], int first_column,
                        float factor) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const int key = keys_.first_key + warp() * kStripRows + sum_row(i),
                column = first_column + sum_column(i);
      if (key >= in_.keys || column >= kLimit) continue;
      *reinterpret_cast<unsigned*>(to.at(keys_.entry, key, keys_.head) + column) =
          pack(sums[0][i] * factor, sums[0][i + 1] * factor);
    }
  }

  Shared& s_;
  const Problem& p_;
  const Inputs& in_;
  const KeyTile keys_;
  float dk_[1][kColumns / 2] = {}, dv_[1][kValueColumns / 2] = {};
};

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_backward(const __grid_constant__ Problem problem) {
  extern __shared__ Shared shared[];
  Block(*shared, problem).run();
}
