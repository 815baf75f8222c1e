// What the Python package needs to start a job, grow its heaps and end it.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "operand.h"

namespace pyshmem::core {
namespace {

using namespace nb::literals;
using Released = nb::call_guard<nb::gil_scoped_release>;

// Python holds these by value, so that C++ can share what they point to without the GIL.
struct DeviceRef {
  std::shared_ptr<cuda::Device> device;
};

struct HeapRef {
  std::shared_ptr<Heap> heap;
};

void bind_memory(nb::module_& module) {
  nb::class_<DeviceRef>(module, "Device")
      .def("__init__", [](DeviceRef* self,
                          int ordinal) { new (self) DeviceRef{std::make_shared<cuda::Device>(ordinal)}; })
      .def_prop_ro("memory_bytes", [](const DeviceRef& self) { return self.device->memory_bytes(); })
      .def_prop_ro("under_mps",
                   [](const DeviceRef& self) { return bool(self.device->get(cuda::kMpsEnabled)); });

  nb::class_<HeapRef>(module, "Heap")
      .def(
          "__init__",
          [](HeapRef* self, int me, int pes, u64 stride, const DeviceRef* gpu) {
            auto window = gpu ? gpu_window(gpu->device, pes * stride) : host_window(pes * stride);
            new (self) HeapRef{std::make_shared<Heap>(std::move(window), me, pes, stride)};
          },
          "me"_a, "pes"_a, "stride"_a, "device"_a.none())
      .def_prop_ro("base", [](const HeapRef& self) { return reinterpret_cast<u64>(self.heap->base()); })
      .def_prop_ro("stride", [](const HeapRef& self) { return self.heap->stride(); })
      .def_prop_ro("bytes", [](const HeapRef& self) { return self.heap->bytes(); })
      .def("make_key",
           [](const HeapRef& self, u32 random) {
             return Regions::make_key(self.heap->on_gpu(), self.heap->table().count, random);
           })
      .def(
          "create", [](HeapRef& self, u64 bytes) { return self.heap->create(bytes); }, Released())
      .def(
          "attach", [](HeapRef& self, int pe, u64 bytes, int fd) { self.heap->attach(pe, bytes, fd); },
          Released())
      .def(
          "discard", [](HeapRef& self, u64 bytes) { self.heap->discard(bytes); }, Released())
      .def("commit", [](HeapRef& self, u64 bytes, const std::vector<u64>& bases,
                        const std::vector<u32>& keys) { self.heap->commit(bytes, bases, keys); })
      .def("add_array", [](HeapRef& self, u64 offset, u64 bytes) { self.heap->add_array(offset, bytes); })
      .def("remove_array", [](HeapRef& self, u64 offset) { self.heap->remove_array(offset); });
}

void start_gpu(Runtime& self, const DeviceRef& device, const HeapRef& heap, bool one_gpu, bool time_sliced,
               u32 sm_share, const std::map<std::string, u64>& kernels, nb::object stream_getter) {
  Job& job = self.job;
  std::unique_ptr<Gpu> gpu;
  self.run("GPU start-up", [&](Call& call) {
    call.block();
    job.nic.register_chunk(*heap.heap);
    gpu = std::make_unique<Gpu>(device.device, heap.heap, *job.heap, job.health, job.nic, job.settings.direct,
                                GpuSharing{one_gpu, time_sliced, sm_share}, kernels);
  });
  self.stream_getter = std::move(stream_getter);
  job.gpu = std::move(gpu);
}

u64 agree(Runtime& self, const std::string& description, u64 votes) {
  self.job.health.check();
  self.run(description.c_str(),
           [&](Call& call) { votes = self.job.world.agree(call, Signature(description), votes); });
  return votes;
}

// After this, no PE addresses another.
void leave(Runtime& self) {
  Job& job = self.job;
  job.health.check();
  self.run("finalize", [&, gpu = job.gpu.get()](Call& call) { gpu && gpu->path.idle(call, 0); });
  self.quiet_all("finalize", [&](Call& call) {
    store(&job.health.own().leaving, 1u);
    job.world.agree(call, kFinalize);
    job.context.path.quiet(call);
  });
}

nb::dict stats(Runtime& self) {
  Counters sum = self.counted;
  const auto stream =
      self.job.gpu && !self.job.health.stopped() ? std::optional(self.current_stream()) : std::nullopt;
  self.run("stats", [&, gpu = self.job.gpu.get()](Call& call) {
    if (stream) gpu->path.synchronize(call, *stream);
    if (gpu) sum.quiets += gpu->context.quiets();
    sum += self.job.nic.counters();
  });
  return counters_dict(sum);
}

void bind_runtime(nb::module_& module) {
  nb::class_<Runtime>(module, "Runtime")
      .def(
          "__init__",
          [](Runtime* self, const HeapRef& heap, int me, bool direct, u64 timeout_ns, bool crowded,
             std::vector<int> sockets, std::vector<int> hosts, u64 first_index, std::optional<u64> seed) {
            new (self) Runtime(
                heap.heap,
                {me, direct, timeout_ns, crowded, std::move(sockets), std::move(hosts), {first_index, seed}});
          },
          "heap"_a, "me"_a, "direct"_a, "timeout_ns"_a, "crowded"_a, "sockets"_a, "hosts"_a, "first_index"_a,
          "seed"_a.none())
      .def("start_gpu", start_gpu)
      .def(
          "publish_chunk",
          [](Runtime& self, const HeapRef& grown) {
            self.job.nic.register_chunk(*grown.heap);
            if (grown.heap->on_gpu()) self.job.gpu->context.publish_chunk();
          },
          Released())
      .def("device_handle",
           [](const Runtime& self) {
             const DeviceHandle handle = self.job.gpu->context.latest_handle();
             return nb::bytes(&handle, sizeof handle);
           })
      .def("agree", agree)
      .def("synchronize",
           [](Runtime& self, const std::string& name) {
             self.run_on_stream(name.c_str(), [](Call& call, StreamPath& path, cuda::Stream stream) {
               path.synchronize(call, stream);
             });
           })
      .def("gpu_idle",
           [](Runtime& self, u64 patience_ns) {
             bool idle;
             self.run("an allocation", [&](Call& call) {
               idle = self.job.gpu->path.idle(call, patience_ns);
               if (idle) self.job.nic.settle_kernels(call);
             });
             return idle;
           })
      .def("quiet_host",
           [](Runtime& self) {
             self.quiet_users_rings("an allocation");
             self.quiet_rings("an allocation", self.job.context);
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
      .def("stats", stats)
      .def("check", [](Runtime& self) { self.job.health.check(); })
      .def_prop_ro("reported", [](const Runtime& self) { return self.job.health.reported(); })
      .def("fail", [](Runtime& self, const std::string& why) { self.job.health.fail(ErrorKind::Peer, why); })
      .def("leave", leave)
      .def(
          "close",
          [](Runtime& self) {
            Health& health = self.job.health;
            self.job.watchdog.stop();
            if (health.failed()) health.spread();
            store(&health.own().finished, 1u);
            health.close();
          },
          Released())
      .def_prop_ro("all_closed", [](const Runtime& self) {
        return self.job.health.pes_where([](const Control& other) { return !load(&other.finished); }).empty();
      });
}

}  // namespace

void bind_setup(nb::module_& module) {
  bind_memory(module);
  bind_runtime(module);
  module.def("activate", Current::set, "runtime"_a.none());
  module.def("gpu_reserved_bytes", GpuLayout::bytes);
  module.attr("CPU_RESERVED_BYTES") =
      (Team::kReservedBytes + kWindowAlignment - 1) / kWindowAlignment * kWindowAlignment;
  module.attr("MAX_PES") = kMaxPes;
  module.attr("WINDOW_ALIGNMENT") = kWindowAlignment;
}

}  // namespace pyshmem::core
