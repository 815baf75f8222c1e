// The running job as Python's calls see it. Its own members are guarded by the GIL.
#pragma once

#include <deque>

#include "callbacks.h"
#include "csrc/runtime/job.h"
#include "python.h"
#include "stream_fetches.h"
#include "stream_scope.h"

namespace pyshmem::core {

// Keeps the GIL until the call proves slow: releasing it costs more than a small put.
class PythonCall final : public WaitContext {
 public:
  using WaitContext::WaitContext;

  void before_blocking() override {
    if (!thread_) thread_ = PyEval_SaveThread();
  }

  void check_interrupt() override {
    resume();
    if (PyErr_CheckSignals()) throw nb::python_error();
    multithreaded = PyThreadState_Next(PyInterpreterState_ThreadHead(PyInterpreterState_Get()));
    before_blocking();
  }

  // Runs `f`, which must not touch Python, and returns holding the GIL.
  template <class F>
  void run(F f) {
    try {
      f(*this);
    } catch (const std::exception&) {
      resume();
      throw;
    }
    resume();
  }

  void resume() {
    if (thread_) take_gil(std::exchange(thread_, nullptr));
  }

 private:
  static void take_gil(PyThreadState* thread);

  PyThreadState* thread_ = nullptr;
};

class Runtime {
 public:
  Runtime(std::shared_ptr<Heap> heap, const Settings& settings) : job(std::move(heap), settings) {}

  // Operands that a stream may still be using, with their calls' numbers. They outlive the job.
  std::deque<std::pair<u64, nb::object>> stream_operands;
  StreamFetches stream_fetches;

  Job job;
  // What no ring counts.
  u64 quiets = 0;
  std::array<Traffic, kMaxPes> traffic{};
  Journal* journal = nullptr;  // if the job is traced
  nb::object stream_getter;    // returns CuPy's current stream
  // By slot, the stream that took each team's last collective, which one on another must follow.
  std::array<nb::object, kMaxTeams> team_streams;
  std::array<nb::object, kMaxTeams> captured_team_streams;  // the same, for those that graphs have captured
  // By slot and then device, the thread that is in a collective of each team; see TeamLock.
  struct Caller {
    unsigned long thread;
    u32 depth;
  } team_callers[kMaxTeams][2] = {};
  // While threads have command buffers left to run: takes a team's slot, and waits for those that use it.
  nb::object backlog;
  // From this time on, a heap may have memory to give back. `barrier_all` sees to that once all PEs say so.
  static constexpr u64 kNever = ~u64{0};
  u64 reclaim_from = kNever;

  // Keeps a collective on the host behind those that were submitted before it.
  void follow_backlog(const Team& team) {
    if (backlog) [[unlikely]]
      nb::borrow(backlog)(team.slot);
  }

  template <class F>
  void run(const char* name, F f, Progress* progress = nullptr) {
    job.health.activity().enter(name);
    PythonCall(name, job.health, progress ? progress : job.context.path.progress()).run(f);
  }

  // For a call on the CPU heap, which must not overtake fenced calls on the GPU's.
  template <class F>
  void run_on_host(const char* name, Context& context, F f) {
    Gpu* gpu = job.gpu.get();
    run(
        name,
        [&](WaitContext& waiter) {
          if (gpu) gpu->path.respect_fence(waiter);
          f(waiter);
        },
        context.path.progress());
  }

  // For a call on the GPU heap: `f` also gets the stream path and the current stream.
  template <class F>
  void run_on_stream(const char* name, F f) {
    const StreamScope scope;
    const cuda::Stream stream = current_stream();
    run(name, [&](WaitContext& waiter) { f(waiter, job.gpu->path, stream); });
  }

  static cuda::Stream pointer_of(nb::handle stream);
  // Within a StreamScope, the call's stream.
  nb::object call_stream() const {
    const nb::handle stream = StreamScope::chosen_stream();
    return stream ? nb::borrow(stream) : stream_getter();
  }
  cuda::Stream current_stream() const { return pointer_of(call_stream()); }

  void keep_alive_for_rings(const char* name, Context& context, nb::handle operand);
  void keep_alive_for_streams(nb::handle operand);
  // Lets go of the operands of finished calls, and delivers their fetches.
  void release_from_streams();
  // Waits for the oldest of `stream_fetches`, and delivers it.
  void await_stream_fetch(const char* name);

  // Completes a context's calls, runs `then` without the GIL if need be, and lets go of their operands.
  template <class F>
  void quiet(const char* name, Context& context, F then) {
    ++quiets;
    const bool with_gpu = bool(job.gpu);
    const StreamScope scope(with_gpu ? StreamScope::kBoth : StreamScope::kNone);
    const cuda::Stream stream = with_gpu ? current_stream() : nullptr;
    const u64 mark = context.pending_operands.mark();
    run(
        name,
        [&](WaitContext& waiter) {
          context.path.quiet(waiter);
          if (with_gpu) job.gpu->path.quiet(waiter, stream);
          then(waiter);
        },
        context.path.progress());
    context.pending_operands.release(mark);
    if (with_gpu) release_from_streams();
  }

  // The same for all contexts.
  template <class F>
  void quiet_all(const char* name, F then) {
    if (!job.contexts.empty()) quiet_users_rings(name);
    quiet(name, job.context, then);
  }

  // These complete calls on the CPU heap only.
  void quiet_rings(const char* name, Context& context);
  void quiet_users_rings(const char* name);
};

nb::dict counters_dict(const Counters& counters);
void bind_trace(nb::module_& module, nb::class_<Runtime>& runtime);

// The job that calls go to, kept alive for one call although another thread may finalize it.
class CurrentRuntime {
 public:
  static void set(nb::handle runtime);

  // Throws if there is no job.
  CurrentRuntime() : keep_(nb::borrow(object_ ? object_ : absent())), runtime_(*pointer_) {}

  // Throws if it has failed, too.
  static CurrentRuntime healthy() {
    CurrentRuntime current;
    current->job.health.check();
    return current;
  }

  // For a call that holds the GIL throughout.
  static Runtime* if_any() { return pointer_; }

  Runtime* operator->() const { return &runtime_; }
  Runtime& operator*() const { return runtime_; }
  nb::handle object() const { return keep_; }

 private:
  [[noreturn]] static PyObject* absent();

  static inline PyObject* object_ = nullptr;
  static inline Runtime* pointer_ = nullptr;

  nb::object keep_;
  Runtime& runtime_;
};

}  // namespace pyshmem::core
