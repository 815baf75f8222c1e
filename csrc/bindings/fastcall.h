// The hot calls go from Python straight into C++. A generic argument caster costs more than they may.
#pragma once

#include <array>
#include <vector>

#include "python.h"

namespace pyshmem::core {

// What Python passed to a METH_FASTCALL function.
struct Passed {
  PyObject* const* values;
  size_t positional;
  PyObject* keywords;
};

struct Parameters {
  size_t required;
  size_t positional;  // the rest are keyword-only
};

void match_arguments(const char* function, const Passed& passed, Parameters counts, const char* const* names,
                     size_t count, PyObject** out);

// The arguments in the order of `names`. An optional one that is absent or None is null.
template <size_t N>
std::array<PyObject*, N> arguments(const char* function, const Passed& passed, Parameters counts,
                                   const char* const* names) {
  std::array<PyObject*, N> out{};
  if (passed.positional == counts.required && !passed.keywords) [[likely]] {
    for (size_t i = 0; i < counts.required; ++i) out[i] = passed.values[i];
  } else {
    match_arguments(function, passed, counts, names, N, out.data());
  }
  return out;
}

template <size_t N>
std::array<PyObject*, N> arguments(const char* function, const Passed& passed, Parameters counts,
                                   const char* const (&&names)[N]) {
  return arguments<N>(function, passed, counts, +names);
}

template <nb::object (*Function)(const Passed&)>
PyObject* trampoline(PyObject*, PyObject* const* values, Py_ssize_t count, PyObject* keywords) {
  try {
    return Function({values, size_t(count), keywords}).release().ptr();
  } catch (const Error& error) {
    set_python_error(error);
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

using FastFunction = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*);

// A function's entry points, and its twin that no observer sees.
struct Entries {
  FastFunction plain, observed;
  PyObject** twin;
};

PyObject* call_observer(PyObject* twin, const Passed& passed);

void add_function(nb::module_& module, const char* name, const char* parameters, const std::string& doc,
                  Entries entries);

template <nb::object (*Function)(const Passed&)>
void define(nb::module_& module, const char* name, const char* parameters, const std::string& doc) {
  static PyObject* twin;
  const FastFunction observed = [](PyObject*, PyObject* const* values, Py_ssize_t count, PyObject* keywords) {
    return call_observer(twin, {values, size_t(count), keywords});
  };
  add_function(module, name, parameters, doc, {trampoline<Function>, observed, &twin});
}

}  // namespace pyshmem::core
