#include "stream_scope.h"

#include "eager.h"
#include "runtime.h"
#include "torch_interface.h"

namespace pyshmem::core {
namespace {

thread_local StreamScope* choosing = nullptr;

}  // namespace

bool StreamScope::may_differ() {
  static const nb::handle torch = PyUnicode_InternFromString("torch.cuda");
  return !choosing && is_imported(torch);
}

nb::handle StreamScope::chosen_stream() { return choosing ? choosing->stream_ : nb::handle(); }

// These are the cases in which no other stream needs ordering with the call.
bool StreamScope::choose_without_python(unsigned libraries) {
  TorchInterface* const torch = TorchInterface::get();
  const Runtime* const runtime = CurrentRuntime::if_any();
  if (!torch || !torch->uses_gpu() || !runtime || !runtime->job.gpu) return false;
  TorchInterface::Stream stream = torch->current_stream(runtime->job.gpu->context.device->ordinal());
  nb::object of_cupy = runtime->stream_getter();
  const cuda::Stream cupy_stream = Runtime::pointer_of(of_cupy);
  const bool same = stream.pointer == cupy_stream;
  if (StreamPath::capturing(stream.pointer) || (!same && (cupy_stream || libraries != kTorch))) return false;
  stream_ = std::move(same ? of_cupy : stream.for_core), choosing = this;
  return true;
}

void StreamScope::share_with_cupy() {
  if (!chosen_stream()) return;
  StreamScope& scope = *std::exchange(choosing, nullptr);
  scope.stream_.reset();
  scope.open(nb::int_(unsigned{kTorch}));
}

void StreamScope::open(nb::handle touched) {
  const Runtime* runtime = CurrentRuntime::if_any();
  const int ordinal = runtime && runtime->job.gpu ? runtime->job.gpu->context.device->ordinal() : -1;
  if (nb::object ending = callbacks().join_streams(ordinal, touched); !ending.is_none())
    ending_ = std::move(ending), choosing = this;
}

// Only a lost CUDA context makes it fail, and the next call meets that too.
void StreamScope::close() {
  choosing = nullptr;
  if (!ending_) return;
  const nb::error_scope pending;
  if (!nb::steal(call_eagerly(ending_.ptr(), nb::tuple().ptr(), nullptr)))
    PyErr_WriteUnraisable(ending_.ptr());
}

void bind_stream_scope(nb::module_& module) {
  module.def("enter", [](nb::handle function, nb::tuple arguments, nb::dict keywords) {
    const StreamScope scope(arguments, keywords);
    PyObject* result = call_eagerly(function.ptr(), arguments.ptr(), keywords.ptr());
    if (!result) throw nb::python_error();
    return nb::steal(result);
  });
  // torch.compile would take over even a wrapper's frame, so this method has none. The `partial` is for
  // pybind11, which does not count a compiled function as overriding a virtual one.
  module.def("eager_method", [](nb::handle function) {
    const nb::object call = nb::module_::import_("functools").attr("partial")(eager(function));
    PyObject* method = PyInstanceMethod_New(call.ptr());
    if (!method) throw nb::python_error();
    return nb::steal(method);
  });
  module.def("exchange_capture_mode", [](int mode) {
    cuda::load_driver();
    cuda::cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
  });
}

}  // namespace pyshmem::core
