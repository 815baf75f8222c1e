#include "system_exit.h"

#include <unistd.h>

#include "csrc/common/thread_id.h"

namespace pyshmem::core {
namespace {

namespace nb = nanobind;

PyObject* listener;
int status;

int tell_listener(void*) {
  const nb::object result = nb::steal(PyObject_CallFunction(listener, "i", status));
  if (!result) PyErr_WriteUnraisable(listener);
  return 0;
}

// Takes the exception that has left a thread's outermost frame.
void note(PyObject* exit) {
  if (status || thread_id() != getpid()) return;
  PyObject* const code = reinterpret_cast<PySystemExitObject*>(exit)->code;
  if (!code || code == Py_None) return;
  int overflow;  // gives -1
  status = PyLong_Check(code) ? PyLong_AsLongAndOverflow(code, &overflow) & 0xff : 1;
  if (status) Py_AddPendingCall(tell_listener, nullptr);
}

// Its arguments are the code, the offset and the exception.
PyObject* on_unwind(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count == 3 && PyObject_TypeCheck(arguments[2], reinterpret_cast<PyTypeObject*>(PyExc_SystemExit))) {
    PyFrameObject* const frame = PyEval_GetFrame();
    if (frame && !nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)))) note(arguments[2]);
  }
  Py_RETURN_NONE;
}

}  // namespace

nb::object watch_system_exit(nb::object valid) {
  static PyMethodDef method{"on_unwind", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(on_unwind)),
                            METH_FASTCALL, nullptr};
  listener = valid.release().ptr();
  return nb::steal(PyCFunction_New(&method, nullptr));
}

}  // namespace pyshmem::core
