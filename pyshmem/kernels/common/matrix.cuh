// Matrices of 16-bit floats in shared memory, and a warp's products of them on the tensor cores.
//
// A warp's sums are strips of 16 rows. Of a strip, a lane's value i is in row lane / 4 + i / 2 % 2 * 8, and
// in column i / 4 * 8 + lane % 4 * 2 + i % 2.
#pragma once

#include "common/mma.cuh"

constexpr int kStripRows = 16;

__device__ constexpr int round_up(int value, int unit) { return (value + unit - 1) / unit * unit; }
__device__ inline int lane() { return threadIdx.x % 32; }
__device__ inline int sum_row(int i) { return lane() / 4 + i / 2 % 2 * 8; }
__device__ inline int sum_column(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

// The width is a multiple of 8. Zeros fill it up to one of 16.
template <int kRows, int kWidth>
struct alignas(16) Matrix {
  static constexpr int kColumns = round_up(kWidth, 16);

  Element at[kRows][kColumns + 8];  // With that padding, 16 bytes from each of 8 rows cover all the banks.

  // Starts the block's copies. `source(row)` gives where a row is, and rows that are not `valid` get zeros.
  template <int kThreads, class Source, class Valid>
  __device__ void fetch(Source source, Valid valid) {
    for_own_chunks<kThreads>([&](int row, int column) {
      start_copy(&at[row][column], source(row) + column, valid(row) && column < kWidth);
    });
  }

  // Of the elements that this thread has fetched.
  template <int kThreads>
  __device__ bool own_are_finite() const {
    unsigned carries = 0;  // Adding one to an exponent of all ones carries into the sign's place.
    for_own_chunks<kThreads>([&](int row, int column) {
      const uint4 chunk = *reinterpret_cast<const uint4*>(&at[row][column]);
      const auto carry = [](unsigned pair) {
        return (pair & kExponents) + (kExponents & ~(kExponents << 1));
      };
      carries |= carry(chunk.x) | carry(chunk.y) | carry(chunk.z) | carry(chunk.w);
    });
    return !(carries & 0x80008000);
  }

  template <int kThreads>
  __device__ void zero_own_nonfinite() {
    for_own_chunks<kThreads>([&](int row, int column) {
      uint4& chunk = *reinterpret_cast<uint4*>(&at[row][column]);
      chunk = finite_or_zero(chunk);
    });
  }

 private:
  // Eight threads take 128 adjacent bytes.
  template <int kThreads, class Visit>
  __device__ static void for_own_chunks(Visit visit) {
    static_assert(kRows % (kThreads / 8) == 0);
#pragma unroll
    for (int row = 0; row < kRows; row += kThreads / 8) {
#pragma unroll
      for (int first = 0; first < kColumns; first += 64) {
        const int column = first + threadIdx.x % 8 * 8;
        if (first + 64 <= kColumns || column < kColumns) visit(row + threadIdx.x / 8, column);
      }
    }
  }
};

// Adds to `sums` the product of the rows of `a` from `first_row` on, and the transpose of `b`.
template <int kStrips, int kCount, class A, class B>
__device__ inline void multiply_transposed(float (&sums)[kStrips][kCount], const A& a, int first_row,
                                           const B& b) {
#pragma unroll
  for (int term = 0; term < A::kColumns; term += 16) {
    unsigned left[kStrips][4], right[4];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      load_matrices(left[strip], &a.at[first_row + strip * kStripRows + lane() % 16][term + lane() / 16 * 8]);
    }
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      load_matrices(right, &b.at[2 * i + lane() % 8 + lane() / 16 * 8][term + lane() / 8 % 2 * 8]);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        mma(&sums[strip][i], left[strip], right[0], right[1]);
        mma(&sums[strip][i + 4], left[strip], right[2], right[3]);
      }
    }
  }
}

// Adds to `sums` the product of a matrix of `kTerms` columns, and the columns of `b` from `first_column` on.
// `load(to, strip, term)` gives 16 x 16 elements of that matrix.
template <int kTerms, int kStrips, int kCount, class Load, class B>
__device__ inline void multiply(float (&sums)[kStrips][kCount], Load load, const B& b, int first_column) {
#pragma unroll
  for (int term = 0; term < kTerms; term += 16) {
    unsigned left[kStrips][4], right[4];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) load(left[strip], strip, term);
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      load_transposed(right, &b.at[term + lane() % 16][0] + first_column + 2 * i + lane() / 16 * 8);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        mma(&sums[strip][i], left[strip], right[0], right[1]);
        mma(&sums[strip][i + 4], left[strip], right[2], right[3]);
      }
    }
  }
}

// The sums of an earlier product, rounded so that they can be the left factor of another.
template <int kStrips, int kCount>
struct Rounded {
  unsigned pairs[kStrips][kCount / 2];

  __device__ explicit Rounded(const float (&sums)[kStrips][kCount]) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) pairs[strip][i / 2] = pack(sums[strip][i], sums[strip][i + 1]);
    }
  }

  __device__ void operator()(unsigned (&to)[4], int strip, int term) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = pairs[strip][term / 4 + i];
  }
};

// The transpose of the columns of `matrix` from `first_column` on, as a left factor.
template <class M>
struct Transposed {
  const M& matrix;
  int first_column;

  __device__ void operator()(unsigned (&to)[4], int strip, int term) const {
    const int column = first_column + strip * kStripRows + lane() / 8 % 2 * 8;
    load_transposed(to, &matrix.at[term + lane() % 8 + lane() / 16 * 8][column]);
  }
};
