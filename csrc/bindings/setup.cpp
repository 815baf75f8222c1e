// What the Python package needs to start a job and end it.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "csrc/rma/self_test.h"
#include "operand.h"
#include "refs.h"
#include "team_lock.h"

namespace pyshmem::core {
namespace {

using namespace nb::literals;

void start_gpu(Runtime& self, const DeviceRef& device, const HeapRef& heap, GpuRoute route, bool one_gpu,
               bool time_sliced, u32 sm_share, u32 waiting_sms, const std::vector<int>& cliques,
               const std::map<std::string, u64>& kernels, nb::object stream_getter) {
  Job& job = self.job;
  std::unique_ptr<Gpu> gpu;
  const cuda::Stream stream = Runtime::pointer_of(stream_getter());
  self.run("GPU start-up", [&](WaitContext& waiter) {
    waiter.before_blocking();
    gpu = std::make_unique<Gpu>(waiter, device.device, heap.heap, job.transport,
                                GpuSharing{route, one_gpu, time_sliced, {sm_share, waiting_sms}, cliques},
                                kernels);
    if (!job.transport.has_rings()) return;
    const auto self_test = [&] {
      return gpu->path.self_test(waiter, stream, cuda::Function(kernels.at("self_test")));
    };
    SelfTestMemory outcome = self_test();
    // The driver's word on the order of a NIC's writes does not hold for every layout of the buses.
    if (completion_overtook_data(outcome) && !gpu->context.handle().needs_flush) {
      gpu->context.enable_flush();
      outcome = self_test();
    }
    check_self_test_result(outcome, job.transport.describe(), true);
  });
  self.stream_getter = std::move(stream_getter);
  job.gpu = std::move(gpu);
}

u64 agree(Runtime& self, const std::string& description, u64 votes) {
  self.job.health.check();
  const TeamLock team_lock(self, description.c_str(), self.job.world, false);
  self.job.health.activity().set_dynamic_name(description.c_str());
  self.run(description.c_str(),
           [&](WaitContext& waiter) { votes = self.job.world.agree(waiter, Signature(description), votes); });
  return votes;
}

template <class F>
void complete_calls(Runtime& self, F then) {
  self.job.health.check();
  self.run("finalize",
           [&, gpu = self.job.gpu.get()](WaitContext& waiter) { gpu && gpu->path.idle(waiter, 0); });
  self.quiet_all("finalize", then);
}

void leave(Runtime& self, bool permanently) {
  complete_calls(self, [&](WaitContext& waiter) { self.job.leave(waiter, permanently); });
}

void bind_runtime(nb::class_<Runtime>& runtime) {
  runtime
      .def(
          "__init__",
          [](Runtime* self, const HeapRef& heap, int me, bool direct, u64 timeout_ns, bool flexible_deadlines,
             bool oversubscribed, const std::map<int, int>& neighbours, const std::map<int, int>& relays,
             std::vector<int> hosts, u64 first_index, std::optional<u64> seed) {
            new (self) Runtime(heap.heap, {me,
                                           direct,
                                           timeout_ns,
                                           flexible_deadlines,
                                           oversubscribed,
                                           {neighbours, relays},
                                           std::move(hosts),
                                           {first_index, seed}});
          },
          "heap"_a, "me"_a, "direct"_a, "timeout_ns"_a, "flexible_deadlines"_a, "crowded"_a, "neighbours"_a,
          "relays"_a, "hosts"_a, "first_index"_a, "seed"_a.none())
      .def("start_gpu", start_gpu)
      .def("device_handle",
           [](const Runtime& self) {
             const DeviceHandle handle = self.job.gpu->context.latest_handle();
             return nb::bytes(&handle, sizeof handle);
           })
      .def("agree", agree)
      .def(
          "set_backlog",
          [](Runtime& self, nb::object wait) { self.backlog = wait.is_none() ? nb::object() : wait; },
          nb::arg().none())
      .def("synchronize",
           [](Runtime& self, const std::string& name) {
             self.job.health.activity().set_dynamic_name(name.c_str());
             self.run_on_stream(name.c_str(), [](WaitContext& waiter, StreamPath& path, cuda::Stream stream) {
               path.synchronize(waiter, stream);
             });
           })
      .def("gpu_idle",
           [](Runtime& self, u64 timeout_ns) {
             bool idle;
             const cuda::Stream stream = self.current_stream();
             self.run("an allocation", [&](WaitContext& waiter) {
               idle = self.job.gpu->path.idle(waiter, timeout_ns);
               if (idle) self.job.gpu->path.drain(waiter, stream);
             });
             return idle;
           })
      .def("quiet_host",
           [](Runtime& self) {
             self.quiet_users_rings("quiet");
             self.quiet_rings("quiet", self.job.context);
           })
      .def(
          "locate",
          [](const Runtime& self, nb::handle array) {
            const Operand operand(array.ptr(), "array");
            return u64(operand.view.data - symmetric_heap(self.job, operand, "array")->base());
          },
          "array"_a.none())
      .def(
          "check_pe", [](const Runtime& self, nb::handle pe) { return peer(self.job.context, pe.ptr()); },
          "pe"_a.none())
      .def("check", [](Runtime& self) { self.job.health.check(); })
      .def("begin_test",
           [](Runtime& self) {
             self.job.health.check();
             self.job.health.activity().begin_poll();
             self.job.health.activity().enter("test");
           })
      .def_prop_ro("clock", [](const Runtime& self) { return self.job.health.clock(); })
      .def("overdue", [](const Runtime& self, u64 since) { return self.job.health.overdue(since); })
      .def_prop_ro("reported", [](const Runtime& self) { return self.job.health.reported(); })
      .def("fail", [](Runtime& self, const std::string& why) { self.job.health.fail(ErrorKind::Peer, why); })
      .def("fail_with_mismatch",
           [](Runtime& self, const std::string& why) { self.job.health.fail(ErrorKind::Mismatch, why); })
      .def("fail_in_kernel",
           [](Runtime& self, const std::string& why) { self.job.health.fail(ErrorKind::Kernel, why); })
      .def("leave", leave, nb::arg("for_good") = true)
      .def("complete_calls", [](Runtime& self) { complete_calls(self, [](WaitContext&) {}); })
      .def("close", [](Runtime& self) { self.job.close(); }, ReleaseGil());
}

}  // namespace

void bind_setup(nb::module_& module) {
  nb::enum_<GpuRoute>(module, "GpuRoute")
      .value("DIRECT", GpuRoute::Direct)
      .value("MIXED", GpuRoute::Mixed)
      .value("QUEUED", GpuRoute::Queued);
  bind_memory(module);
  nb::class_<Runtime> runtime(module, "Runtime");
  bind_runtime(runtime);
  bind_chunks(runtime);
  bind_exit(module, runtime);
  bind_network(runtime);
  bind_trace(module, runtime);
  bind_external(module, runtime);
  module.def("activate", CurrentRuntime::set, "runtime"_a.none());
  module.def("gpu_reserved_bytes", GpuLayout::bytes);
  module.def("team_offset", Team::offset);
  module.attr("MAX_PES") = kMaxPes;
  module.attr("WINDOW_ALIGNMENT") = kWindowAlignment;
}

}  // namespace pyshmem::core
