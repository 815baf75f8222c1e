// Keeps NaNs and infinities among the values from the queries that do not see them.
//
// The tensor cores multiply a hidden key's value by a weight of zero, which does not hide those. So in tiles
// that need masking, spare warps replace them by zeros, and put them back into the results that they belong
// in.
#pragma once

#include "common/wgmma.cuh"
#include "ops/attention_stream.cuh"

constexpr int kCleaners = 64, kCleanersBarrier = 1 + kGroups;
constexpr int kValuePieces = sizeof(ValueBuffer) / sizeof(uint4);
constexpr unsigned kSign = 0x8000, kInfinity = kExponents >> 16;

__device__ inline bool is_finite(unsigned short value) { return (value & kInfinity) != kInfinity; }

// Of this thread's pieces. A product with zero turns whatever is not finite into NaN, in one instruction.
__device__ inline bool all_finite(const uint4* pieces) {
  unsigned sums[2] = {};
  const auto accumulate = [](unsigned& sum, unsigned pair) {
    asm("fma.rn." TYPE "x2 %0, %1, %2, %0;" : "+r"(sum) : "r"(pair), "r"(0));
  };
#pragma unroll 4
  for (int i = threadIdx.x % kCleaners; i < kValuePieces; i += kCleaners) {
    const uint4 piece = pieces[i];
    accumulate(sums[0], piece.x), accumulate(sums[1], piece.y), accumulate(sums[0], piece.z),
        accumulate(sums[1], piece.w);
  }
  return !((sums[0] | sums[1]) & kExponents);
}

// Zeroes what is not finite in a warp's pieces, and returns the rows that had any.
__device__ inline Span zero_nonfinite(uint4* pieces) {
  Span rows{kNoKey, 0};
#pragma unroll 1
  for (int i = threadIdx.x % kCleaners; i < kValuePieces; i += kCleaners) {
    const uint4 was = pieces[i], now = finite_or_zero(was);
    if (now.x == was.x && now.y == was.y && now.z == was.z && now.w == was.w) continue;
    pieces[i] = now;
    const int row = i * int(sizeof(uint4)) / ValueBuffer::kRowBytes % kTileKeys;
    rows = {min(rows.start, row), max(rows.stop, row + 1)};
  }
  fence_for_tma();
  return {__reduce_min_sync(~0u, rows.start), __reduce_max_sync(~0u, rows.stop)};
}

// The cleaners take each partial tile between its arrival and its use.
__device__ inline void clean_values(Shared& s, const Problem& p) {
  for (unsigned count = 0;; ++count) {
    s.landed[count % kStages].wait(count / kStages & 1);
    const Partial partial = s.partials[count % kStages];
    if (partial.slot < 0) return;
    uint4* pieces = reinterpret_cast<uint4*>(&s.v[partial.slot]);
    if (!__all_sync(~0u, all_finite(pieces))) {
      const Span rows = zero_nonfinite(pieces);
      const int start = partial.first_key + rows.start, stop = partial.first_key + rows.stop;
      Task& task = s.tasks[partial.task];
#pragma unroll 1
      for (int query = threadIdx.x % 32; query < kTileQueries; query += 32) {
        if (p.schedule.spans[task.first_query + query].next(start) >= stop) continue;
        atomicMin(&task.nonfinite.start, start);
        atomicMax(&task.nonfinite.stop, stop);
        break;
      }
      __syncwarp();
    }
    asm volatile("bar.sync %0, %1;" ::"n"(kCleanersBarrier), "n"(kCleaners) : "memory");
    if (threadIdx.x % kCleaners == 0) s.v_ring.filled[partial.slot].arrive();
  }
}

// A bit for each of 32 keys from `first` on that lies in the span.
__device__ inline unsigned keys_in(Span span, int first) {
  const auto before = [&](int key) { return __funnelshift_lc(~0u, 0, max(key - first, 0)); };
  return before(span.stop) & ~before(span.start);
}

// One warp adds the zeroed values to the results of the queries that see them. A NaN counts as both
// infinities.
__device__ inline void restore_visible(QueryBuffer& result, const Problem& p, const Task& task) {
  const unsigned short* v = p.v.at(task.entry, 0, p.grouping.key_head(task.head));
#pragma unroll 1
  for (int first = task.nonfinite.start; first < task.nonfinite.stop; first += 32) {
#pragma unroll 1
    for (int column = threadIdx.x % 32; column < p.value_width; column += 32) {
      unsigned above = 0, below = 0;
#pragma unroll 1  // This warpgroup has given up most of its registers.
      for (int key = 0; key < min(task.nonfinite.stop - first, 32); ++key) {
        const unsigned short value = v[(first + key) * p.v.first.token_stride + column];
        above |= unsigned(!is_finite(value) && value != (kSign | kInfinity)) << key;
        below |= unsigned(!is_finite(value) && value != kInfinity) << key;
      }
#pragma unroll 1
      for (int query = 0; (above | below) && query < kTileQueries; ++query) {
        const Spans spans = p.schedule.spans[task.first_query + query];
        const unsigned seen = keys_in(spans.a, first) | keys_in(spans.b, first);
        if (!(seen & (above | below))) continue;
        const unsigned short added = !(seen & below)   ? kInfinity
                                     : !(seen & above) ? kSign | kInfinity
                                                       : kSign - 1;
        unsigned short& sum = result.at(query, column);
        sum = is_finite(sum) || sum == added ? added : kSign - 1;
      }
    }
  }
  fence_for_tma();
}
