// ONNX Conv of 16-bit floats on the tensor cores of Ampere and later, as an implicit GEMM: a block multiplies
// the windows of 128 pixels by TILE_FILTERS filters. The input and the weight are channels last, in aligned
// chunks of 8 channels (see chunks.cu). The output has either order.
#include "common/mma.cuh"
#include "ops/window.cuh"

struct Geometry {
  Windows windows;
  long groups;
  long channels, filters;  // in each group
};

constexpr int kMmaThreads = 128;  // 2 x 2 warps
constexpr int kPixels = 128, kFilters = TILE_FILTERS;
constexpr int kChunk = 8, kRowChunks = 4, kStageTerms = kChunk * kRowChunks, kStages = 3;
constexpr int kRowsAtOnce = kMmaThreads / kRowChunks;  // that the block's threads copy
constexpr int kWarpPixels = kPixels / 2, kWarpFilters = kFilters / 2;

template <int kRows>
struct Operand {
  uint4 chunks[kRows][kRowChunks];

  // Chunks are permuted, so that one from each of 8 adjacent rows covers all the banks.
  __device__ static int place(int row, int chunk) { return chunk ^ (row / 2 % kRowChunks); }

  __device__ void fetch(int row, int chunk, const Element* source, bool valid) {
    start_copy<Cache::L1>(&chunks[row][place(row, chunk)], source, valid);
  }

  __device__ void load(unsigned (&to)[4], int row, int chunk) const {
    load_matrices(to, &chunks[row][place(row, chunk)]);
  }
};

struct Stage {
  Operand<kPixels> samples;
  Operand<kFilters> weights;
};

using Sums = float[kWarpPixels / 16][kWarpFilters / 8][4];

// `pixel` and `filter` are the first of this warp's quarter of the tile.
__device__ inline void multiply_add(Sums& sums, const Stage& stage, int pixel, int filter) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int chunk = 0; chunk < kRowChunks; chunk += 2) {
    unsigned a[kWarpPixels / 16][4], b[4];
#pragma unroll
    for (int i = 0; i < kWarpPixels / 16; ++i) {
      stage.samples.load(a[i], pixel + 16 * i + lane % 16, chunk + lane / 16);
    }
#pragma unroll
    for (int j = 0; j < kWarpFilters / 16; ++j) {
      stage.weights.load(b, filter + 16 * j + lane % 8 + lane / 16 * 8, chunk + lane / 8 % 2);
#pragma unroll
      for (int i = 0; i < kWarpPixels / 16; ++i) {
        mma(sums[i][2 * j], a[i], b[0], b[1]);
        mma(sums[i][2 * j + 1], a[i], b[2], b[3]);
      }
    }
  }
}

// One thread's part in filling the stages: the same chunk of every 32nd row. It walks the taps without
// dividing.
struct TileLoader {
  struct Origin {
    const Element* address;
    int z, y, x;
  } origins[kPixels / kRowsAtOnce];
  const Element* weight;
  int row = threadIdx.x / kRowChunks, chunk = threadIdx.x % kRowChunks;
  int terms, filters;  // of a filter; in the tile
  int term = 0, channel = 0, z = 0, y = 0, x = 0;

  __device__ void advance(const Geometry& g, int by) {
    term += by;
    for (channel += by; channel >= int(g.channels); channel -= int(g.channels)) {
      if (++x < int(g.windows.x.taps)) continue;
      x = 0;
      if (++y < int(g.windows.y.taps)) continue;
      y = 0;
      ++z;
    }
  }

  __device__ static bool contains(const Axis& axis, int origin, int tap) {
    return unsigned(origin + tap * int(axis.dilation)) < unsigned(axis.inputs);
  }

  __device__ void fill(Stage& stage, const Geometry& g) {
    const Windows& w = g.windows;
    const long step = w.step(channel, z, y, x).offset;
#pragma unroll
    for (int i = 0; i < kPixels / kRowsAtOnce; ++i) {
      const Origin& from = origins[i];
      const bool inside = contains(w.z, from.z, z) & contains(w.y, from.y, y) & contains(w.x, from.x, x);
      stage.samples.fetch(row + i * kRowsAtOnce, chunk, from.address + step, inside & (term < terms));
    }
#pragma unroll
    for (int i = 0; i < kFilters / kRowsAtOnce; ++i) {
      const int filter = row + i * kRowsAtOnce;
      stage.weights.fetch(filter, chunk, weight + long{filter} * terms + term,
                          filter < filters && term < terms);
    }
    commit_copies();
    advance(g, kStageTerms);
  }
};

template <int kPending>
__device__ inline void await_stages() {
  await_copies<kPending>();
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kMmaThreads, kFilters == 32   ? 4
                                                          : kFilters == 64 ? 3
                                                                           : 2)
    conv_mma(Element* __restrict__ output, const Element* __restrict__ input,
             const Element* __restrict__ weight, const Element* __restrict__ bias, const Geometry g) {
  __shared__ union alignas(128) {
    Stage stages[kStages];
    Element results[kPixels][kFilters + 2];  // an odd count of words, so that columns span the banks
  } shared;

  // Neighbouring blocks take the same pixels, so that they share the input in cache.
  const Windows& w = g.windows;
  const long filter_tiles = (g.filters + kFilters - 1) / kFilters, tile = blockIdx.x % filter_tiles;
  const long group = blockIdx.x / filter_tiles % g.groups;
  const long first_filter = group * g.filters + tile * kFilters;
  const long first_pixel = blockIdx.x / filter_tiles / g.groups * kPixels;
  const long outputs = w.outputs(), depth = g.groups * g.filters;
  const int pixels = min(w.images * outputs - first_pixel, long{kPixels});
  const int filters = min(g.filters - tile * kFilters, long{kFilters});

  TileLoader loader;
  loader.terms = g.channels * w.taps();
  loader.filters = filters;
  loader.weight = weight + first_filter * loader.terms;
#pragma unroll
  for (int i = 0; i < kPixels / kRowsAtOnce; ++i) {
    const long pixel = first_pixel + min(loader.row + i * kRowsAtOnce, pixels - 1);
    const Point from = w.origin(pixel / outputs, group * g.channels, pixel % outputs);
    loader.origins[i] = {input + from.offset, int(from.z), int(from.y), int(from.x)};
  }
  loader.advance(g, loader.chunk * kChunk);

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int warp_pixel = warp % 2 * kWarpPixels, warp_filter = warp / 2 * kWarpFilters;
  Sums sums = {};
  for (int stage = 0; stage < kStages - 1; ++stage) loader.fill(shared.stages[stage], g);
  for (int term = 0, stage = 0; term < loader.terms; term += kStageTerms, stage = (stage + 1) % kStages) {
    await_stages<kStages - 2>();
    loader.fill(shared.stages[(stage + kStages - 1) % kStages], g);
    multiply_add(sums, shared.stages[stage], warp_pixel, warp_filter);
  }
  await_stages<0>();

  // The results pass through shared memory, to be written along the output's order.
#pragma unroll
  for (int j = 0; j < kWarpFilters / 8; ++j) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int filter = warp_filter + 8 * j + lane % 4 * 2 + k % 2;
      const float shift = bias && filter < filters ? float(bias[first_filter + filter]) : 0;
#pragma unroll
      for (int i = 0; i < kWarpPixels / 16; ++i) {
        shared.results[warp_pixel + 16 * i + lane / 4 + k / 2 * 8][filter] = Element(sums[i][j][k] + shift);
      }
    }
  }
  __syncthreads();
  if (OUTPUT_LAST) {
    const int filter = threadIdx.x % kFilters;
    if (filter >= filters) return;
    output += first_pixel * depth + first_filter + filter;
    for (int pixel = threadIdx.x / kFilters; pixel < pixels; pixel += kMmaThreads / kFilters) {
      output[pixel * depth] = shared.results[pixel][filter];
    }
  } else if (threadIdx.x < pixels) {
    const long pixel = first_pixel + threadIdx.x;
    output += (pixel / outputs * depth + first_filter) * outputs + pixel % outputs;
    for (int filter = 0; filter < filters; ++filter)
      output[filter * outputs] = shared.results[threadIdx.x][filter];
  }
}
