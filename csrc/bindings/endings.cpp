// What the Python package needs to end a job when a PE's program ends badly.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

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
  module.def("hold_signals", [](const std::vector<int>& signals) { last_word::listen(signals); });
  module.def("release_signals", last_word::stop_listening);
}

}  // namespace pyshmem::core
