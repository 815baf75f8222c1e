// What a command buffer needs of CUDA graphs beyond CuPy's capture: launches that keep this PE's order, and
// access to kernels and their nodes.
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/vector.h>

#include "csrc/cuda/capture.h"
#include "runtime.h"

namespace pyshmem::core {
namespace {

using namespace nb::literals;

// By PE, the fields of a Traffic.
using Rows = std::map<int, std::array<u64, 3>>;

struct Replay {
  cuda::GraphExec graph;
  std::vector<int> teams;  // the slots of those whose collectives it holds
  Rows traffic;            // what no ring counts
};

u64 launch(const Replay& self, nb::object stream, u64 after, nb::handle in_use) {
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  if (stream.is_none()) stream = runtime->stream_getter();
  std::vector<cuda::Stream> previous;
  for (const int slot : self.teams) {
    if (const nb::handle last = runtime->team_streams[slot]; last && !last.is(stream))
      previous.push_back(Runtime::pointer_of(last));
  }
  const cuda::Stream cuda_stream = Runtime::pointer_of(stream);
  u64 number;
  runtime->run("submit", [&](WaitContext& waiter) {
    number = runtime->job.gpu->path.replay(waiter, cuda_stream, self.graph, after, previous);
  });
  for (const int slot : self.teams) runtime->team_streams[slot] = stream;
  for (const auto& [pe, row] : self.traffic) runtime->traffic.at(pe) += {row[0], row[1], row[2]};
  runtime->keep_alive_for_streams(in_use);
  return number;
}

bool replayed(u64 number, bool wait) {
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  bool finished;
  runtime->run("a submission's wait", [&](WaitContext& waiter) {
    finished = runtime->job.gpu->path.finished(waiter, number, wait);
  });
  runtime->job.health.check();
  runtime->release_from_streams();
  return finished;
}

// Lets kernels change the launch that a stream has just captured, and returns their handle to it.
u64 expose_last_launch(u64 stream) {
  const cuda::GraphNode last = cuda::last_launch(cuda::Stream(stream));
  cuda::DeviceUpdatable value;
  cuda::cuGraphKernelNodeSetAttribute(last, cuda::kDeviceUpdatable, &value);
  cuda::cuGraphKernelNodeGetAttribute(last, cuda::kDeviceUpdatable, &value);
  return value.node;
}

// Starting the next kernel any sooner could take the room that a peer's kernel needs, for which the launch
// may be waiting.
void overlap_last_launch(u64 stream) { cuda::overlap_last_launch(cuda::Stream(stream), {}); }

std::vector<size_t> parameter_sizes(u64 kernel) {
  std::vector<size_t> sizes;
  for (size_t offset, size;
       !cuda::cuFuncGetParamInfo.unchecked(cuda::Function(kernel), sizes.size(), &offset, &size);) {
    sizes.push_back(size);
  }
  return sizes;
}

}  // namespace

void bind_replay(nb::module_& module) {
  nb::class_<Replay>(module, "Replay")
      .def("__init__",
           [](Replay* self, u64 graph, std::vector<int> teams, Rows traffic) {
             new (self) Replay{cuda::GraphExec(graph), std::move(teams), std::move(traffic)};
           })
      .def("launch", launch, "stream"_a.none(), "after"_a, "in_use"_a);
  module.def("replayed", replayed);
  module.def("expose_last_launch", expose_last_launch);
  module.def("overlap_last_launch", overlap_last_launch);
  module.def("parameter_sizes", parameter_sizes);
}

}  // namespace pyshmem::core
