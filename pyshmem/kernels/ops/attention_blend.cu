// Brings attention's result over some keys up to date with that over others, in place.
#include "common/mma.cuh"
#include "ops/attention.cuh"

constexpr int kThreads = 256, kRowThreads = 8;

// A result with its log-sum-exp. Its elements are floats if it is wide.
struct Result {
  Batch<char> y;
  Batch<float> lse;
  long is_wide;
};

// As ops/_attention/merge.py packs it.
struct Problem {
  Result total, more;
  int entries, queries, heads, width;
};
static_assert(sizeof(Problem) == 160);

// Eight elements of a row.
struct Chunk {
  float at[8];

  __device__ Chunk(const char* row, int column, bool is_wide) {
    if (is_wide) {
      const float4* from = reinterpret_cast<const float4*>(row) + column / 4;
      const float4 halves[2] = {from[0], from[1]};
      memcpy(at, halves, sizeof at);
    } else {
      const uint4 bits = reinterpret_cast<const uint4*>(row)[column / 8];
      Element elements[8];
      memcpy(elements, &bits, sizeof bits);
      for (int i = 0; i < 8; ++i) at[i] = elements[i];
    }
  }

  __device__ void store(char* row, int column, bool is_wide) const {
    if (is_wide) {
      float4* to = reinterpret_cast<float4*>(row) + column / 4;
      to[0] = {at[0], at[1], at[2], at[3]}, to[1] = {at[4], at[5], at[6], at[7]};
    } else {
      reinterpret_cast<uint4*>(row)[column / 8] = {pack(at[0], at[1]), pack(at[2], at[3]), pack(at[4], at[5]),
                                                   pack(at[6], at[7])};
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) blend(const __grid_constant__ Problem p) {
  const long row = (long{blockIdx.x} * kThreads + threadIdx.x) / kRowThreads;
  const int head = row % p.heads, query = row / p.heads % p.queries, entry = row / p.heads / p.queries;
  const bool exists = entry < p.entries;
  const float minus_infinity = __uint_as_float(0xff800000);
  float* const lse = p.total.lse.at(entry, query, head);
  const float old = exists ? *lse : 0, more = exists ? *p.more.lse.at(entry, query, head) : minus_infinity;
  __syncwarp();
  if (more == minus_infinity) return;  // It saw no key.

  // Unlike quotients of a rounded total, these shares add up to one.
  const float share = 1 / (1 + expf(old - more));
  char* const y = p.total.y.at(entry, query, head);
  for (int column = threadIdx.x % kRowThreads * 8; column < p.width; column += kRowThreads * 8) {
    Chunk total(y, column, p.total.is_wide);
    const Chunk added(p.more.y.at(entry, query, head), column, p.more.is_wide);
    for (int i = 0; i < 8; ++i) total.at[i] = total.at[i] * (1 - share) + added.at[i] * share;
    total.store(y, column, p.total.is_wide);
  }
  if (threadIdx.x % kRowThreads == 0) *lse = fmaxf(old, more) + log1pf(expf(-fabsf(old - more)));
}
