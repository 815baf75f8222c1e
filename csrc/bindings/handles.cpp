#include "handles.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "team_lock.h"

namespace pyshmem::core {
namespace {

template <class T>
std::shared_ptr<T> alive(const Handle<T>& handle, const char* what) {
  auto target = handle.target.lock();
  if (!target) throw_error(ErrorKind::Value, "the ", what, " has been destroyed, or its job has ended");
  return target;
}

template <class T>
std::shared_ptr<T> find(PyObject* object, const char* argument, const char* type, const char* what) {
  static const nb::handle name = PyUnicode_InternFromString("_handle");
  // Python's property raises for a team that this PE is not in.
  const nb::object attribute = nb::steal(PyObject_GetAttr(object, name.ptr()));
  if (!attribute && !PyErr_ExceptionMatches(PyExc_AttributeError)) throw nb::python_error();
  PyErr_Clear();
  const Handle<T>* handle;
  if (!attribute || attribute.is_none() || !nb::try_cast(attribute, handle)) {
    throw_error(ErrorKind::Type, argument, " must be a pyshmem.", type, " or None, not ", type_name(object));
  }
  return alive(*handle, what);
}

// New calls are refused first, or what other threads posted during the quiet would go down with the rings.
void destroy_context(Handle<Context>& handle) {
  const auto context = std::exchange(handle.target, {}).lock();
  if (!context) return;
  const CurrentRuntime runtime;
  Job& job = runtime->job;
  if (!job.health.reported()) {
    constexpr long kIdleOwners = 2;  // the job and this call
    runtime->run("Ctx.destroy", [&](WaitContext& waiter) {
      waiter.wait(Awaited::Completion, job.health.me(), [&] { return context.use_count() <= kIdleOwners; });
    });
    runtime->quiet("Ctx.destroy", *context, [](WaitContext&) {});
  }
  std::erase(job.contexts, context);
}

// Waits for the team's kernels on this PE.
void finish_on_gpu(Runtime& runtime, const Team& team) {
  runtime.captured_team_streams[team.slot].reset();
  const nb::object last = std::move(runtime.team_streams[team.slot]);
  if (!last) return;
  const cuda::Stream stream = Runtime::pointer_of(last);
  runtime.run("Team.destroy",
              [&](WaitContext& waiter) { runtime.job.gpu->path.synchronize(waiter, stream); });
}

// Unless `collective`, the caller knows that no member will use the team's memory again.
void destroy_team(const Handle<Team>& handle, bool collective) {
  static constexpr Signature kDestroy{"Team.destroy()"};
  if (handle.target.expired()) return;
  const CurrentRuntime runtime;
  const auto team = handle.target.lock();
  Job& job = runtime->job;
  if (!job.health.reported()) {
    finish_on_gpu(*runtime, *team);
    runtime->run("Team.destroy", [&](WaitContext& waiter) {
      if (collective) team->agree(waiter, kDestroy);
      team->clear();
      if (job.gpu) job.gpu->path.forget_team(team->slot);
    });
  }
  job.teams[team->slot].reset();
}

u64 agree(const Handle<Team>& handle, const std::string& description, u64 votes) {
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const auto team = alive(handle, "team");
  const TeamLock team_lock(*runtime, description.c_str(), *team, false);
  runtime->job.health.activity().set_dynamic_name(description.c_str());
  runtime->run(description.c_str(),
               [&](WaitContext& waiter) { votes = team->agree(waiter, Signature(description), votes); });
  return votes;
}

u64 agree_among(const std::vector<int>& pes, const std::string& description, u64 votes) {
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  runtime->job.health.activity().set_dynamic_name(description.c_str());
  runtime->run(description.c_str(), [&](WaitContext& waiter) {
    votes = runtime->job.rendezvous.agree(waiter, pes, Signature(description), votes);
  });
  return votes;
}

}  // namespace

std::shared_ptr<Context> find_context(PyObject* object) {
  return find<Context>(object, "ctx", "Ctx", "context");
}
std::shared_ptr<Team> find_team(PyObject* object) { return find<Team>(object, "team", "Team", "team"); }

void bind_handles(nb::module_& module) {
  nb::class_<Handle<Context>>(module, "ContextHandle")
      .def("__init__",
           [](Handle<Context>* self, const Handle<Team>& team) {
             const CurrentRuntime runtime = CurrentRuntime::healthy();
             Job& job = runtime->job;
             new (self) Handle<Context>{job.contexts.emplace_back(std::make_shared<Context>(
                 *job.heap, job.transport, job.settings.direct, alive(team, "team")->member_list))};
           })
      .def("destroy", destroy_context);

  nb::class_<Handle<Team>>(module, "TeamHandle")
      .def("__init__",
           [](Handle<Team>* self, const std::vector<int>& pes, int slot) {
             const CurrentRuntime runtime;
             Job& job = runtime->job;
             // Slot 0 is the world's, which the job itself owns.
             auto& team = job.teams.at(slot);
             team = slot
                        ? std::make_shared<Team>(job.health, job.context.path, job.pages, pes, slot,
                                                 job.settings.hosts, job.settings.fault_injection.first_index)
                        : std::shared_ptr<Team>(&job.world, [](Team*) {});
             new (self) Handle<Team>{team};
           })
      .def_prop_ro("alive", [](const Handle<Team>& self) { return !self.target.expired(); })
      .def_prop_ro("captured", [](const Handle<Team>& self) { return alive(self, "team")->captured(); })
      .def("agree", agree)
      .def("abandon",
           [](const Handle<Team>& self) { CurrentRuntime()->job.teams[alive(self, "team")->slot].reset(); })
      .def("finish",
           [](const Handle<Team>& self) {
             const CurrentRuntime runtime = CurrentRuntime::healthy();
             finish_on_gpu(*runtime, *alive(self, "team"));
           })
      .def("destroy", destroy_team, nb::arg("collective") = true);

  module.def("agree_among", agree_among);
  module.def("free_team_slots", [](int first) {
    const CurrentRuntime runtime;
    u64 slots = 0;
    for (int bit = 0; bit < 64; ++bit) slots |= u64{!runtime->job.teams.at(first + bit)} << bit;
    return slots;
  });
  module.attr("MAX_TEAMS") = kMaxTeams;
  module.attr("FIRST_SMALL_SLOT") = kFirstSmallSlot;
  module.attr("MAX_SMALL_SLOT_MEMBERS") = kMaxSmallSlotMembers;
}

}  // namespace pyshmem::core
