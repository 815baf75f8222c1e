// Python's arguments, checked and turned into addresses and numbers.
#pragma once

#include "runtime.h"

namespace pyshmem::core {

class Operand {
 public:
  // A NumPy or CuPy array, or whatever _base/operands.py can make one of. `role` names it in errors.
  Operand(PyObject* object, const char* role) {
    PyArray_CheckExact(object) ? take_numpy(object) : take_other(object, role);
  }

  // A source, which may also be a Python scalar or list: those are taken in the target's dtype.
  Operand(PyObject* object, const Operand& target) {
    PyArray_CheckExact(object) ? take_numpy(object) : take_source(object, target);
  }

  Operand(const Operand&) = delete;

  // Takes another array in this one's place.
  void replace(nb::object array);
  // Gives a scalar an object.
  void materialize();
  // It as a NumPy or CuPy array.
  nb::object array() const;

  std::string dtype_text() const { return str(reinterpret_cast<PyObject*>(dtype)); }
  Word require_word(const char* call) const;

  View view;
  PyArray_Descr* dtype;
  PyObject* object;  // keeps the memory alive; null for a scalar, whose bytes are held here
  bool on_gpu, writable;
  int gpu_ordinal;

  void require_dtype_of(const Operand& target) const {
    if (dtype != target.dtype) [[unlikely]]
      compare_dtypes(target);
  }

  // Every call asks this of its target: whether writing the elements' bytes assigns those elements, and no
  // more.
  void require_writable() const {
    if (!writable || !view.contiguous || foreign_ || dtype->type_num == NPY_VOID) [[unlikely]]
      examine_target();
  }

  // Tells its library, if that keeps count, that the call changes this PE's copy.
  void note_write() const {
    if (foreign_) [[unlikely]]
      report_write();
  }

  // Whether its library keeps the memory for as long as the call's stream needs it.
  bool kept_by_torch() const { return allocated_by_torch_; }

  // The libraries through which a program may reach it on the GPU, as a StreamScope takes them.
  u32 libraries(const Job& job) const {
    return !on_gpu ? StreamScope::kNone : foreign_ ? foreign_libraries(job) : StreamScope::kCupy;
  }

 private:
  void take_numpy(PyObject* array_object) {
    auto* array = reinterpret_cast<PyArrayObject*>(array_object);
    object = array_object;
    dtype = PyArray_DESCR(array);
    view = {PyArray_BYTES(array),
            PyArray_NDIM(array),
            PyArray_DIMS(array),
            PyArray_STRIDES(array),
            u64(PyDataType_ELSIZE(dtype)),
            1,
            bool(PyArray_IS_C_CONTIGUOUS(array))};
    for (int i = 0; i < view.ndim; ++i) view.count *= view.shape[i];
    on_gpu = false;
    writable = PyArray_ISWRITEABLE(array);
  }

  void take_cupy(PyObject* array);
  bool take_tensor(PyObject* tensor);
  void take_other(PyObject* other, const char* role);
  void take_source(PyObject* source, const Operand& target);
  void take_same(const Operand& target);
  void take_converted(PyObject* given, nb::object array);
  void compare_dtypes(const Operand& target) const;
  void examine_target() const;
  void report_write() const;
  StreamScope::Libraries foreign_libraries(const Job& job) const;

  PyObject* foreign_ = nullptr;  // what the caller passed, if that is no array of NumPy's or CuPy's
  bool plain_tensor_ = false;    // `object` is the storage of `foreign_`.
  bool allocated_by_torch_ = false;
  nb::object owned_, owned_dtype_;
  u64 scalar_;
  long shape_[NPY_MAXDIMS], strides_[NPY_MAXDIMS];
};

void bind_operands(nb::module_& module);

[[noreturn]] void not_symmetric(const Heap* heap, const Operand& operand, const char* role);

// The heap in which `operand` is a view of a live array. An empty view has no address to go by.
inline const Heap* symmetric_heap(const Job& job, const Operand& operand, const char* role) {
  const Heap* heap = !operand.on_gpu ? job.heap.get() : job.gpu ? job.gpu->context.heap.get() : nullptr;
  if (heap && !operand.view.count) return heap;
  const auto [low, high] = operand.view.extent();
  if (!heap || !heap->within_array(low, high)) not_symmetric(heap, operand, role);
  return heap;
}

i64 integer_slowly(PyObject* object, const char* role);

inline i64 integer(PyObject* object, const char* role) {
  int overflow = 1;
  const i64 value = PyLong_CheckExact(object) ? PyLong_AsLongLongAndOverflow(object, &overflow) : 0;
  return overflow ? integer_slowly(object, role) : value;
}

// A `pe` argument, as a rank among `members`.
inline int member(const Members& members, PyObject* object) {
  const i64 rank = integer(object, "pe");
  if (u64(rank) >= u64(members.size))
    throw_error(ErrorKind::Value, "PE ", rank, " is out of range: there are ", members.size, " PEs");
  return int(rank);
}

// The same, as a PE of the job.
inline int peer(const Context& context, PyObject* object) {
  return context.members.pe(member(context.members, object));
}

// Whether `local` shares bytes with the peer's copy of `remote`, as in a put to oneself.
inline bool overlap(const Heap& heap, int pe, const Operand& remote, const Operand& local) {
  const auto there = remote.view.extent(), here = local.view.extent();
  return heap.maps(pe) && here.low < heap.peer_ptr(pe, there.high) &&
         heap.peer_ptr(pe, there.low) < here.high;
}

inline std::optional<i64> optional_size(PyObject* size) {
  return size ? std::optional(integer(size, "size")) : std::nullopt;
}

// One aligned 32- or 64-bit number in a symmetric array.
struct SymmetricWord {
  SymmetricWord(const Job& job, const char* call, PyObject* object, const char* role);

  // A Python number as this word's bits.
  u64 bits(PyObject* value) const;
  nb::object number(u64 bits) const;

  void require_signal() const;
  void require_support(const char* call, Atomic op) const;

  Operand operand;
  const Heap* heap;
  char* address;
  Word word;
};

}  // namespace pyshmem::core
