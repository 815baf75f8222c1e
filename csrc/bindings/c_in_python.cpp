// Makes a call of the C interface through its namesake in Python, on NumPy's views of the operands.
#include <cstring>

#include "c_interface.h"
#include "callbacks.h"

namespace pyshmem::core::in_python {
namespace {

nb::object checked(PyObject* object) {
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

nb::object core(const char* name) { return nb::module_::import_("pyshmem._core").attr(name); }

nb::object view(const pyshmem_array& array) {
  PyArray_Descr* dtype;
  if (!PyArray_DescrConverter(nb::str(text(array.kind, array.itemsize).c_str()).ptr(), &dtype))
    throw nb::python_error();
  return checked(PyArray_NewFromDescr(&PyArray_Type, dtype, array.ndim, array.shape, array.strides,
                                      array.data, array.read_only ? 0 : NPY_ARRAY_WRITEABLE, nullptr));
}

nb::object element(const pyshmem_array& like, const void* data) {
  return view(pyshmem_element(data, like.kind, like.itemsize));
}

nb::object number(const pyshmem_array& like, const void* data) { return element(like, data).attr("item")(); }

void store(const pyshmem_array& like, void* data, nb::handle value) {
  const nb::object array = element(like, data);
  if (PyArray_SETITEM(reinterpret_cast<PyArrayObject*>(array.ptr()), static_cast<char*>(data), value.ptr()))
    throw nb::python_error();
}

nb::object optional(const long* size) { return size ? nb::cast(*size) : nb::none(); }

}  // namespace

int query(const char* name) { return nb::cast<int>(nb::module_::import_("pyshmem").attr(name)()); }

int transfer(const char* name, const pyshmem_array& target, const pyshmem_array& source, long pe,
             const long* size) {
  core(name)(view(target), view(source), pe, optional(size));
  return std::strstr(name, "_nbi") ? PYSHMEM_PENDING : 0;
}

int put_signal(const char* name, const pyshmem_array& target, const pyshmem_array& source, long pe,
               const pyshmem_array& signal, const void* value, int sigop, const long* size) {
  core(name)(view(target), view(source), pe, view(signal), number(signal, value), core("SignalOp")(sigop),
             optional(size));
  return std::strstr(name, "_nbi") ? PYSHMEM_PENDING : 0;
}

void atomic(const char* name, const pyshmem_array& target, const void* cond, const void* value, long pe,
            void* old, const pyshmem_array* fetch) {
  nb::list arguments;
  if (fetch) arguments.append(view(*fetch));
  arguments.append(view(target));
  for (const void* operand : {cond, value}) {
    if (operand) arguments.append(number(target, operand));
  }
  arguments.append(pe);
  const nb::object result = core(text(name, fetch ? "_nbi" : "").c_str())(*arguments);
  if (old) store(target, old, result);
}

int wait(const char* name, const pyshmem_array& ivar, int cmp, const void* value, void* seen) {
  const nb::object result =
      value ? core(name)(view(ivar), core("Cmp")(cmp), number(ivar, value)) : core(name)(view(ivar));
  if (seen) store(ivar, seen, result);
  return result.is(Py_True);
}

int wait_many(const char* prefix, int form, const pyshmem_array& ivars, int cmp, const pyshmem_array& values,
              const pyshmem_array* status, long* indices) {
  constexpr const char* kSuffixes[] = {"_all", "_any", "_some"};
  const unsigned which = form & ~PYSHMEM_VECTOR;
  if (which > PYSHMEM_SOME || (which != PYSHMEM_ALL && !indices))
    throw_error(ErrorKind::Value, "form ", form, " of ", prefix,
                "_many does not exist, or lacks its indices");
  const std::string name = text(prefix, kSuffixes[which], form & PYSHMEM_VECTOR ? "_vector" : "");
  const nb::object result = nb::module_::import_("pyshmem").attr(name.c_str())(
      view(ivars), core("Cmp")(cmp), view(values), status ? view(*status) : nb::none());
  if (which == PYSHMEM_ALL) return !result.is(Py_False);
  if (result.is_none()) return 0;
  if (which == PYSHMEM_ANY) return *indices = nb::cast<long>(result), 1;
  for (const nb::handle index : result) *indices++ = nb::cast<long>(index);
  return nb::len(result);
}

void call(const char* name) { core(name)(); }

void convert(const pyshmem_array& to, const pyshmem_array& from) {
  const nb::object target = element(to, to.data);
  target[nb::ellipsis()] = callbacks().as_source(number(from, from.data), target.attr("dtype"));
}

}  // namespace pyshmem::core::in_python
