// One PE's share of attention, by an online softmax. Portable: any GPU, element type and width.
#include "common/tile.cuh"
#include "ops/attention.cuh"

#ifndef VALUE_COLUMNS
#define VALUE_COLUMNS 64  // that one block sums; wider values take more blocks along y
#endif

#ifndef RESULT
#define RESULT Element
#endif

constexpr int kTileKeys = kTileRows;
constexpr int kThreadKeys = kTileKeys / kLanes;
constexpr int kThreadColumns = VALUE_COLUMNS / kLanes;

// Combines a value over the 16 threads that hold the same rows.
template <class Value, class Combine>
__device__ inline Value across_lanes(Value value, Combine combine) {
#pragma unroll
  for (int lane = kLanes / 2; lane > 0; lane /= 2) value = combine(value, __shfl_xor_sync(~0u, value, lane));
  return value;
}

// Fused with the subtraction of the row's maximum, a large score's rounding error would overflow its weight.
__device__ inline float rounded_product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// The first key from `key` on that any query of the tile sees. Every thread gets the same answer.
__device__ inline int next_key(const Spans* spans, int key) {
  int next = kNoKey;
#pragma unroll
  for (int j = 0; j < kTileRows / kLanes; ++j) next = min(next, spans[tile_column(j)].next(key));
  return across_lanes(next, [](int a, int b) { return min(a, b); });
}

// A `multiply_add` that leaves hidden keys out, since a weight of zero would not hide a NaN or an infinity.
__device__ inline void add_visible(Real (&sums)[kThreadRows][kThreadColumns], const Line<kTileRows>* weights,
                                   const Line<VALUE_COLUMNS>* values, const Spans* spans, int first_key) {
#pragma unroll 1
  for (int term = 0; term < kDepth; ++term) {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      if (!spans[tile_row(i)].contains(first_key + term)) continue;
#pragma unroll
      for (int j = 0; j < kThreadColumns; ++j)
        sums[i][j] += weights[term].at[tile_row(i)] * values[term].at[tile_column(j)];
    }
  }
}

// A block takes 64 queries of one head through the tiles of keys that they see.
extern "C" __global__ void __launch_bounds__(kThreads)
    attention(Heads<RESULT> y, Heads<Real> lse, Heads<const Element> all_q, Heads<const Element> all_k,
              Heads<const Element> all_v, const Spans* all_spans, Grouping grouping, long queries, long keys,
              long heads, long width, long value_width, double scale, double softcap, bool apart) {
  __shared__ Spans spans[kTileRows];
  __shared__ Line<kTileRows> weights[kTileKeys];
  __shared__ union {
    Line<kTileRows> qk[2][kDepth];
    Line<VALUE_COLUMNS> v[kDepth];
  } staged;

  // The last queries go first, since under a causal mask they have the most to do.
  const long head = blockIdx.x % heads;
  const long first_query = (gridDim.x - 1 - blockIdx.x) / heads * kTileRows;
  const long first_column = long{blockIdx.y} * VALUE_COLUMNS;
  const long q_pitch = all_q.token_stride, k_pitch = all_k.token_stride, v_pitch = all_v.token_stride;
  const Element* q = all_q.at(first_query, head);
  const Element* k = all_k.at(0, grouping.key_head(head));
  const Element* v = all_v.at(0, grouping.key_head(head)) + first_column;

  if (threadIdx.x < kTileRows) {
    spans[threadIdx.x] = first_query + threadIdx.x < queries ? all_spans[first_query + threadIdx.x] : Spans{};
  }
  __syncthreads();

  const Real minus_infinity = __uint_as_float(0xff800000);
  Real row_max[kThreadRows], total[kThreadRows] = {}, sums[kThreadRows][kThreadColumns] = {};
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) row_max[i] = minus_infinity;

  for (int first_key = next_key(spans, 0); first_key != kNoKey;
       first_key = next_key(spans, first_key + kTileKeys)) {
    Real scores[kThreadRows][kThreadKeys] = {};
    for (long column = 0; column < width; column += kDepth) {
      stage_transposed(staged.qk[0], q, q_pitch, queries - first_query, width, column);
      stage_transposed(staged.qk[1], k + first_key * k_pitch, k_pitch, keys - first_key, width, column);
      __syncthreads();
      multiply_add(scores, staged.qk[0], staged.qk[1]);
      __syncthreads();
    }

#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const Spans visible = spans[tile_row(i)];
      Real new_max = row_max[i];
#pragma unroll
      for (int j = 0; j < kThreadKeys; ++j) {
        Real score = rounded_product(scores[i][j], Real(scale));
        if (softcap) score = rounded_product(tanh(score / Real(softcap)), Real(softcap));
        scores[i][j] = visible.contains(first_key + tile_column(j)) ? score : minus_infinity;
        new_max = fmax(new_max, scores[i][j]);
      }
      new_max = across_lanes(new_max, [](Real a, Real b) { return fmax(a, b); });
      const Real shift = new_max == minus_infinity ? Real(0) : new_max;  // no key yet: avoid inf - inf
      const Real decay = exp(row_max[i] - shift);
      row_max[i] = new_max;
      total[i] *= decay;
#pragma unroll
      for (int j = 0; j < kThreadColumns; ++j) sums[i][j] *= decay;
#pragma unroll
      for (int j = 0; j < kThreadKeys; ++j) {
        const Real weight = exp(scores[i][j] - shift);
        weights[tile_column(j)].at[tile_row(i)] = weight;
        total[i] += weight;
      }
    }

    for (int first = 0; first < kTileKeys; first += kDepth) {
      bool finite = true;
#pragma unroll
      for (int step = 0; step < kDepth; step += kThreads / VALUE_COLUMNS) {
        const int line = step + threadIdx.x / VALUE_COLUMNS, column = threadIdx.x % VALUE_COLUMNS;
        const long key = first_key + first + line;
        const bool inside = key < keys && first_column + column < value_width;
        const Real value = inside ? Real(v[key * v_pitch + column]) : Real(0);
        staged.v[line].at[column] = value;
        finite &= isfinite(value);
      }
      if (__syncthreads_and(finite)) {
        multiply_add(sums, weights + first, staged.v);
      } else {
        add_visible(sums, weights + first, staged.v, spans, first_key + first);
      }
      __syncthreads();
    }
  }

#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    const Real norm = across_lanes(total[i], [](Real a, Real b) { return a + b; });
    const long query = first_query + tile_row(i);
    if (query >= queries) continue;
    if (first_column + tile_column(0) == 0) store_lse(lse.at(query, head), row_max[i], norm, apart);
#pragma unroll
    for (int j = 0; j < kThreadColumns; ++j) {
      const long column = first_column + tile_column(j);
      if (column < value_width) y.at(query, head)[column] = RESULT(norm == 0 ? 0 : sums[i][j] / norm);
    }
  }
}
