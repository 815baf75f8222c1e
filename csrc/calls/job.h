// Everything that one PE of a running job has, in the order in which it depends on itself.
#pragma once

#include "../job/watchdog.h"
#include "agreement.h"
#include "stream_path.h"

namespace pyshmem::core {

struct Settings {
  int me;
  bool direct;
  u64 timeout_ns;
  bool crowded;
  std::vector<int> sockets;  // to each PE; -1 for this one
  Stress stress;
};

struct Gpu {
  Gpu(std::shared_ptr<cuda::Device> device, std::shared_ptr<Heap> heap, const Heap& cpu_heap, Health& health,
      SoftNic& nic, bool direct, GpuSharing sharing, const std::map<std::string, u64>& kernels)
      : context(std::move(device), std::move(heap), cpu_heap, health, nic, direct, sharing),
        path(context, nic, kernels) {}

  DeviceContext context;
  StreamPath path;
};

struct Job {
  // The heap has one chunk, of kControlBytes.
  Job(std::shared_ptr<Heap> cpu_heap, const Settings& settings)
      : heap(std::move(cpu_heap)),
        health(settings.me, controls(*heap), settings.timeout_ns, settings.crowded),
        watchdog(health, settings.sockets),
        nic(health, settings.stress),
        host(*heap, nic, settings.direct),
        agreement(health, host, settings.stress.first_index) {
    nic.register_chunk(*heap);
  }

  // `stream` is the caller's current one, if there is a GPU heap.
  void quiet(Call& call, std::optional<cuda::Stream> stream) {
    host.quiet(call);
    if (stream) gpu->path.quiet(call, *stream);
  }

  // A kernel cannot wait for a host ring, so with two heaps those are completed.
  void fence(Call& call, bool with_gpu) {
    if (!with_gpu) return host.fence();
    host.quiet(call);
    gpu->path.fence();
  }

  const std::shared_ptr<Heap> heap;
  Health health;
  Watchdog watchdog;
  SoftNic nic;
  HostPath host;
  Agreement agreement;
  std::unique_ptr<Gpu> gpu;  // from the first use of the GPU on

 private:
  static std::vector<Control*> controls(const Heap& heap) {
    std::vector<Control*> all;
    for (size_t pe = 0; pe < heap.peers().size(); ++pe)
      all.push_back(heap.on(pe, reinterpret_cast<Control*>(heap.base())));
    return all;
  }
};

}  // namespace pyshmem::core
