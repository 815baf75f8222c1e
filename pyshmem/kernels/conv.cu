// One PE's share of ONNX Conv, channels first. Fewer than three spatial axes come as axes of length one.
#include "tile.cuh"

struct Axis {
  long inputs, outputs, taps, stride, dilation, before;

  __device__ long origin(long output) const { return output * stride - before; }
  __device__ bool holds(long input) const { return (unsigned long)input < (unsigned long)inputs; }
};

struct Geometry {
  long images, groups;
  long channels, filters;  // in each group
  Axis z, y, x;

  __device__ long inputs() const { return z.inputs * y.inputs * x.inputs; }
  __device__ long outputs() const { return z.outputs * y.outputs * x.outputs; }
  __device__ long terms() const { return channels * z.taps * y.taps * x.taps; }
};

// A place in the input, or a step between two. `offset` is the same in elements.
struct Point {
  long offset, z, y, x;
};

__device__ inline Point point(const Geometry& g, long channel, long z, long y, long x) {
  return {((channel * g.z.inputs + z) * g.y.inputs + y) * g.x.inputs + x, z, y, x};
}

// Where the window of one output pixel begins, which may be in the padding.
__device__ inline Point window(const Geometry& g, long image, long group, long pixel) {
  const long line = pixel / g.x.outputs;
  return point(g, (image * g.groups + group) * g.channels, g.z.origin(line / g.y.outputs),
               g.y.origin(line % g.y.outputs), g.x.origin(pixel % g.x.outputs));
}

// The step from the beginning of a window to what one of a filter's weights multiplies.
__device__ inline Point tap(const Geometry& g, long term) {
  const long line = term / g.x.taps, plane = line / g.y.taps;
  return point(g, plane / g.z.taps, plane % g.z.taps * g.z.dilation, line % g.y.taps * g.y.dilation,
               term % g.x.taps * g.x.dilation);
}

__device__ inline Real sample(const Geometry& g, const Element* input, const Point& from, const Point& step) {
  const bool inside = g.z.holds(from.z + step.z) && g.y.holds(from.y + step.y) && g.x.holds(from.x + step.x);
  return inside ? Real(input[from.offset + step.offset]) : Real(0);
}

constexpr int kThreadPixels = 8;
constexpr int kTilePixels = kLanes * kThreadPixels;

// Implicit GEMM: a block multiplies 64 filters by the windows of 128 pixels, unfolded only in shared memory.
extern "C" __global__ void __launch_bounds__(kThreads)
    conv_tiled(Element* __restrict__ output, const Element* __restrict__ input,
               const Element* __restrict__ weight, const Element* __restrict__ bias, const Geometry g) {
  __shared__ Line<kTileRows> weights[kDepth];
  __shared__ Line<kTilePixels> samples[kDepth];
  __shared__ Point taps[kThreads];

  // Neighbouring blocks take the same pixels, so that they share the input in cache.
  const long filter_tiles = (g.filters + kTileRows - 1) / kTileRows;
  const long first_filter = blockIdx.x % filter_tiles * kTileRows;
  const long group = blockIdx.x / filter_tiles % g.groups;
  const long first_pixel = blockIdx.x / filter_tiles / g.groups * kTilePixels;
  const long outputs = g.outputs(), pixels = g.images * outputs, terms = g.terms();

  const int column = threadIdx.x % kTilePixels;  // the pixel that this thread stages
  const long staged = min(first_pixel + column, pixels - 1);
  const Point from = window(g, staged / outputs, group, staged % outputs);
  weight += (group * g.filters + first_filter) * terms;

  Real sums[kThreadRows][kThreadPixels] = {};
  for (long first = 0; first < terms; first += kDepth) {
    if (first % kThreads == 0) {  // divisions are slow, so each thread decodes one tap for all
      taps[threadIdx.x] = tap(g, first + threadIdx.x);
      __syncthreads();
    }
    stage_transposed(weights, weight, terms, g.filters - first_filter, terms, first);
#pragma unroll
    for (int step = 0; step < kDepth; step += kThreads / kTilePixels) {
      const int line = step + threadIdx.x / kTilePixels;
      const long term = first + line;
      samples[line].at[column] = term < terms ? sample(g, input, from, taps[term % kThreads]) : Real(0);
    }
    __syncthreads();
    multiply_add(sums, weights, samples);
    __syncthreads();
  }

#pragma unroll
  for (int j = 0; j < kThreadPixels; ++j) {
    const long pixel = first_pixel + tile_column(j);
    const long offset = pixel / outputs * g.groups * g.filters * outputs + pixel % outputs;
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      if (pixel >= pixels || first_filter + tile_row(i) >= g.filters) continue;
      const long filter = group * g.filters + first_filter + tile_row(i);
      output[offset + filter * outputs] = Element(sums[i][j] + (bias ? Real(bias[filter]) : Real(0)));
    }
  }
}

// A thread for each output, for groups with too few filters to fill a tile, as in a depthwise convolution.
extern "C" __global__ void __launch_bounds__(kThreads)
    conv_direct(Element* __restrict__ output, const Element* __restrict__ input,
                const Element* __restrict__ weight, const Element* __restrict__ bias, const Geometry g) {
  const long index = long{blockIdx.x} * kThreads + threadIdx.x;
  const long plane = index / g.outputs(), filters = g.groups * g.filters;
  const long image = plane / filters, filter = plane % filters;
  if (image >= g.images) return;

  const Point from = window(g, image, filter / g.filters, index % g.outputs());
  weight += filter * g.terms();
  Real sum = 0;
  for (long channel = 0; channel < g.channels; ++channel) {
    for (long z = 0; z < g.z.taps; ++z) {
      for (long y = 0; y < g.y.taps; ++y) {
        for (long x = 0; x < g.x.taps; ++x) {
          const Point step = point(g, channel, z * g.z.dilation, y * g.y.dilation, x * g.x.dilation);
          sum += Real(*weight++) * sample(g, input, from, step);
        }
      }
    }
  }
  output[index] = Element(sum + (bias ? Real(bias[filter]) : Real(0)));
}
