// Orders a call with PyTorch's current stream as well as CuPy's; _base/streams.py says how.
#pragma once

#include "callbacks.h"

namespace pyshmem::core {

// While one lives, the call has a stream, which `Runtime::call_stream` gives. Within one that has had to
// choose, others do nothing.
class StreamScope {
 public:
  // A set of the libraries whose memory on the GPU a call touches, as in _base/streams.py.
  enum Libraries : unsigned { kNone = 0, kCupy = 1, kTorch = 2, kBoth = 3 };

  explicit StreamScope(unsigned libraries = kCupy) {
    if (libraries && may_differ() && !choose_without_python(libraries)) open(nb::int_(libraries));
  }
  // For a call whose arguments have not been looked at.
  StreamScope(nb::handle arguments, nb::handle keywords) {
    share_with_cupy();
    if (may_differ()) open(nb::make_tuple(arguments, keywords));
  }
  StreamScope(const StreamScope&) = delete;
  ~StreamScope() {
    if (stream_ || ending_) close();
  }

  // The call's stream, or null if it is whichever is CuPy's current one.
  static nb::handle chosen_stream();

  // The callbacks that make temporary copies. They work on CuPy's current stream, so this makes it the
  // call's.
  static const Callbacks& staging() { return share_with_cupy(), callbacks(); }

 private:
  static bool may_differ();
  static void share_with_cupy();
  bool choose_without_python(unsigned libraries);
  void open(nb::handle touched);
  void close();

  nb::object stream_, ending_;
};

void bind_stream_scope(nb::module_& module);

}  // namespace pyshmem::core
