// One PE's share of attention on the tensor cores of Ampere and later, for 16-bit floats.
//
// A row is a query of one head. A block takes the rows of one key head together, so a few queries still read
// each key once. Along y, blocks may divide the keys among them, and attention_merge.cu then joins the
// results.
#include "ops/attention_mma.cuh"

constexpr int kWarpRows = kTileQueries / WARPS, kStrips = kWarpRows / kStripRows;

struct Problem {
  Inputs in;
  Batch<Element> y;     // Each part of the keys has entries of its own in these three.
  Batch<float> wide_y;  // in place of `y`, if the result is to be merged
  Batch<float> lse;
};

struct Shared {
  Matrix<kTileQueries, kWidth> q;
  Matrix<kTileKeys, kWidth> k;
  Matrix<kTileKeys, kValueWidth> v;
  Spans spans[kTileQueries];  // Rows past the last query repeat its own.
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Walks the tiles of keys that any of the block's rows sees. Every warp finds the same ones by itself.
class KeyTiles {
 public:
  __device__ explicit KeyTiles(const Spans* spans) : spans_(spans) {
    const int start = least([](Spans row) { return row.next(0); }) / kTileKeys;
    const int stop =
        round_up(-least([](Spans row) { return -max(row.a.stop, row.b.stop); }), kTileKeys) / kTileKeys;
    const auto cut = [&](long part) {
      return int(start + max(stop - start, 0) * part / gridDim.y) * kTileKeys;
    };
    stop_ = cut(blockIdx.y + 1);
    seek(cut(blockIdx.y));
  }

  __device__ bool done() const { return first_key_ >= stop_; }
  __device__ int first_key() const { return first_key_; }
  __device__ bool needs_masking() const { return first_key_ + kTileKeys > all_see_until_; }

  __device__ void advance() {
    first_key_ += kTileKeys;
    if (!done() && needs_masking()) seek(first_key_);
  }

 private:
  template <class Value>
  __device__ int least(Value value) const {
    int own = kNoKey;
#pragma unroll
    for (int row = 0; row < kTileQueries; row += 32)
      own = min(own, value(spans_[(row + lane()) % kTileQueries]));
    return __reduce_min_sync(~0u, own);
  }

  __device__ void seek(int key) {
    first_key_ = least([&](Spans row) { return row.next(key); }) / kTileKeys * kTileKeys;
    all_see_until_ = least([&](Spans row) { return row.next_hidden(first_key_); });
  }

  const Spans* spans_;
  int first_key_, all_see_until_, stop_;
};

class Block {
 public:
  // The last queries go first, since under a causal mask they have the most to do.
  __device__ Block(Shared& s, const Problem& p)
      : s_(s),
        p_(p),
        in_(p.in),
        key_head_(blockIdx.x % in_.key_heads),
        entry_(blockIdx.x / in_.key_heads % in_.entries),
        first_row_((gridDim.x - 1 - blockIdx.x) / in_.key_heads / in_.entries * kTileQueries) {}

  __device__ void run() {
    s_.q.fetch<kThreads>([&](int row) { return in_.q.at(entry_, query(row), head(row)); },
                         [&](int row) { return exists(row); });
    commit_copies();
    if (threadIdx.x < kTileQueries)
      s_.spans[threadIdx.x] = in_.spans_of(min(query(threadIdx.x), in_.queries - 1));
    __syncthreads();

    KeyTiles tiles(s_.spans);
    if (!tiles.done()) fetch(s_.k, in_.k, tiles.first_key());
    await_copies();
    while (!tiles.done()) step(tiles);
    write_results();
  }

 private:
  __device__ static int warp_row() { return threadIdx.x / 32 * kWarpRows; }
  __device__ int query(int row) const { return unsigned(first_row_ + row) / in_.grouping.size; }
  __device__ int head(int row) const {
    return in_.grouping.query_head(key_head_, unsigned(first_row_ + row) % in_.grouping.size);
  }
  __device__ bool exists(int row) const {
    return query(row) < in_.queries && unsigned(head(row)) < in_.heads;
  }

  template <class M>
  __device__ void fetch(M& tile, const Batch<const Element>& from, int first_key) const {
    fetch_tokens(tile, from.at(entry_, first_key, key_head_), from.first.token_stride, in_.keys - first_key);
    commit_copies();
  }

  // The values arrive during the first product, and the next keys during the second.
  __device__ void step(KeyTiles& tiles) {
    const int first_key = tiles.first_key();
    const bool masks = tiles.needs_masking();
    __syncthreads();
    fetch(s_.v, in_.v, first_key);
    float scores[kStrips][kTileKeys / 2] = {};
    multiply_transposed(scores, s_.q, warp_row(), s_.k);

    await_copies();
    __syncthreads();
    tiles.advance();
    if (!tiles.done()) fetch(s_.k, in_.k, tiles.first_key());
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (float& score : scores[strip]) score = in_.unscaled_score(score);
      if (masks)
        mask_scores(scores[strip], s_.spans + warp_row() + strip * kStripRows + sum_row(0), first_key);
      softmax_[strip].exponentiate(scores[strip], in_.scale * kLog2E);
      softmax_[strip].rescale(sums_[strip]);
    }
    const Rounded weights(scores);
    if (masks && !__syncthreads_and(s_.v.own_are_finite<kThreads>())) take_out_nonfinite(first_key);
    multiply<kTileKeys>(sums_, weights, s_.v, 0);
    await_copies();
  }

  // A weight of zero would not hide a NaN or an infinity, so those go straight to the rows that see them.
  __device__ void take_out_nonfinite(int first_key) {
#pragma unroll 1
    for (int key = 0; key < kTileKeys; ++key) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const Spans* rows = s_.spans + warp_row() + strip * kStripRows;
        const bool sees[2] = {rows[sum_row(0)].contains(first_key + key),
                              rows[sum_row(2)].contains(first_key + key)};
#pragma unroll
        for (int i = 0; i < kSums; ++i) {
          const float value = s_.v.at[key][sum_column(i)];
          if (sees[row_of(i)] && !isfinite(value)) sums_[strip][i] += value;
        }
      }
    }
    __syncthreads();
    s_.v.zero_own_nonfinite<kThreads>();
    __syncthreads();
  }

  __device__ void write_results() const {
    const long entry = long{blockIdx.y} * in_.entries + entry_;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = warp_row() + strip * kStripRows + sum_row(2 * half);
        const float total = softmax_[strip].total(half), norm = total == 0 ? 0 : __fdividef(1, total);
        if (!exists(row)) continue;
        if (lane() % 4 == 0) {
          const float peak =
              total == 0 ? __uint_as_float(0xff800000) : softmax_[strip].peak(half, in_.scale * kLog2E);
          store_lse(p_.lse.at(entry, query(row), head(row)), peak, total, p_.wide_y.first.data != nullptr);
        }
        float* wide = p_.wide_y.at(entry, query(row), head(row));
        Element* narrow = p_.y.at(entry, query(row), head(row));
#pragma unroll
        for (int i = 2 * half; i < kValueWidth / 2; i += 4) {
          const float low = sums_[strip][i] * norm, high = sums_[strip][i + 1] * norm;
          if (p_.wide_y.first.data) {
            *reinterpret_cast<float2*>(wide + sum_column(i)) = {low, high};
          } else {
            *reinterpret_cast<unsigned*>(narrow + sum_column(i)) = pack(low, high);
          }
        }
      }
    }
  }

  static constexpr int kSums = round_up(kValueWidth, 16) / 2;

  Shared& s_;
  const Problem& p_;
  const Inputs& in_;
  const int key_head_, entry_, first_row_;
  Softmax softmax_[kStrips];
  float sums_[kStrips][kSums] = {};
};

extern "C" __global__ void __launch_bounds__(kThreads) attention(const __grid_constant__ Problem problem) {
  extern __shared__ Shared shared[];
  Block(*shared, problem).run();
}
