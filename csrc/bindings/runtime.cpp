#include "runtime.h"

#include <unistd.h>

#include "c_callers.h"

namespace pyshmem::core {

// Python ends a daemon thread that asks for the GIL during shutdown by unwinding it, which would drop
// references without the GIL. It stays here instead, until the process ends.
void PythonCall::take_gil(PyThreadState* thread) {
  struct Parking {
    bool unwound = true;
    ~Parking() {
      while (unwound) pause();
    }
  } parking;
  PyEval_RestoreThread(thread);
  parking.unwound = false;
}

cuda::Stream Runtime::pointer_of(nb::handle stream) {
  static const nb::handle name = PyUnicode_InternFromString("ptr");
  return cuda::Stream(nb::cast<u64>(stream.attr(name)));
}

void Runtime::keep_alive_for_rings(const char* name, Context& context, nb::handle operand) {
  context.pending_operands.add(operand);
  if (context.pending_operands.full()) quiet_rings(name, context);
}

void Runtime::quiet_rings(const char* name, Context& context) {
  const u64 mark = context.pending_operands.mark();
  run(name, [&](WaitContext& waiter) { context.path.quiet(waiter); }, context.path.progress());
  context.pending_operands.release(mark);
}

void Runtime::quiet_users_rings(const char* name) {
  for (const auto& context : std::vector(job.contexts)) quiet_rings(name, *context);
}

void Runtime::keep_alive_for_streams(nb::handle operand) {
  stream_operands.emplace_back(job.gpu->path.log().latest(), nb::borrow(operand));
  release_from_streams();
}

void Runtime::await_stream_fetch(const char* name) {
  const u64 number = stream_fetches.oldest();
  StreamPath& path = job.gpu->path;
  // Calls on other streams may have lower numbers, and be unfinished.
  run(name, [&](WaitContext& waiter) { path.finished(waiter, number, true); });
  job.health.check();
  if (!stream_fetches.empty() && stream_fetches.oldest() == number) stream_fetches.deliver_oldest(path);
}

void Runtime::release_from_streams() {
  stream_fetches.deliver_finished(job.gpu->path);
  while (!stream_operands.empty() && stream_operands.front().first <= job.gpu->path.log().finished()) {
    // Dropping an object can run any Python code, so the list is put in order first.
    const nb::object dropped = std::move(stream_operands.front().second);
    stream_operands.pop_front();
  }
}

nb::dict counters_dict(const Counters& counters) {
  nb::dict out;
  out["wqes"] = counters.wqes;
  out["doorbells"] = counters.doorbells;
  out["cqes"] = counters.cqes;
  out["quiets"] = counters.quiets;
  out["bytes_put"] = counters.bytes_put;
  out["bytes_got"] = counters.bytes_got;
  return out;
}

void CurrentRuntime::set(nb::handle runtime) {
  const nb::object previous = nb::steal(object_);
  pointer_ = runtime.is_none() ? nullptr : nb::cast<Runtime*>(runtime);
  object_ = pointer_ ? runtime.inc_ref().ptr() : nullptr;
  CCaller::change_job(pointer_, previous);
}

PyObject* CurrentRuntime::absent() {
  throw_error(ErrorKind::Runtime, "pyshmem is not running: call pyshmem.init() first");
}

}  // namespace pyshmem::core
