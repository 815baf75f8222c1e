#pragma GCC optimize("O3")

#include "csrc/ops/depthwise.h"

#include <algorithm>
#include <vector>

#include "csrc/common/clones.h"

namespace pyshmem::core {
namespace {

template <class T>
struct Term {
  const T *pixel, *factors;
};

// The input that a tap of an output reads, or -1.
[[gnu::always_inline]] inline int64_t source_of(const WindowAxis& axis, int64_t output, int64_t tap) {
  const int64_t at = output * axis.stride - axis.before + tap * axis.dilation;
  return 0 <= at && at < axis.inputs ? at : -1;
}

// With a constant count, the sums stay in registers.
template <int64_t Count, class T>
[[gnu::always_inline]] inline void sum_channels(T* y, const std::vector<Term<T>>& terms, const T* bias,
                                                int64_t first) {
  T sums[Count];
  for (int64_t i = 0; i < Count; ++i) sums[i] = bias[first + i];
  for (const auto [pixel, factors] : terms) {
    for (int64_t i = 0; i < Count; ++i) sums[i] += pixel[first + i] * factors[first + i];
  }
  for (int64_t i = 0; i < Count; ++i) y[first + i] = sums[i];
}

// Fills a line of outputs along the last axis. `lines` has the input's for each tap on the other axes.
template <class T>
PYSHMEM_CLONED void convolve_line(T* y, const std::vector<Term<T>>& lines, const T* zeros, const T* bias,
                                  int64_t channels, const WindowAxis& axis) {
  constexpr int64_t kTile = 128 / sizeof(T), kShortTile = kTile / 4;
  std::vector<Term<T>> terms(lines.size() * axis.taps);
  for (int64_t output = 0; output < axis.outputs; ++output, y += channels) {
    auto term = terms.begin();
    for (const auto [line, factors] : lines) {
      for (int64_t tap = 0; tap < axis.taps; ++tap) {
        const int64_t at = source_of(axis, output, tap);
        *term++ = {line && at >= 0 ? line + at * channels : zeros, factors + tap * channels};
      }
    }
    int64_t first = 0;
    for (; first + kTile <= channels; first += kTile) sum_channels<kTile>(y, terms, bias, first);
    for (; first + kShortTile <= channels; first += kShortTile)
      sum_channels<kShortTile>(y, terms, bias, first);
    for (; first < channels; ++first) sum_channels<1>(y, terms, bias, first);
  }
}

// The same for one channel, along which the vectors then run.
template <class T>
PYSHMEM_CLONED void convolve_row(T* __restrict y, const std::vector<Term<T>>& lines, T bias,
                                 const WindowAxis& axis) {
  const int64_t stride = axis.stride;
  for (int64_t i = 0; i < axis.outputs; ++i) y[i] = bias;
  for (int64_t tap = 0; tap < axis.taps; ++tap) {
    const int64_t shift = tap * axis.dilation - axis.before;
    const auto outputs_before = [&](int64_t input) {
      return std::clamp<int64_t>((input - shift + stride - 1) / stride, 0, axis.outputs);
    };
    const int64_t first = outputs_before(0), stop = outputs_before(axis.inputs);
    for (const auto [line, factors] : lines) {
      const T factor = factors[tap];
      if (line && stride == 1) {
        for (int64_t i = first; i < stop; ++i) y[i] += line[i + shift] * factor;
      } else if (line) {
        for (int64_t i = first; i < stop; ++i) y[i] += line[i * stride + shift] * factor;
      }
    }
  }
}

// Calls `convolve` with each line of one image's outputs, and the lines that it reads. A pixel has `depth`
// values.
template <class T, class Convolve>
void for_lines(T* y, const T* x, const T* weight, int64_t depth, const std::array<WindowAxis, 3>& axes,
               Convolve convolve) {
  const auto& [deep, down, across] = axes;
  std::vector<Term<T>> lines(deep.taps * down.taps);
  for (int64_t line = 0; line < deep.outputs * down.outputs; ++line) {
    for (int64_t tap = 0; tap < deep.taps * down.taps; ++tap) {
      const int64_t plane = source_of(deep, line / down.outputs, tap / down.taps);
      const int64_t row = source_of(down, line % down.outputs, tap % down.taps);
      lines[tap] = {plane < 0 || row < 0 ? nullptr : x + (plane * down.inputs + row) * across.inputs * depth,
                    weight + tap * across.taps * depth};
    }
    convolve(y + line * across.outputs * depth, lines);
  }
}

WindowAxis product_of(const std::array<WindowAxis, 3>& axes) {
  const auto& [a, b, c] = axes;
  return {
      a.inputs * b.inputs * c.inputs, a.outputs * b.outputs * c.outputs, a.taps * b.taps * c.taps, 0, 0, 0};
}

}  // namespace

template <class T>
void Depthwise<T>::run_channels_first() const {
  const WindowAxis all = product_of(axes);
  for (int64_t i = 0; i < images * channels; ++i) {
    for_lines(y + i * all.outputs, x + i * all.inputs, weight + i % channels * all.taps, 1, axes,
              [&](T* row, const auto& lines) { convolve_row(row, lines, bias[i % channels], axes[2]); });
  }
}

template <class T>
void Depthwise<T>::run_channels_last() const {
  const WindowAxis all = product_of(axes);
  const std::vector<T> zeros(channels);
  for (int64_t i = 0; i < images; ++i) {
    for_lines(y + i * all.outputs * channels, x + i * all.inputs * channels, weight, channels, axes,
              [&](T* line, const auto& lines) {
                convolve_line(line, lines, zeros.data(), bias, channels, axes[2]);
              });
  }
}

template struct Depthwise<float>;
template struct Depthwise<double>;

}  // namespace pyshmem::core
