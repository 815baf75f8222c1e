// Convolution with a filter for each channel, which no matrix product suits.
#pragma once

#include <array>
#include <cstdint>

namespace pyshmem::core {

// One spatial axis. Output i reads the inputs from i * stride - before on, of which those outside are zero.
struct WindowAxis {
  int64_t inputs, outputs, taps, stride, dilation, before;
};

// Its arrays are dense, with three spatial axes, and all have their channels either first or last.
template <class T>
struct Depthwise {
  T* y;
  const T *x, *weight, *bias;
  int64_t images, channels;
  std::array<WindowAxis, 3> axes;

  void run_channels_first() const;
  void run_channels_last() const;
};

}  // namespace pyshmem::core
