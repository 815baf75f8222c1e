// The loops of the tensor operations on the CPU that NumPy would need several passes for.
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>

#include "csrc/ops/convolution.h"
#include "csrc/ops/depthwise.h"
#include "csrc/ops/softmax.h"
#include "csrc/ops/vectors.h"
#include "python.h"

namespace pyshmem::core {
namespace {

template <class T, size_t Axes>
using Dense = nb::ndarray<T, nb::ndim<Axes>, nb::c_contig, nb::device::cpu>;
using Steps = std::array<int64_t, 3>;

using Table = Dense<const int64_t, 1>;

template <class T>
void convolve(nb::ndarray<T, nb::device::cpu> y, nb::ndarray<const T, nb::device::cpu> x,
              Dense<const T, 4> panels, Dense<const T, 1> bias, Table places, Table origins, Table offsets,
              int64_t filter_step, int64_t group_step, int max_threads) {
  const auto all = [](const Table& table) { return std::span(table.data(), table.size()); };
  const int64_t groups = panels.shape(0), filters = bias.size() / groups, width = panels.shape(3);
  const Convolution<T> problem{y.data(),     x.data(), panels.data(), bias.data(), all(places), all(origins),
                               all(offsets), groups,   filters,       filter_step, group_step,  width};
  const nb::gil_scoped_release released;
  problem.run(max_threads);
}

// The arrays' axes are in their order in memory.
template <class T>
void depthwise(Dense<T, 5> y, Dense<const T, 5> x, Dense<const T, 4> weight, Dense<const T, 1> bias,
               bool channels_last, Steps strides, Steps dilations, Steps before) {
  Depthwise<T> problem{
      y.data(), x.data(), weight.data(), bias.data(), int64_t(y.shape(0)), int64_t(bias.size()), {}};
  for (size_t i = 0, axis = !channels_last; i < problem.axes.size(); ++i, ++axis) {
    const int64_t inputs = x.shape(1 + axis), outputs = y.shape(1 + axis), taps = weight.shape(axis);
    problem.axes[i] = {inputs, outputs, taps, strides[i], dilations[i], before[i]};
  }
  const nb::gil_scoped_release released;
  channels_last ? problem.run_channels_last() : problem.run_channels_first();
}

// `scores` has a row for each peak and total, and for each of the factors that it leaves in `decays`.
template <class T>
void softmax_step(Dense<T, 3> scores, Dense<T, 3> peaks, Dense<T, 3> totals, Dense<T, 3> decays) {
  const nb::gil_scoped_release released;
  for (size_t row = 0, keys = scores.shape(2); row < peaks.size(); ++row)
    decays.data()[row] =
        exponentiate(scores.data() + row * keys, keys, peaks.data()[row], totals.data()[row]);
}

// A converted copy of a result would be written in vain.
template <class T>
void bind_for(nb::module_& module) {
  const auto same = nb::arg().noconvert();
  module.def("convolve", convolve<T>, same, same, same, same, same, same, same, nb::arg(), nb::arg(),
             nb::arg());
  module.def("convolve_depthwise", depthwise<T>, same, same, same, same, nb::arg(), nb::arg(), nb::arg(),
             nb::arg());
  module.def("softmax_step", softmax_step<T>, same, same, same, same);
}

}  // namespace

void bind_arithmetic(nb::module_& module) {
  module.def("vector_bytes", vector_bytes);
  bind_for<float>(module);
  bind_for<double>(module);
}

}  // namespace pyshmem::core
