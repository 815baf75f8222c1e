// What the Python package needs to end a job when a PE's program ends, well or badly.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/wait.h>

#include <algorithm>
#include <utility>

#include "csrc/failure/exit_deadline.h"
#include "csrc/failure/fatal_signals.h"
#include "csrc/failure/mpi_exit.h"
#include "csrc/failure/start_watch.h"
#include "refs.h"
#include "system_exit.h"

namespace pyshmem::core {
namespace {

using namespace std::chrono_literals;

// How long a failing PE gives the others: to exit too, and then to report before the launcher kills them.
constexpr auto kGrace = 1s;

template <class Condition>
bool wait_for(std::chrono::milliseconds timeout, Condition holds) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!holds() && std::chrono::steady_clock::now() < deadline) std::this_thread::sleep_for(10ms);
  return holds();
}

void abort_job(Runtime& self, const std::string& why, int status) {
  Health& health = self.job.health;
  if (health.failed()) health.propagate_failure();  // A kernel's error came first.
  health.abort_job(why, status);
  health.print_failure();
  set_exit_deadline(*health.exit_status());
  self.job.watchdog.wake();
}

// From now on the watchdogs look for a deadlock, which may already involve this PE's pending calls.
void exiting(Runtime& self) {
  Health& health = self.job.health;
  if (health.pe_state(health.me()) != PeState::Running) return;
  health.set_pe_state(health.me(), PeState::Exiting);
  store(&health.job_state().exited_pe, health.me() + 1u);
}

// If all PEs are exiting, as after a usage error, they can still finalize.
bool others_exit_too(const Runtime& self) {
  const Health& health = self.job.health;
  const auto is_exiting = [&](int pe) { return health.pe_state(pe) >= PeState::Exiting; };
  const auto all_exit = [&] { return std::ranges::all_of(health.others(), is_exiting); };
  wait_for(kGrace, [&] { return all_exit() || health.exit_status(); });
  return all_exit();
}

// Once one PE has gone, the launcher may end the rest. What other hosts' PEs are doing is not known here.
void await_peers(const Runtime& self) {
  const Health& health = self.job.health;
  const std::vector<int> others = health.others();
  store(&health.own().saving, 0u);
  wait_for(kGrace, [&] {
    return std::ranges::all_of(
        others, [&](int pe) { return health.on_this_host(pe) && load(&health.control(pe).finished); });
  });
  wait_for(kOrderlyExit, [&] {
    return std::ranges::none_of(
        others, [&](int pe) { return health.on_this_host(pe) && load(&health.control(pe).saving); });
  });
}

// Counts the calls of `set_exit_deadline_later` and of its cancellation.
std::atomic<int> postponements;

void set_exit_deadline_later(int status) {
  std::thread([status, ticket = ++postponements] {
    std::this_thread::sleep_for(kGrace);
    if (ticket == postponements) set_exit_deadline(status, kGrace);
  }).detach();
}

// The last wait of a PE that learns its exit status only after Python has ended.
void leave_with_status(Runtime& runtime, int status) {
  Job& job = runtime.job;
  Health& health = job.health;
  if (status) {
    const std::string why = text("PE ", health.me(), " exited with status ", status);
    health.print_failure(why);
    if (!others_exit_too(runtime)) abort_job(runtime, why, status);
  }
  try {
    health.check();
    health.activity().enter("finalize");
    WaitContext waiter("finalize", health, job.context.path.progress());
    job.leave(waiter, true);
  } catch (const Error& error) {
    abort_job(runtime, error.what(), status ?: 1);
  }
  job.close();
  fatal_signals::remove_handlers();
  if (pending_exit_status()) await_peers(runtime);
  job.transport.stop();  // Libraries that the engine calls are about to be unloaded.
}

// What is left to do when the C library's `exit` is called.
struct ExitActions {
  Runtime *leaving = nullptr, *failed = nullptr;
  int trace_writer = 0;  // its process
  bool forked = false;
} exit_actions;

[[noreturn]] void exit_now(int status) {
  std::fflush(nullptr);
  std::_Exit(status);
}

void run_exit_actions(int status, void*) {
  // In a child, MPI's own exit handlers would undo what the parent still uses.
  if (exit_actions.forked) exit_now(pending_exit_status().value_or(status));
  std::fflush(nullptr);
  if (Runtime* const runtime = std::exchange(exit_actions.leaving, nullptr))
    leave_with_status(*runtime, status & 0xff);
  if (exit_actions.failed) await_peers(*exit_actions.failed);
  if (const std::optional<int> exit_status = pending_exit_status()) {
    if (*exit_status) mpi_exit::abort(*exit_status);
    if (!*exit_status) mpi_exit::finalize();  // It waits for the PE that called global_exit to end all.
    exit_now(*exit_status);
  }
  if (int outcome;
      exit_actions.trace_writer && waitpid(exit_actions.trace_writer, &outcome, 0) > 0 && outcome)
    print_line("the trace's writer failed");
  mpi_exit::finalize();
}

// After a KeyboardInterrupt, Python kills itself before `exit` is called.
void end_with_python() {
  if (const int status = pending_exit_status().value_or(0)) run_exit_actions(status, nullptr);
}

// Handlers run latest first, so this is asked for as Python ends, to come before CUDA's and MPI's.
ExitActions& plan_exit_actions() {
  [[maybe_unused]] static const int registered =
      on_exit(run_exit_actions, nullptr) | Py_AtExit(end_with_python);
  return exit_actions;
}

void await_peers_at_exit(Runtime& self) {
  store(&self.job.health.own().saving, 1u);
  use_whole_limit();
  plan_exit_actions().failed = &self;
}

void leave_at_exit(Runtime& self, int trace_writer) {
  plan_exit_actions().leaving = &self;
  exit_actions.trace_writer = trace_writer;
}

// No thread may ask for the GIL once Python has begun to end.
std::mutex calling_python;
bool python_is_ending = false;

// For a thread that is not Python's. Returns whether the function gave a true value.
bool call_python(nb::handle function) {
  const std::lock_guard lock(calling_python);
  if (python_is_ending) return false;
  const nb::gil_scoped_acquire gil;
  try {
    return bool(nb::bool_(function()));
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(function);
    return false;
  }
}

void save_files(bool close) {
  call_python(close ? callbacks().close_files : callbacks().flush_files);
  std::fflush(nullptr);
}

// Gives the answer to the previous question, since the GIL may be long in coming.
bool main_thread_waits() {
  static std::atomic<bool> asking, answer;
  if (asking.exchange(true)) return false;
  const bool previous = answer;
  std::thread([] {
    answer = call_python(callbacks().main_thread_waits);
    asking = false;
  }).detach();
  return previous;
}

}  // namespace

void bind_exit(nb::module_& module, nb::class_<Runtime>& runtime) {
  runtime.def("end", abort_job, ReleaseGil())
      .def_prop_ro("ending", [](const Runtime& self) { return self.job.health.exit_status().has_value(); })
      .def("exiting", exiting)
      .def("set_paused", [](Runtime& self, bool paused) { self.job.watchdog.set_paused(paused); })
      .def("await_peers", await_peers, ReleaseGil())
      .def("others_exit_too", others_exit_too, ReleaseGil())
      .def("announce", [](Runtime& self, const std::string& why) { self.job.health.print_failure(why); })
      .def("await_peers_at_exit", await_peers_at_exit)
      .def("leave_at_exit", leave_at_exit);

  nb::class_<StartWatch>(module, "StartWatch")
      .def("__init__",
           [](StartWatch* self, int launcher, std::string rank_variable, int rank, std::vector<int> awaited,
              size_t local_size, u64 timeout_ns, bool flexible) {
             new (self) StartWatch({launcher, std::move(rank_variable), rank, std::move(awaited), local_size},
                                   timeout_ns, flexible);
           })
      .def("stop", &StartWatch::stop, ReleaseGil());

  module.def("set_exit_deadline", [](int status) { set_exit_deadline(status); });
  module.def("pending_exit_status", pending_exit_status);
  module.def("set_exit_deadline_later", set_exit_deadline_later);
  module.def("cancel_later_exit_deadline", [] { ++postponements; });
  module.def("watch_system_exit", watch_system_exit);
  module.def("start_calling_python", [] {
    on_exit_deadline(save_files);
    Deadlines::main_thread_waits = main_thread_waits;
  });
  module.def(
      "stop_calling_python",
      [] {
        const std::lock_guard lock(calling_python);
        python_is_ending = true;
      },
      ReleaseGil());
  module.def("find_mpi_library", mpi_exit::find_library);
  module.def("postpone_mpi_finalize", mpi_exit::postpone_finalize);
  module.def("take_over_exit", [](bool forked) { plan_exit_actions().forked = forked; });
  module.def("exit_if_launcher_follows", mpi_exit::exit_if_launcher_follows);
  module.def("set_runs_tests", [](bool runs) { Watchdog::runs_tests = runs; });
  module.def("exit_now", exit_now);
  module.def("never_free", [](nb::handle object) { object.inc_ref(); });
  module.def("thread_has_called", Activity::thread_has_called);
  module.def("hold_signals",
             [](const std::vector<int>& signals) { fatal_signals::install_handlers(signals); });
  module.def("release_signals", fatal_signals::remove_handlers);
}

}  // namespace pyshmem::core
