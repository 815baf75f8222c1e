#include "operand.h"

#include <algorithm>
#include <limits>

#include "torch_interface.h"

namespace pyshmem::core {
namespace {

PyTypeObject* cupy_type = nullptr;  // known once one has been seen

std::optional<Word> word_type(const PyArray_Descr* dtype) {
  const auto size = PyDataType_ELSIZE(dtype);
  if ((size != 4 && size != 8) || !PyArray_ISNBO(dtype->byteorder)) return {};
  const bool wide = size == 8;
  if (PyTypeNum_ISSIGNED(dtype->type_num)) return wide ? Word::Int64 : Word::Int32;
  if (PyTypeNum_ISUNSIGNED(dtype->type_num)) return wide ? Word::Uint64 : Word::Uint32;
  if (PyTypeNum_ISFLOAT(dtype->type_num)) return wide ? Word::Float64 : Word::Float32;
  return {};
}

// The common cases. All others, errors included, are left to Python.
std::optional<u64> quick_bits(PyObject* value, Word word) {
  if (PyFloat_CheckExact(value)) {
    const double number = PyFloat_AS_DOUBLE(value);
    if (word == Word::Float64) return bit_cast<u64>(number);
    if (word == Word::Float32 && std::abs(number) <= std::numeric_limits<float>::max()) {
      return bit_cast<u64>(float(number));
    }
    return {};
  }
  if (!PyLong_CheckExact(value)) return {};
  int overflow;
  const i64 number = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (overflow) return {};
  return with_type(word, [&]<class T>(T) -> std::optional<u64> {
    if constexpr (std::is_integral_v<T>) {
      if (!std::in_range<T>(number)) return {};
    }
    return bit_cast<u64>(T(number));
  });
}

bool overlaps_itself(const View& view) {
  std::vector<std::pair<u64, u64>> axes;  // stride and extent
  for (int i = 0; view.count && i < view.ndim; ++i) {
    if (view.shape[i] > 1) axes.emplace_back(std::abs(view.strides[i]), view.shape[i]);
  }
  std::ranges::sort(axes);
  // In any slice of an array, each axis steps over all that the shorter ones span.
  u64 span = view.itemsize;
  bool nested = true;
  for (const auto& [stride, extent] : axes) nested &= stride >= span, span += stride * (extent - 1);
  if (nested || view.count * view.itemsize > span) return !nested;

  std::vector<u64> offsets{0};
  for (const auto& [stride, extent] : axes) {
    for (u64 i = 0, inner = offsets.size(); i < inner * (extent - 1); ++i)
      offsets.push_back(offsets[i] + stride);
  }
  std::ranges::sort(offsets);
  return std::ranges::adjacent_find(offsets, [&](u64 a, u64 b) { return b - a < view.itemsize; }) !=
         offsets.end();
}

}  // namespace

void Operand::replace(nb::object array) {
  owned_ = std::move(array);
  plain_tensor_ = allocated_by_torch_ = false;
  PyArray_Check(owned_.ptr()) ? take_numpy(owned_.ptr()) : take_cupy(owned_.ptr());
}

void Operand::materialize() {
  if (object) return;
  Py_INCREF(dtype);
  PyObject* array = PyArray_Empty(0, nullptr, dtype, 0);
  if (!array) throw nb::python_error();
  std::memcpy(PyArray_DATA(reinterpret_cast<PyArrayObject*>(array)), &scalar_, view.itemsize);
  replace(nb::steal(array));
}

nb::object Operand::array() const {
  return plain_tensor_ ? callbacks().require_array(nb::handle(foreign_), "operand") : nb::borrow(object);
}

Word Operand::require_word(const char* call) const {
  if (const auto word = word_type(dtype)) return *word;
  throw_error(ErrorKind::Type, call, " does not exist for dtype ", dtype_text(),
              ": it takes 32- and 64-bit integers and floats, in this machine's byte order");
}

void Operand::take_cupy(PyObject* array_object) {
  static const auto intern = [](const char* name) { return nb::handle(PyUnicode_InternFromString(name)); };
  static const nb::handle kData = intern("data"), kPtr = intern("ptr"), kDevice = intern("device_id"),
                          kShape = intern("shape"), kStrides = intern("strides"), kDtype = intern("dtype"),
                          kContiguous = intern("_c_contiguous");
  if (!cupy_type)
    cupy_type = reinterpret_cast<PyTypeObject*>(nb::module_::import_("cupy").attr("ndarray").ptr());
  const nb::handle array(array_object);
  const nb::object data = array.attr(kData);
  const bool contiguous = nb::getattr(array, kContiguous, Py_False).is(Py_True);  // spares building a tuple
  const nb::tuple shape(array.attr(kShape)),
      strides(contiguous ? nb::tuple() : nb::tuple(array.attr(kStrides)));
  if (shape.size() > NPY_MAXDIMS)
    throw_error(ErrorKind::Value, "an array may have at most ", NPY_MAXDIMS, " axes");
  object = array_object;
  owned_dtype_ = array.attr(kDtype);
  dtype = reinterpret_cast<PyArray_Descr*>(owned_dtype_.ptr());
  view = {reinterpret_cast<char*>(nb::cast<u64>(data.attr(kPtr))),
          int(shape.size()),
          shape_,
          strides_,
          u64(PyDataType_ELSIZE(dtype)),
          1,
          true};
  for (int i = view.ndim - 1; i >= 0; --i) {
    shape_[i] = nb::cast<long>(shape[i]);
    strides_[i] = contiguous ? view.count * view.itemsize : nb::cast<long>(strides[i]);
    view.contiguous &= shape_[i] == 1 || u64(strides_[i]) == view.count * view.itemsize;
    view.count *= shape_[i];
  }
  on_gpu = writable = true;
  gpu_ordinal = nb::cast<int>(data.attr(kDevice));
}

// It declines whatever is unusual, an empty tensor or one that has lost its memory too.
bool Operand::take_tensor(PyObject* given) {
  TorchInterface* const torch = TorchInterface::get();
  auto tensor = torch ? torch->describe(given) : std::nullopt;
  if (!tensor || tensor->shape.size() > NPY_MAXDIMS) return false;
  view = {tensor->data, int(tensor->shape.size()), shape_, strides_, u64(PyDataType_ELSIZE(tensor->dtype)), 1,
          true};
  u64 last = tensor->offset;
  for (int i = view.ndim - 1; i >= 0; --i) {
    const u64 stride = nb::cast<u64>(tensor->strides[i]);
    shape_[i] = nb::cast<long>(tensor->shape[i]);
    strides_[i] = stride * view.itemsize;
    view.contiguous &= shape_[i] == 1 || stride == view.count;
    view.count *= shape_[i];
    last += (shape_[i] - 1) * stride;
  }
  if (!view.count || !view.data || (last + 1) * view.itemsize > tensor->storage_bytes) return false;
  owned_ = std::move(tensor->storage);
  object = owned_.ptr(), foreign_ = given, dtype = tensor->dtype;
  gpu_ordinal = tensor->gpu_ordinal, on_gpu = gpu_ordinal >= 0;
  writable = plain_tensor_ = true;
  allocated_by_torch_ = tensor->allocated_by_torch;
  return true;
}

void Operand::take_other(PyObject* other, const char* role) {
  if (Py_TYPE(other) == cupy_type) return take_cupy(other);
  if (take_tensor(other)) return;
  take_converted(other, callbacks().require_array(nb::handle(other), role));
}

void Operand::take_converted(PyObject* given, nb::object array) {
  if (array.ptr() != given) foreign_ = given;
  if (foreign_) {
    TorchInterface::load_if_tensor(given);
    // Converting has made its dtype known. As an array, a GPU's tensor would be held past its call.
    if (take_tensor(given)) return;
  }
  replace(std::move(array));
}

void Operand::examine_target() const {
  if (!writable) throw_error(ErrorKind::Value, "the target is read-only");
  if (!view.contiguous && overlaps_itself(view)) {
    throw_error(ErrorKind::Value, "elements of the target (shape ", view.shape_text(),
                ") share memory, as after expand or broadcast_to, so it cannot be written");
  }
  if (plain_tensor_ || (!foreign_ && !PyDataType_HASFIELDS(dtype))) return;
  callbacks().check_target(nb::handle(foreign_ ? foreign_ : object), nb::handle(object));
}

// Symmetric memory is CuPy's too, whatever views it, unless it was allocated as a tensor.
StreamScope::Libraries Operand::foreign_libraries(const Job& job) const {
  static const nb::handle kOwnMark = PyUnicode_InternFromString("_pyshmem_tensor");
  if (!plain_tensor_ && !nb::cast<bool>(callbacks().is_tensor(nb::handle(foreign_))))
    return StreamScope::kCupy;
  const bool symmetric = job.gpu && job.gpu->context.heap->within_own_part(view.data);
  if (!symmetric) return StreamScope::kTorch;
  const nb::object storage = plain_tensor_ ? owned_ : nb::handle(foreign_).attr("untyped_storage")();
  return nb::hasattr(storage, kOwnMark) ? StreamScope::kTorch : StreamScope::kBoth;
}

void Operand::report_write() const {
  plain_tensor_ ? TorchInterface::get()->note_write(foreign_)
                : void(callbacks().note_write(nb::handle(foreign_)));
}

void Operand::take_same(const Operand& target) {
  view = target.view;
  view.shape = std::copy_n(target.shape_, view.ndim, shape_) - view.ndim;
  view.strides = std::copy_n(target.strides_, view.ndim, strides_) - view.ndim;
  owned_ = target.owned_;
  object = target.object, foreign_ = target.foreign_, dtype = target.dtype;
  gpu_ordinal = target.gpu_ordinal, on_gpu = target.on_gpu;
  writable = plain_tensor_ = true;
  allocated_by_torch_ = target.allocated_by_torch_;
}

void Operand::take_source(PyObject* source, const Operand& target) {
  if (Py_TYPE(source) == cupy_type) return take_cupy(source);
  if (source == target.foreign_ && target.plain_tensor_) return take_same(target);
  if (take_tensor(source)) return;
  const auto word = word_type(target.dtype);
  if (const auto bits = word ? quick_bits(source, *word) : std::nullopt) {
    scalar_ = *bits;
    view = {reinterpret_cast<char*>(&scalar_), 0, nullptr, nullptr, width_of(*word), 1, true};
    dtype = target.dtype;
    object = nullptr;
    on_gpu = writable = false;
    return;
  }
  take_converted(source, callbacks().as_source(nb::handle(source),
                                               nb::handle(reinterpret_cast<PyObject*>(target.dtype))));
}

void Operand::compare_dtypes(const Operand& target) const {
  if (PyArray_EquivTypes(dtype, target.dtype)) return;
  throw_error(ErrorKind::Type, "the source has dtype ", dtype_text(), " and the target ",
              target.dtype_text());
}

void not_symmetric(const Heap* heap, const Operand& operand, const char* role) {
  const bool was = heap && heap->within_own_part(operand.view.data);
  throw_error(ErrorKind::Value, "the ", role, " (shape ", operand.view.shape_text(), ", ",
              operand.dtype_text(), ") ",
              was ? "has been freed, or reaches outside its symmetric array"
                  : "is not symmetric: it must be a view of an array that pyshmem allocated on this PE. "
                    "Slices are views, but indexing with a list, an array or a mask makes a copy");
}

i64 integer_slowly(PyObject* object, const char* role) {
  if (!PyIndex_Check(object))
    throw_error(ErrorKind::Type, role, " must be an integer, not ", type_name(object));
  int overflow;
  const i64 value = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (overflow) throw_error(ErrorKind::Value, role, " ", str(object), " is out of range");
  if (value == -1 && PyErr_Occurred()) throw nb::python_error();
  return value;
}

SymmetricWord::SymmetricWord(const Job& job, const char* call, PyObject* object, const char* role)
    : operand(object, role), address(operand.view.data), word(operand.require_word(call)) {
  if (operand.view.count != 1) {
    throw_error(ErrorKind::Value, "the ", role, " of ", call,
                " must be one element, such as a[3:4], not shape ", operand.view.shape_text());
  }
  heap = symmetric_heap(job, operand, role);
  if (reinterpret_cast<u64>(address) & (width_of(word) - 1)) {
    throw_error(ErrorKind::Value, "the ", role, " of ", call, " is misaligned: address ",
                static_cast<void*>(address), " is no multiple of ", width_of(word));
  }
}

u64 SymmetricWord::bits(PyObject* value) const {
  if (const auto quick = quick_bits(value, word)) return *quick;
  return nb::cast<u64>(
      callbacks().as_bits(nb::handle(value), nb::handle(reinterpret_cast<PyObject*>(operand.dtype))));
}

nb::object SymmetricWord::number(u64 bits) const {
  return with_type(word, [&]<class T>(T) { return nb::cast(bit_cast<T>(bits)); });
}

void SymmetricWord::require_signal() const {
  if (word != Word::Uint64)
    throw_error(ErrorKind::Type, "a signal has dtype uint64, not ", operand.dtype_text());
}

void SymmetricWord::require_support(const char* call, Atomic op) const {
  if (is_bitwise(op) && is_float(word))
    throw_error(ErrorKind::Type, call, " does not exist for dtype ", operand.dtype_text());
  if (op != Atomic::Fetch) operand.require_writable();
}

void bind_operands(nb::module_& module) {
  module.def("require_writable",
             [](nb::handle target) { Operand(target.ptr(), "target").require_writable(); });
}

}  // namespace pyshmem::core
