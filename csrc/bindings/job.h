// Everything that one PE of a running job has. Later members depend on earlier ones.
#pragma once

#include "../calls/stream_path.h"
#include "../collectives/team.h"
#include "../job/watchdog.h"
#include "context.h"

namespace pyshmem::core {

struct Settings {
  int me;
  bool direct;
  u64 timeout_ns;
  bool crowded;
  std::vector<int> sockets;  // to each PE; -1 for this one
  std::vector<int> hosts;    // a number for each PE's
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
  // The heap has one chunk, of Team::kReservedBytes.
  Job(std::shared_ptr<Heap> cpu_heap, const Settings& settings)
      : settings(settings),
        heap(std::move(cpu_heap)),
        health(settings.me, controls(*heap), settings.timeout_ns, settings.crowded),
        watchdog(health, settings.sockets),
        nic(health, settings.stress),
        context(*heap, nic, settings.direct, {0, 1, health.pes(), settings.me}),
        world(health, context.path, context.members, 0, settings.hosts, settings.stress.first_index) {
    nic.register_chunk(*heap);
  }

  const Settings settings;
  const std::shared_ptr<Heap> heap;
  Health health;
  Watchdog watchdog;
  SoftNic nic;
  Context context;  // the default one
  Team world;
  // The user's. Python's objects refer to them weakly, so that they end with the job.
  std::vector<std::shared_ptr<Context>> contexts;
  std::array<std::shared_ptr<Team>, kMaxTeams> teams;  // by slot
  std::unique_ptr<Gpu> gpu;                            // from the first use of the GPU on

 private:
  static std::vector<Control*> controls(const Heap& heap) {
    std::vector<Control*> all;
    for (size_t pe = 0; pe < heap.peers().size(); ++pe) {
      all.push_back(heap.on(pe, reinterpret_cast<Control*>(heap.base())));
    }
    return all;
  }
};

}  // namespace pyshmem::core
