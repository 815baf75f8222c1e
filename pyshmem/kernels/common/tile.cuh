// A block's matrix product in shared memory, without tensor cores.
#pragma once

#include "common/element.cuh"

// A block is 16 x 16 threads. Of a tile of 64 rows, each thread holds 4 adjacent rows of every 16th column.
constexpr int kLanes = 16;
constexpr int kThreads = kLanes * kLanes;
constexpr int kThreadRows = 4;
constexpr int kTileRows = kLanes * kThreadRows;
constexpr int kDepth = 64 / sizeof(Real);  // terms of the product that are staged at a time

__device__ inline int tile_row(int i) { return threadIdx.x / kLanes * kThreadRows + i; }
__device__ inline int tile_column(int j) { return threadIdx.x % kLanes + j * kLanes; }

// One term of a product, for every row or column of a tile. The padding spreads the writes of a transpose
// over the banks, and keeps a thread's rows aligned for one wide load.
template <int kLength>
struct alignas(16) Line {
  Real at[kLength + 16 / sizeof(Real)];
};

// Stages kDepth columns of a row-major matrix, from `column` on, transposed. It reads as zero past its edges.
__device__ inline void stage_transposed(Line<kTileRows>* lines, const Element* matrix, long pitch, long rows,
                                        long columns, long column) {
  const int term = threadIdx.x % kDepth;
#pragma unroll
  for (int step = 0; step < kTileRows; step += kThreads / kDepth) {
    const int row = step + threadIdx.x / kDepth;
    const bool inside = row < rows && column + term < columns;
    lines[term].at[row] = inside ? Real(matrix[row * pitch + column + term]) : Real(0);
  }
}

// sums += transpose(a) * b, over kDepth lines of each.
template <int kColumns>
__device__ inline void multiply_add(Real (&sums)[kThreadRows][kColumns], const Line<kTileRows>* a,
                                    const Line<kColumns * kLanes>* b) {
#pragma unroll
  for (int term = 0; term < kDepth; ++term) {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) sums[i][j] += a[term].at[tile_row(i)] * b[term].at[tile_column(j)];
    }
  }
}
