// Ordering and waiting: fence, quiet, barrier_all, wait_until and related calls.
#include "c_callers.h"
#include "csrc/common/wire_names.h"
#include "fast_paths.h"
#include "fastcall.h"
#include "handles.h"
#include "operand.h"
#include "team_lock.h"

namespace pyshmem::core {
namespace {

// Polling a word on the GPU takes a copy, so an idle PE polls it less often.
constexpr u64 kGpuPollCost = 4;

struct CmpName {
  const char *constant, *word;
  PyObject* member;
};

// In the order of Cmp.
CmpName cmp_names[] = {{"EQ", "eq", {}}, {"NE", "ne", {}}, {"GT", "gt", {}},
                       {"GE", "ge", {}}, {"LT", "lt", {}}, {"LE", "le", {}}};

Cmp comparison(PyObject* object) {
  for (const CmpName& cmp_name : cmp_names) {
    if (cmp_name.member == object) return Cmp(&cmp_name - cmp_names);
  }
  const bool is_text = PyUnicode_Check(object);
  const std::string_view given = is_text ? nb::borrow<nb::str>(object).c_str() : "";
  for (const CmpName& cmp_name : cmp_names) {
    const auto index = &cmp_name - cmp_names;
    if (given == kCmpSymbols[index] || given == cmp_name.word) return Cmp(index);
  }
  throw_error(is_text ? ErrorKind::Value : ErrorKind::Type,
              "cmp must be a comparison such as CMP_GE, '>=' or 'ge', not ", nb::repr(object).c_str());
}

cuda::Stream given_stream(PyObject* stream) {
  return cuda::Stream(nb::cast<u64>(callbacks().stream_pointer(nb::handle(stream))));
}

struct Condition {
  Condition(const Job& job, const char* name, PyObject* object, PyObject* cmp_object, PyObject* value_object)
      : ivar(job, name, object, "variable"), cmp(comparison(cmp_object)), value(ivar.bits(value_object)) {}

  bool met_by(u64 seen) const {
    return with_type(ivar.word,
                     [&]<class T>(T) { return holds(bit_cast<T>(seen), cmp, bit_cast<T>(value)); });
  }

  const SymmetricWord ivar;
  const Cmp cmp;
  const u64 value;
};

// Reads the word into `seen` until `done` accepts its bits.
template <class Done>
void poll_word(Runtime& runtime, const char* name, const SymmetricWord& ivar, u64& seen, Done done) {
  const u32 width = width_of(ivar.word);
  const int me = runtime.job.health.me();
  if (ivar.operand.on_gpu) {
    const StreamScope scope(ivar.operand.libraries(runtime.job));
    runtime.run_on_stream(name, [&](WaitContext& waiter, StreamPath& path, cuda::Stream stream) {
      waiter.max_sleep_ns *= kGpuPollCost;
      waiter.wait(Awaited::Value, me,
                  [&] { return done(seen = path.peek(waiter, stream, ivar.address, width)); });
    });
  } else {
    runtime.run(name, [&](WaitContext& waiter) {
      waiter.wait_for_store(Awaited::Value, me, [&] { return done(seen = load_word(ivar.address, width)); });
    });
  }
}

u64 read_once(Runtime& runtime, const char* name, const SymmetricWord& ivar) {
  u64 seen;
  poll_word(runtime, name, ivar, seen, [](u64) { return true; });
  return seen;
}

// Returns the bits that met the condition.
u64 await_condition(Runtime& runtime, const char* name, const Condition& condition) {
  u64 seen = 0;
  bool polled = false;
  try {
    poll_word(runtime, name, condition.ivar, seen,
              [&](u64 bits) { return polled = true, condition.met_by(bits); });
  } catch (const Error& error) {
    if (error.kind != ErrorKind::Timeout || !polled) throw;
    throw_error(error.kind, error.what(), "; PE ", runtime.job.health.me(), " saw ",
                str(condition.ivar.number(seen)), ", and awaited a value ", kCmpSymbols[int(condition.cmp)],
                " ", str(condition.ivar.number(condition.value)));
  }
  return seen;
}

nb::object wait_until(const FastcallArgs& args) {
  const auto [ivar, cmp, value, stream] =
      arguments("wait_until", args, {3, 3}, {"ivar", "cmp", "value", "stream"});
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const Condition condition(runtime->job, "wait_until", ivar, cmp, value);
  if (!stream) {
    await_condition(*runtime, "wait_until", condition);
    return nb::none();
  }
  if (!condition.ivar.operand.on_gpu)
    throw_error(ErrorKind::Value, "a stream can wait only for a variable on the GPU");
  const cuda::Stream cuda_stream = given_stream(stream);
  const WaitLaunch wait{condition.ivar.address, condition.ivar.word, condition.cmp, condition.value};
  runtime->run("wait_until",
               [&](WaitContext& waiter) { runtime->job.gpu->path.enqueue_wait(waiter, cuda_stream, wait); });
  callbacks().note_wait(reinterpret_cast<u64>(cuda_stream));
  return nb::none();
}

nb::object test(const FastcallArgs& args) {
  const auto [ivar, cmp, value] = arguments("test", args, {3, 3}, {"ivar", "cmp", "value"});
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const Condition condition(runtime->job, "test", ivar, cmp, value);
  runtime->job.health.activity().begin_poll();
  return nb::bool_(condition.met_by(read_once(*runtime, "test", condition.ivar)));
}

nb::object signal_wait_until(const FastcallArgs& args) {
  constexpr const char* name = "signal_wait_until";
  const auto [signal, cmp, value] = arguments(name, args, {3, 3}, {"signal", "cmp", "value"});
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const Condition condition(runtime->job, name, signal, cmp, value);
  condition.ivar.require_signal();
  return condition.ivar.number(await_condition(*runtime, name, condition));
}

nb::object signal_fetch(const FastcallArgs& args) {
  const auto [object] = arguments("signal_fetch", args, {1, 1}, {"signal"});
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const SymmetricWord signal(runtime->job, "signal_fetch", object, "signal");
  signal.require_signal();
  runtime->job.health.activity().begin_poll();
  return signal.number(read_once(*runtime, "signal_fetch", signal));
}

nb::object fence(const FastcallArgs& args) {
  const auto [ctx] = arguments("fence", args, {0, 1}, {"ctx"});
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const auto context = choose_context(runtime->job, ctx);
  if (runtime->job.gpu) {
    runtime->quiet_rings("fence", *context);  // A kernel cannot wait for a host ring.
    runtime->job.gpu->path.fence();
  } else if (context->path.fence_needs_quiet()) {
    runtime->quiet_rings("fence", *context);
  } else {
    context->path.fence();
  }
  return nb::none();
}

// Calls on the CPU heap, and fetches into host arrays, are completed here and now, as no stream can do that.
[[gnu::noinline]] void enqueue(Runtime& runtime, const char* name, Context& context, cuda::Stream stream,
                               void (StreamPath::*what)(WaitContext&, cuda::Stream)) {
  ++runtime.quiets;
  runtime.quiet_rings(name, context);
  for (size_t left = runtime.stream_fetches.size(); left && !runtime.stream_fetches.empty(); --left) {
    runtime.await_stream_fetch(name);
  }
  if (runtime.job.gpu)
    runtime.run(name, [&](WaitContext& waiter) { (runtime.job.gpu->path.*what)(waiter, stream); });
}

[[gnu::noinline]] nb::object any_quiet(const FastcallArgs& args) {
  const auto [ctx, stream] = arguments("quiet", args, {0, 1}, {"ctx", "stream"});
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const auto context = choose_context(runtime->job, ctx);
  if (stream) {
    enqueue(*runtime, "quiet", *context, given_stream(stream), &StreamPath::enqueue_quiet);
  } else {
    runtime->quiet("quiet", *context, [](WaitContext&) {});
    if (&*context == &runtime->job.context) CCaller::release_own_held();
  }
  return nb::none();
}

nb::object quiet(const FastcallArgs& args) {
  return !args.positional && !args.keywords && try_fast_quiet() ? nb::none() : any_quiet(args);
}

// Calls on the GPU heap are completed whatever their PEs, as a stream has one order for all.
nb::object pe_quiet(const FastcallArgs& args) {
  const auto [ranks, ctx] = arguments("pe_quiet", args, {1, 2}, {"pes", "ctx"});
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const auto context = choose_context(runtime->job, ctx);
  std::vector<int> pes;
  for (const nb::handle rank : nb::handle(ranks)) pes.push_back(peer(*context, rank.ptr()));
  ++runtime->quiets;
  runtime->run_on_host("pe_quiet", *context, [&](WaitContext& waiter) {
    for (const int pe : pes) context->path.quiet(waiter, pe);
  });
  if (!runtime->job.gpu || pes.empty()) return nb::none();
  const StreamScope scope(StreamScope::kBoth);
  runtime->run_on_stream("pe_quiet", [](WaitContext& waiter, StreamPath& path, cuda::Stream stream) {
    path.quiet(waiter, stream);
  });
  runtime->release_from_streams();
  return nb::none();
}

nb::object barrier_all(const FastcallArgs& args) {
  static constexpr Signature kBarrier{"barrier_all()"};
  const auto [stream] = arguments("barrier_all", args, {0, 0}, {"stream"});
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  if (stream) {
    const cuda::Stream cuda_stream = given_stream(stream);
    if (!runtime->job.gpu) callbacks().start_gpu();
    runtime->quiet_users_rings("barrier_all");
    enqueue(*runtime, "barrier_all", runtime->job.context, cuda_stream, &StreamPath::enqueue_barrier);
  } else {
    const TeamLock team_lock(*runtime, "barrier_all", runtime->job.world, false);
    bool reclaims = runtime->reclaim_from != Runtime::kNever && runtime->reclaim_from <= clock_ns();
    runtime->quiet_all("barrier_all", [&](WaitContext& waiter) {
      reclaims = runtime->job.world.agree(waiter, kBarrier, reclaims);
    });
    if (reclaims) {
      runtime->reclaim_from = Runtime::kNever;
      callbacks().reclaim_heaps();
    }
  }
  if (!stream) CCaller::release_own_held();
  return nb::none();
}

// Paces a wait whose polls are made in Python, until `check` returns true. A timeout's message speaks of
// `awaited`, if that is given.
void poll(const char* name, nb::handle check, bool on_gpu, const char* awaited) {
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  Health& health = runtime->job.health;
  const u64 began = health.clock();
  health.activity().set_dynamic_name(name);
  runtime->run(name, [&](PythonCall& waiter) {
    if (on_gpu) waiter.max_sleep_ns *= kGpuPollCost;
    waiter.wait(Awaited::Value, health.me(), [&] {
      waiter.resume();
      if (nb::cast<bool>(check())) return true;
      if (*awaited && health.overdue(began)) {
        waiter.before_blocking();
        health.time_out(name, awaited, health.others());
      }
      return false;
    });
  });
}

}  // namespace

void bind_sync(nb::module_& module) {
  nb::enum_<Cmp> type(module, "Cmp", "A comparison for wait_until and test.");
  for (CmpName& cmp_name : cmp_names) {
    type.value(cmp_name.constant, Cmp(&cmp_name - cmp_names));
    cmp_name.member = type.attr(cmp_name.constant).ptr();
  }

  module.def("poll", poll, nb::arg(), nb::arg(), nb::arg(), nb::arg("awaited") = "");
  module.def("comparison", [](nb::handle cmp) { return comparison(cmp.ptr()); }, nb::arg().none());

  checks_of(module).def(
      "wait_until",
      [](nb::handle ivar, nb::handle cmp, nb::handle value) {
        const Condition condition(CurrentRuntime::healthy()->job, "wait_until", ivar.ptr(), cmp.ptr(),
                                  value.ptr());
        return nb::make_tuple(int(condition.ivar.word), int(condition.cmp), condition.value);
      },
      nb::arg().none(), nb::arg().none(), nb::arg().none());

  define<wait_until>(module, "wait_until", "ivar, cmp, value, *, stream=None",
                     "Waits until `ivar cmp value` holds for one symmetric element on this PE.\n\n"
                     "With `stream`, that CUDA stream waits in place of the host.");
  define<test>(module, "test", "ivar, cmp, value",
               "Whether `ivar cmp value` holds for one symmetric element on this PE.");
  define<signal_wait_until>(module, "signal_wait_until", "signal, cmp, value",
                            "Waits until `signal cmp value` holds, and returns the value that satisfied it.");
  define<signal_fetch>(module, "signal_fetch", "signal", "The value of this PE's `signal`.");
  define<fence>(module, "fence", "ctx=None",
                "Makes earlier puts and atomics reach each PE before later ones.");
  define<quiet>(module, "quiet", "ctx=None, *, stream=None",
                "Completes this PE's calls, the current stream's work, and what finished kernels posted.\n\n"
                "With `stream`, that CUDA stream waits in place of the host.");
  define<pe_quiet>(
      module, "pe_quiet", "pes, ctx=None",
      "Completes this PE's earlier calls to the PEs in `pes`. Those to other PEs may still be pending.");
  define<barrier_all>(
      module, "barrier_all", "*, stream=None",
      "Completes this PE's earlier calls, and waits until all PEs have done so. Collective.\n\n"
      "With `stream`, that CUDA stream waits in place of the host. Every PE passes a stream, or none does.");
}

}  // namespace pyshmem::core
