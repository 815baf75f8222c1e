#include "eager.h"

namespace pyshmem::core {

bool is_imported(nb::handle name) { return PyDict_GetItem(PyImport_GetModuleDict(), name.ptr()); }

PyObject* call_eagerly(PyObject* function, PyObject* arguments, PyObject* keywords) {
  static const nb::handle compiler = PyUnicode_InternFromString("torch._dynamo");
  static nb::handle uncompiled_call;
  // It takes frames over through the hook of PEP 523, which it sets only while a compiled function runs.
  const bool is_hooked =
      _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault;
  if (!is_hooked || !is_imported(compiler)) return PyObject_Call(function, arguments, keywords);
  try {
    if (!uncompiled_call) {
      const nb::object disable = nb::module_::import_("torch.compiler").attr("disable");
      uncompiled_call = disable(nb::module_::import_("operator").attr("call")).release();
    }
    const nb::object all = nb::make_tuple(nb::handle(function)) + nb::handle(arguments);
    return PyObject_Call(uncompiled_call.ptr(), all.ptr(), keywords);
  } catch (nb::python_error& error) {
    return error.restore(), nullptr;
  }
}

nb::object eager(nb::handle function) {
  static PyMethodDef method{"eager",
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_eagerly)),
                            METH_VARARGS | METH_KEYWORDS, nullptr};
  PyObject* bound = PyCFunction_New(&method, function.ptr());
  if (!bound) throw nb::python_error();
  return nb::steal(bound);
}

}  // namespace pyshmem::core
