// Joins attention's results over several parts of the keys, in a fixed order.
#include "common/element.cuh"
#include "ops/attention.cuh"

constexpr int kWarps = 8;

// As ops/_attention/merge.py packs it.
struct Problem {
  Batch<Element> y;
  Batch<Real> lse;
  Batch<const Real> partial_y, partial_lse;  // of the first part
  long y_part_stride, lse_part_stride;
  int parts, queries, heads, width;
  bool apart;  // The result will be merged again.
};

// Combines the warps' values for each lane. Every warp gets the result.
template <class Combine>
__device__ inline Real across_warps(Real value, Combine combine) {
  __shared__ Real values[kWarps][32];
  __syncthreads();
  values[threadIdx.y][threadIdx.x] = value;
  __syncthreads();
  value = values[0][threadIdx.x];
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, values[warp][threadIdx.x]);
  return value;
}

// A block takes 32 columns of one query and head, and its warps take the parts in turn.
extern "C" __global__ void __launch_bounds__(32 * kWarps) merge(const __grid_constant__ Problem p) {
  const int head = blockIdx.x % p.heads, query = blockIdx.x / p.heads % p.queries;
  const int entry = blockIdx.x / p.heads / p.queries, column = blockIdx.y * 32 + threadIdx.x;
  const Real* lses = p.partial_lse.at(entry, query, head);
  const Real* ys = p.partial_y.at(entry, query, head) + min(column, p.width - 1);

  const Real minus_infinity = __uint_as_float(0xff800000);
  Real top = minus_infinity, total = 0, sum = 0;
#pragma unroll 4
  for (int part = threadIdx.y; part < p.parts; part += kWarps)
    top = fmax(top, lses[part * p.lse_part_stride]);
  top = across_warps(top, [](Real a, Real b) { return fmax(a, b); });
  const Real shift = top == minus_infinity ? 0 : top;  // no key: avoid inf - inf
#pragma unroll 4
  for (int part = threadIdx.y; part < p.parts; part += kWarps) {
    const Real* lse = lses + part * p.lse_part_stride;
    const Real weight = exp(lse[0] - shift) * lse[1];
    total += weight;
    sum += weight * ys[part * p.y_part_stride];
  }
  const auto add = [](Real a, Real b) { return a + b; };
  total = across_warps(total, add);
  sum = across_warps(sum, add);

  if (threadIdx.y > 0 || column >= p.width) return;
  p.y.at(entry, query, head)[column] = Element(total == 0 ? 0 : sum / total);
  if (column == 0) store_lse(p.lse.at(entry, query, head), top, total, p.apart);
}
