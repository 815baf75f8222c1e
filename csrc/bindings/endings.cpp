// What the Python package needs to end a job when a PE's program ends badly.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>

#include "../job/last_word.h"
#include "refs.h"

namespace pyshmem::core {
namespace {

void end(Runtime& self, const std::string& why, int status) {
  Health& health = self.job.health;
  if (health.failed()) health.spread();  // A kernel's trouble came first.
  health.end(why, status);
  health.announce();
  limit_life(*health.ending());
  self.job.watchdog.wake();
}

void exiting(Runtime& self) {
  Health& health = self.job.health;
  if (health.standing(health.me()) == Standing::Running) health.set_standing(health.me(), Standing::Exiting);
}

bool all_exiting(const Runtime& self) {
  const Health& health = self.job.health;
  return std::ranges::all_of(health.others(),
                             [&](int pe) { return health.standing(pe) >= Standing::Exiting; });
}

// Once Python has ended. The handler runs before mpi4py's, which came first.
void exit_before_mpi(int status) {
  static int exit_status;
  exit_status = status;
  Py_AtExit([] {
    std::fflush(nullptr);
    std::_Exit(exit_status);
  });
}

// Python 3.11's sys.exit makes no SystemExit unless something needs one, so nobody would be asked for its
// code. The function is changed in place, because the program may have imported it by name.
void instantiate_exits(nb::handle exit) {
  if (!PyCFunction_Check(exit.ptr()) || PyCFunction_GET_FLAGS(exit.ptr()) != METH_FASTCALL) return;
  PyMethodDef*& method = reinterpret_cast<PyCFunctionObject*>(exit.ptr())->m_ml;
  static PyMethodDef ours = *method;
  static const auto theirs =
      std::bit_cast<PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t)>(ours.ml_meth);
  ours.ml_meth = std::bit_cast<PyCFunction>(+[](PyObject* self, PyObject* const* values, Py_ssize_t count) {
    PyObject *const result = theirs(self, values, count), *type, *error, *trace;
    PyErr_Fetch(&type, &error, &trace);
    PyErr_NormalizeException(&type, &error, &trace);
    PyErr_Restore(type, error, trace);
    return result;
  });
  method = &ours;
}

}  // namespace

void bind_endings(nb::module_& module, nb::class_<Runtime>& runtime) {
  runtime.def("end", end, Released())
      .def(
          "announce", [](Runtime& self, const std::string& why) { self.job.health.announce(why); },
          Released())
      .def("exiting", exiting)
      .def_prop_ro("all_exiting", all_exiting);
  module.def("limit_life", limit_life);
  module.def("life_limited", life_limited);
  module.def("exit_before_mpi", exit_before_mpi);
  module.def("instantiate_exits", instantiate_exits);
  module.def("hold_signals", [](const std::vector<int>& signals) { last_word::listen(signals); });
  module.def("release_signals", last_word::stop_listening);
}

}  // namespace pyshmem::core
