// Python, NumPy and nanobind, and what every binding needs of them.
#pragma once

#include <nanobind/nanobind.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL pyshmem_numpy
#ifndef PYSHMEM_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "csrc/common/error.h"

namespace nb = nanobind;

namespace pyshmem::core {

void set_python_error(const Error& error);

inline std::string str(nb::handle object) { return nb::str(object).c_str(); }
inline const char* type_name(PyObject* object) { return Py_TYPE(object)->tp_name; }

// The submodule for variants of the calls that only check their arguments, which command buffers need.
inline nb::module_ checks_of(nb::module_& module) { return module.def_submodule("checks"); }

void bind_observer(nb::module_& module);
void bind_setup(nb::module_& module);
void bind_rma(nb::module_& module);
void bind_atomics(nb::module_& module);
void bind_sync(nb::module_& module);
void bind_indexed(nb::module_& module);
void bind_alltoallv(nb::module_& module);
void bind_moe(nb::module_& module);
void bind_handles(nb::module_& module);
void bind_collectives(nb::module_& module);
void bind_replay(nb::module_& module);
void bind_messages(nb::module_& module);
void bind_host_messages(nb::module_& module);
void bind_decode(nb::module_& module);
void bind_queue_pair(nb::module_& module);
void bind_key_spans(nb::module_& module);
void bind_arithmetic(nb::module_& module);
void bind_ports(nb::module_& module);

}  // namespace pyshmem::core
