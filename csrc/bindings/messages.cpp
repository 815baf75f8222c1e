// What the PyTorch backend's CUDA messages need of the core.
#include "runtime.h"

namespace pyshmem::core {
namespace {

template <class F>
void on_path(const char* name, F f) {
  const CurrentRuntime runtime;
  PythonCall(name, runtime->job.health, nullptr).run([&](WaitContext& waiter) {
    waiter.before_blocking();
    const cuda::ScopedContext current(runtime->job.gpu->context.device->context());
    f(waiter, runtime->job.gpu->path);
  });
}

void start_attending(u64 attend, u64 mark, u32 threads, u64 attendance, u64 marked, bool overlaps) {
  const AttendingKernels kernels{cuda::Function(attend),
                                 cuda::Function(mark),
                                 threads,
                                 reinterpret_cast<void*>(attendance),
                                 reinterpret_cast<u64*>(marked),
                                 overlaps};
  on_path("a message", [&](WaitContext&, StreamPath& path) { path.attendant.start(kernels); });
}

bool stop_attending() {
  bool in_graphs;
  on_path("a message", [&](WaitContext&, StreamPath& path) { in_graphs = path.attendant.stop(); });
  return in_graphs;
}

void launch_for_messages(u64 function, u64 stream, u32 blocks, u32 threads, nb::bytes call, u64 number) {
  const char* const data = call.c_str();
  on_path("a message", [&](WaitContext&, StreamPath& path) {
    path.launch_for_messages(cuda::Function(function), cuda::Stream(stream), blocks, threads, data, number);
  });
}

void attend_other_streams(u64 stream) {
  on_path("a message",
          [&](WaitContext&, StreamPath& path) { path.attendant.attend_other_streams(cuda::Stream(stream)); });
}

void hold_message() { CurrentRuntime()->job.gpu->path.attendant.hold(); }
void release_message() { CurrentRuntime()->job.gpu->path.attendant.release(); }

void launch_attended(u64 stream, nb::handle launch) {
  if (!CurrentRuntime()->job.gpu->path.attendant.active()) return void(launch());
  on_path("a launch", [&](WaitContext& waiter, StreamPath& path) {
    path.attendant.around_kernel(cuda::Stream(stream), [&] {
      static_cast<PythonCall&>(waiter).resume();
      launch();
      waiter.before_blocking();
    });
  });
}

}  // namespace

void bind_messages(nb::module_& module) {
  module.def("start_attending", start_attending);
  module.def("stop_attending", stop_attending);
  module.def("launch_for_messages", launch_for_messages);
  module.def("hold_message", hold_message);
  module.def("attend_other_streams", attend_other_streams);
  module.def("release_message", release_message);
  module.def("launch_attended", launch_attended);
}

}  // namespace pyshmem::core
