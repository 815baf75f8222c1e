#include "torch_interface.h"

#include "callbacks.h"
#include "eager.h"

namespace pyshmem::core {
namespace {

constexpr size_t kMaxStreams = 256;  // PyTorch's pools hold fewer, but a program may wrap any number.

// An attribute's name, made once.
struct Name : nb::handle {
  Name(const char* text) : nb::handle(PyUnicode_InternFromString(text)) {}
};

bool is_true(const nb::object& value) { return value.is(Py_True); }

}  // namespace

TorchInterface::TorchInterface(const nb::dict& parts)
    : tensor_type_(parts["tensor_type"]),
      parameter_type_(parts["parameter_type"]),
      strided_(parts["strided"]),
      dtypes_(parts["dtypes"]),
      is_tracing_(parts["is_tracing"]),
      dispatch_modes_(parts["dispatch_modes"]),
      function_modes_(parts["function_modes"]),
      without_function_modes_(eager(parts["without_function_modes"])),
      increment_version_(parts["increment_version"]),
      raw_stream_(parts["raw_stream"]),
      stream_objects_(eager(parts["stream_objects"])) {}

// The instance is never destroyed, since the core may need it until the process ends.
void TorchInterface::load_if_tensor(nb::handle object) {
  static const Name kTorch = "torch";
  static bool asked = false;
  if (asked || !is_imported(kTorch) || !is_true(callbacks().is_tensor(object))) return;
  asked = true;
  if (const nb::object parts = callbacks().torch_interface(); !parts.is_none())
    instance_ = new TorchInterface(nb::borrow<nb::dict>(parts));
}

std::optional<TorchInterface::Tensor> TorchInterface::describe(nb::handle object) {
  static const Name kEnter = "__enter__", kExit = "__exit__";
  if (!object.type().is(tensor_type_) && !object.type().is(parameter_type_)) return {};
  if (is_true(is_tracing_()) || nb::cast<int>(dispatch_modes_())) return {};
  if (!nb::cast<int>(function_modes_())) return read(object);

  // A mode such as set_default_device's would run Python code for each attribute.
  const nb::object guard = without_function_modes_();
  if (guard.is_none()) return {};
  guard.attr(kEnter)();
  std::optional<Tensor> tensor = read(object);
  guard.attr(kExit)(nb::none(), nb::none(), nb::none());
  return tensor;
}

std::optional<TorchInterface::Tensor> TorchInterface::read(nb::handle tensor) {
  static const Name kDtype = "dtype", kLayout = "layout", kNested = "is_nested", kCuda = "is_cuda",
                    kCpu = "is_cpu", kConj = "is_conj", kNeg = "is_neg", kZero = "_is_zerotensor",
                    kStorage = "untyped_storage", kShape = "shape", kStride = "stride", kData = "data_ptr",
                    kOffset = "storage_offset", kBytes = "nbytes", kDevice = "get_device",
                    kResizable = "resizable", kRecord = "record_stream";
  try {
    PyObject* const dtype = PyDict_GetItem(dtypes_.ptr(), nb::object(tensor.attr(kDtype)).ptr());
    const bool on_gpu = is_true(tensor.attr(kCuda));
    if (!dtype || !(on_gpu || is_true(tensor.attr(kCpu))) || !nb::object(tensor.attr(kLayout)).is(strided_) ||
        is_true(tensor.attr(kNested)) || is_true(tensor.attr(kConj)()) || is_true(tensor.attr(kNeg)()) ||
        is_true(tensor.attr(kZero)()))
      return {};
    const nb::object storage = tensor.attr(kStorage)();
    Tensor found{storage,
                 nb::borrow<nb::tuple>(nb::object(tensor.attr(kShape))),
                 nb::borrow<nb::tuple>(tensor.attr(kStride)()),
                 reinterpret_cast<PyArray_Descr*>(dtype),
                 reinterpret_cast<char*>(nb::cast<u64>(tensor.attr(kData)())),
                 nb::cast<u64>(tensor.attr(kOffset)()),
                 nb::cast<u64>(storage.attr(kBytes)()),
                 on_gpu ? nb::cast<int>(tensor.attr(kDevice)()) : -1,
                 on_gpu && is_true(storage.attr(kResizable)())};
    if (on_gpu) tensor.attr(kRecord)(current_stream(found.gpu_ordinal).for_torch);
    return found;
  } catch (nb::python_error&) {
    return {};  // The general path meets the same error, and explains it.
  }
}

void TorchInterface::note_write(nb::handle tensor) const { increment_version_(nb::make_tuple(tensor)); }

TorchInterface::Stream TorchInterface::current_stream(int ordinal) {
  const std::pair key(ordinal, cuda::Stream(nb::cast<u64>(raw_stream_(ordinal))));
  if (const auto found = streams_.find(key); found != streams_.end()) return found->second;
  const nb::tuple objects(stream_objects_(ordinal));
  if (streams_.size() >= kMaxStreams) streams_.clear();
  return streams_[key] = {key.second, objects[0], objects[1]};
}

}  // namespace pyshmem::core
