#define PYSHMEM_IMPORTS_NUMPY
#include "c_interface.h"
#include "callbacks.h"
#include "numpy_watch.h"
#include "operand.h"

namespace pyshmem::core {

namespace {

nb::handle exception_type(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::Value:
      return PyExc_ValueError;
    case ErrorKind::Type:
      return PyExc_TypeError;
    case ErrorKind::Memory:
      return PyExc_MemoryError;
    case ErrorKind::Runtime:
      return PyExc_RuntimeError;
    case ErrorKind::Index:
      return callbacks().index_error;
    case ErrorKind::Timeout:
      return callbacks().timeout_error;
    case ErrorKind::Mismatch:
      return callbacks().mismatch_error;
    case ErrorKind::Peer:
      return callbacks().peer_error;
    case ErrorKind::Transport:
      return callbacks().transport_error;
    case ErrorKind::Kernel:
      return callbacks().kernel_error;
  }
  return PyExc_SystemError;
}

}  // namespace

void set_python_error(const Error& error) {
  // A text that was cut to fit a control block may end inside a character.
  const std::string_view message = error.what();
  PyErr_SetObject(exception_type(error.kind).ptr(),
                  nb::steal(PyUnicode_DecodeUTF8(message.data(), message.size(), "replace")).ptr());
}

}  // namespace pyshmem::core

NB_MODULE(_core, module) {
  using namespace pyshmem::core;
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  // Arrays that a script leaves alive at its end keep their heap alive, by design.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      set_python_error(error);
    }
  });
  bind_callbacks(module);
  bind_observer(module);
  bind_numpy_watch(module);
  bind_setup(module);
  bind_stream_scope(module);
  bind_operands(module);
  bind_rma(module);
  bind_atomics(module);
  bind_sync(module);
  bind_indexed(module);
  bind_alltoallv(module);
  bind_handles(module);
  bind_collectives(module);
  bind_moe(module);
  bind_replay(module);
  bind_messages(module);
  bind_host_messages(module);
  bind_decode(module);
  bind_queue_pair(module);
  bind_key_spans(module);
  bind_arithmetic(module);
  bind_ports(module);
  bind_c_interface(module);
}
