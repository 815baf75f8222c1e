// The backward pass of attention on Hopper (sm_90a), for 16-bit floats and widths up to 128.
//
// One warp loads the tiles of queries, and two warpgroups take 64 of the block's keys each. For the queries'
// gradient they share the scores' gradient through shared memory, and each takes half of the result.
#include "common/tma.cuh"
#include "common/wgmma.cuh"
#include "ops/attention_backward.cuh"

constexpr int kColumns = round_up(kWidth > kValueWidth ? kWidth : kValueWidth, 64);
constexpr int kGroupThreads = 128, kGroupRows = 64, kStages = 2;
static_assert(kTileKeys == 2 * kGroupRows && kTileQueries * kColumns == 2 * kGroupRows * 64);

struct Maps {
  TensorMap q, k, v, dy, dk, dv;
};

// What the loading warp says of a tile of queries.
struct Visit {
  long first_row;
  bool masks, is_last;
};

using KeyBuffer = Tile<kTileKeys, kColumns>;
using QueryBuffer = Tile<kTileQueries, kColumns>;
using ScoreBuffer = Tile<kTileKeys, kTileQueries>;

struct Shared {
  KeyBuffer k, v;  // Their gradients replace them.
  QueryBuffer q[kStages], dy[kStages];
  ScoreBuffer dscores[2];
  float sums[WARPS][32][32];  // on their way to the queries' gradient
  Statistics statistics[kStages][kTileQueries / 2];
  Spans spans[kStages][kTileQueries];
  Visit visits[kStages];
  Ring<kStages> ring;
  Barrier keys_loaded;
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// One warp.
__device__ inline void load_queries(Shared& s, const Problem& p, const Maps& maps, int entry,
                                    QueryTiles& tiles) {
  for (unsigned count = 0; !tiles.done(); ++count) {
    const int first = tiles.first_query(), head = tiles.head();
    const bool masks = tiles.needs_masking();
    tiles.advance();
    if (lane() == 0) {
      const int slot = s.ring.await_free(count);
      const long row = p.row(entry, first, head);
      Barrier& filled = s.ring.filled[slot];
      s.visits[slot] = {row, masks, tiles.done()};
      if (masks) load_bytes(s.spans[slot], p.spans + first, filled);
      load_bytes(s.statistics[slot], p.statistics + row / 2, filled);
      s.q[slot].load(maps.q, {entry, first, head}, filled);
      s.dy[slot].load(maps.dy, {entry, first, head}, filled);
    }
    __syncwarp();
  }
}

// Each product is started before the arithmetic on the one before it, so the tensor cores seldom wait.
class ConsumerWarpgroup {
 public:
  __device__ ConsumerWarpgroup(Shared& s, const Problem& p, const KeyTile& keys, int group)
      : s_(s), p_(p), keys_(keys), group_(group) {}

  __device__ void run(const Maps& maps, bool is_seen) {
    s_.keys_loaded.wait(0);
    if (is_seen) {
      zero_nonfinite_keys();
      float dq[32];
      start_scores();
      sum_for_keys();
      while (!is_last_) {
        start_sum_for_queries(dq);
        start_scores();
        await_product<1>(dq);
        add_to_queries(dq);
        sum_for_keys();
      }
      start_sum_for_queries(dq);
      await_product<0>(dq);
      add_to_queries(dq);
    }
    write_results(maps);
  }

 private:
  static constexpr int kScores = kTileQueries / 2;
  using Pairs = unsigned[kScores / 2];

  __device__ static int thread() { return threadIdx.x - kGroupThreads; }
  __device__ static int warp_row() { return thread() / 32 * kStripRows; }
  __device__ int slot() const { return steps_ % kStages; }

  // The pairs of 16 x 16 scores.
  __device__ static auto& square(const Pairs& pairs, int query) {
    return reinterpret_cast<const unsigned (&)[4]>(pairs[query / 4]);
  }

  // Makes an address seem to change. Otherwise all its descriptors would be kept in registers, and spill.
  __device__ unsigned in_step(unsigned address) const { return address + (steps_ >> 31); }

  __device__ static void sync_consumers() {
    fence_for_tma();
    asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
  }

  // A gradient of zero would not hide a NaN. The queries that do see one have it in their log-sum-exp.
  __device__ void zero_nonfinite_keys() const {
#pragma unroll
    for (int i = 0; i < sizeof(KeyBuffer) / sizeof(uint4); i += kThreads) {
      uint4& piece = reinterpret_cast<uint4*>(&s_.k)[i + thread()];
      piece = finite_or_zero(piece);
    }
    sync_consumers();
  }

  // The product of this warpgroup's rows of `keys`, and the transpose of `queries`.
  __device__ void start_product(float (&d)[kScores], const KeyBuffer& keys,
                                const QueryBuffer& queries) const {
    const Operand a(in_step(shared_address(&keys) + group_ * KeyBuffer::offset(kGroupRows, 0)));
    const Operand b(shared_address(&queries));
    begin_product();
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      multiply_transposed<1>(d, a.at(KeyBuffer::offset(0, column)), b.at(QueryBuffer::offset(0, column)),
                             column > 0);
    }
    commit_product();
  }

  __device__ static void start_sum(float (&d)[kColumns / 2], const Pairs& a, const QueryBuffer& queries) {
    const Operand b(shared_address(&queries));
    begin_product();
#pragma unroll
    for (int query = 0; query < kTileQueries; query += 16)
      multiply_add(d, square(a, query), b.at(QueryBuffer::offset(query, 0), QueryBuffer::kPanelBytes));
    commit_product();
  }

  __device__ void start_scores() { start_product(scores_, s_.k, s_.q[s_.ring.await_filled(steps_)]); }

  // It leaves the gradient of the scores in shared memory too.
  __device__ void sum_for_keys() {
    float slopes[kScores], dweights[kScores];
    start_product(dweights, s_.v, s_.dy[slot()]);
    const Statistics* const pairs =
        s_.statistics[slot()] + lane() % 4;  // Score i needs the one at i / 4 * 4.
    const bool masks = uniform(s_.visits[slot()].masks);
    const unsigned long hidden =
        masks ? find_hidden<kScores>(s_.spans[slot()], keys_.first_key + warp_row()) : 0;

    Pairs weights, dscores;
    await_product<1>(scores_);
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      const Weight low(p_.in, scores_[i], pairs[i / 4 * 4].lse[0]);
      const Weight high(p_.in, scores_[i + 1], pairs[i / 4 * 4].lse[1]);
      weights[i / 2] = pack(low.value, high.value);
      slopes[i] = low.slope, slopes[i + 1] = high.slope;
    }
    if (masks) zero_hidden(weights, hidden);
    start_sum(dv_, weights, s_.dy[slot()]);

    await_product<1>(dweights);
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      const auto dscore = [&](int j) { return slopes[j] * (dweights[j] - pairs[j / 4 * 4].delta[j % 2]); };
      dscores[i / 2] = pack(dscore(i), dscore(i + 1));
    }
    if (masks) zero_hidden(dscores, hidden);
    start_sum(dk_, dscores, s_.q[slot()]);

#pragma unroll
    for (int query = 0; query < kTileQueries; query += 16)
      s_.dscores[steps_ % 2].write(warp_row(), query, square(dscores, query));
    first_row_ = s_.visits[slot()].first_row, is_last_ = uniform(s_.visits[slot()].is_last);
    sync_consumers();
    await_product<0>(dk_);
    fence_registers(dv_);
    if (lane() == 0) s_.ring.release(steps_);
    ++steps_;
  }

  // The warpgroups divide the queries of a narrow head, and the columns of a wide one.
  __device__ int own_queries() const { return kColumns == 64 ? group_ * kGroupRows : 0; }
  __device__ int own_columns() const { return kColumns == 64 ? 0 : group_ * 64; }

  __device__ void start_sum_for_queries(float (&dq)[32]) const {
    const Operand a(shared_address(&s_.dscores[(steps_ - 1) % 2]) + ScoreBuffer::offset(0, own_queries()));
    const Operand b(in_step(shared_address(&s_.k) + KeyBuffer::offset(0, own_columns())));
    begin_product();
#pragma unroll
    for (int key = 0; key < kTileKeys; key += 16) {
      multiply_columns(dq, a.at(ScoreBuffer::offset(key, 0), ScoreBuffer::kPanelBytes),
                       b.at(KeyBuffer::offset(key, 0), KeyBuffer::kPanelBytes), key > 0);
    }
    commit_product();
  }

  __device__ void add_to_queries(const float (&dq)[32]) const {
    auto& staged = s_.sums[thread() / 32];
    if (lane() == 0) await_reads();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 32; ++i) staged[i][lane()] = dq[i];
    fence_for_tma();
    __syncwarp();
    if (lane() == 0 && own_columns() < kSumColumns)
      add_floats(p_.sums_at(first_row_ + own_queries() + warp_row() % kGroupRows, own_columns()), staged);
  }

  __device__ void write_results(const Maps& maps) const {
    const auto write = [&](KeyBuffer& to, const float (&sums)[kColumns / 2], float factor) {
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        const auto pair = [&](int i) {
          return pack(sums[column / 2 + i] * factor, sums[column / 2 + i + 1] * factor);
        };
        to.write(warp_row(), column, {pair(0), pair(2), pair(4), pair(6)});
      }
    };
    sync_consumers();
    write(s_.k, dk_, p_.score_slope());
    write(s_.v, dv_, 1);
    sync_consumers();
    const Corner corner{keys_.entry, keys_.first_key, keys_.head};
    if (thread() == 0) s_.k.store(maps.dk, corner);
    if (thread() == 32) s_.v.store(maps.dv, corner);
    if (lane() == 0) await_reads();
  }

  Shared& s_;
  const Problem& p_;
  const KeyTile& keys_;
  const int group_;
  unsigned steps_ = 0;
  long first_row_;  // These two are of the last step.
  bool is_last_;
  float scores_[kScores], dk_[kColumns / 2] = {}, dv_[kColumns / 2] = {};
};

extern "C" __global__ void __launch_bounds__(kGroupThreads + kThreads, 1)
    attention_backward(const __grid_constant__ Maps maps, const __grid_constant__ Problem problem) {
  extern __shared__ Shared shared[];
  Shared& s = *shared;
  const KeyTile keys(problem);
  if (threadIdx.x == 0) {
    s.ring.init(WARPS, 2);
    s.keys_loaded.init(2);
    fence_for_tma();
    s.k.load(maps.k, {keys.entry, keys.first_key, keys.head}, s.keys_loaded);
    s.v.load(maps.v, {keys.entry, keys.first_key, keys.head}, s.keys_loaded);
  }
  QueryTiles tiles(problem, keys);
  __syncthreads();

  const int group = uniform(threadIdx.x / kGroupThreads);
  if (group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x < 32) load_queries(s, problem, maps, keys.entry, tiles);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    ConsumerWarpgroup(s, problem, keys, group - 1).run(maps, uniform(!tiles.done()));
  }
}
