#include "fastcall.h"

#include <algorithm>
#include <deque>

#include "c_callers.h"
#include "eager.h"

namespace pyshmem::core {
namespace {

struct Definition {
  std::string doc;
  Entries entries;
  bool observable = false;
  PyMethodDef method{}, unobserved{};
};

// Python keeps pointers into these for as long as it runs.
auto& definitions = *new std::deque<Definition>;
PyObject* observer;

PyCFunction erased(FastFunction function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

nb::object make_function(PyMethodDef& method) {
  PyObject* object = PyCFunction_NewEx(&method, nullptr, nb::str("pyshmem").ptr());
  if (!object) throw nb::python_error();
  return nb::steal(object);
}

// Changing the entry points costs an unobserved call nothing, and reaches functions that were imported
// earlier.
void observe(nb::handle callback) {
  const nb::object previous = nb::steal(observer);
  observer = callback.is_none() ? nullptr : eager(callback).release().ptr();
  CCaller::set_observed(observer);
  for (Definition& each : definitions) {
    each.method.ml_meth = erased(observer && each.observable ? each.entries.observed : each.entries.plain);
  }
}

}  // namespace

void match_arguments(const char* function, const FastcallArgs& args, Parameters counts,
                     const char* const* names, size_t count, PyObject** out) {
  if (args.positional > counts.positional) {
    throw_error(ErrorKind::Type, function, "() takes at most ", counts.positional, " positional arguments (",
                args.positional, " given)");
  }
  std::copy_n(args.values, args.positional, out);
  for (Py_ssize_t k = 0; args.keywords && k < PyTuple_GET_SIZE(args.keywords); ++k) {
    PyObject* keyword = PyTuple_GET_ITEM(args.keywords, k);
    const auto matches = [&](const char* name) { return !PyUnicode_CompareWithASCIIString(keyword, name); };
    const size_t i = std::find_if(names, names + count, matches) - names;
    if (i == count)
      throw_error(ErrorKind::Type, function, "() got an unexpected keyword argument '", str(keyword), "'");
    if (out[i])
      throw_error(ErrorKind::Type, function, "() got multiple values for argument '", names[i], "'");
    out[i] = args.values[args.positional + k];
  }
  for (size_t i = 0; i < count; ++i) {
    if (i < counts.required && !out[i])
      throw_error(ErrorKind::Type, function, "() is missing the argument '", names[i], "'");
    if (i >= counts.required && out[i] == Py_None) out[i] = nullptr;
  }
}

PyObject* call_observer(PyObject* unobserved, const FastcallArgs& args) {
  const size_t count = args.positional + (args.keywords ? PyTuple_GET_SIZE(args.keywords) : 0);
  std::vector<PyObject*> values{unobserved};
  values.insert(values.end(), args.values, args.values + count);
  const nb::object kept = nb::borrow(observer);  // Another thread may replace it.
  return PyObject_Vectorcall(kept.ptr(), values.data(), args.positional + 1, args.keywords);
}

void add_function(nb::module_& module, const char* name, const char* parameters, const std::string& doc,
                  Entries entries) {
  Definition& added = definitions.emplace_back(text(name, "(", parameters, ")\n--\n\n", doc), entries);
  added.method =
      added.unobserved = {name, erased(entries.plain), METH_FASTCALL | METH_KEYWORDS, added.doc.c_str()};
  added.observable = str(module.attr("__name__")) == "pyshmem._core";
  module.attr(name) = make_function(added.method);
  *entries.unobserved = make_function(added.unobserved).release().ptr();
}

void bind_observer(nb::module_& module) { module.def("observe", observe, nb::arg().none()); }

}  // namespace pyshmem::core
