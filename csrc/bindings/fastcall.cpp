#include "fastcall.h"

#include <algorithm>
#include <deque>

namespace pyshmem::core {

void match_arguments(const char* function, const Passed& passed, Parameters counts, const char* const* names,
                     size_t count, PyObject** out) {
  if (passed.positional > counts.positional) {
    refuse(ErrorKind::Type, function, "() takes at most ", counts.positional, " positional arguments (",
           passed.positional, " given)");
  }
  std::copy_n(passed.values, passed.positional, out);
  for (Py_ssize_t k = 0; passed.keywords && k < PyTuple_GET_SIZE(passed.keywords); ++k) {
    PyObject* keyword = PyTuple_GET_ITEM(passed.keywords, k);
    const auto matches = [&](const char* name) { return !PyUnicode_CompareWithASCIIString(keyword, name); };
    const size_t i = std::find_if(names, names + count, matches) - names;
    if (i == count)
      refuse(ErrorKind::Type, function, "() got an unexpected keyword argument '", str(keyword), "'");
    if (out[i]) refuse(ErrorKind::Type, function, "() got multiple values for argument '", names[i], "'");
    out[i] = passed.values[passed.positional + k];
  }
  for (size_t i = 0; i < count; ++i) {
    if (i < counts.required && !out[i])
      refuse(ErrorKind::Type, function, "() is missing the argument '", names[i], "'");
    if (i >= counts.required && out[i] == Py_None) out[i] = nullptr;
  }
}

void add_function(nb::module_& module, const char* name, const char* parameters, const std::string& doc,
                  PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*)) {
  // Python keeps pointers into these for as long as it runs.
  static auto& definitions = *new std::deque<std::pair<std::string, PyMethodDef>>;
  auto& [full_doc, definition] =
      definitions.emplace_back(text(name, "(", parameters, ")\n--\n\n", doc), PyMethodDef{});
  definition = {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
                METH_FASTCALL | METH_KEYWORDS, full_doc.c_str()};
  PyObject* object = PyCFunction_NewEx(&definition, nullptr, nb::str("pyshmem").ptr());
  if (!object) throw nb::python_error();
  module.attr(name) = nb::steal(object);
}

}  // namespace pyshmem::core
