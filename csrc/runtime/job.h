// Everything that one PE of a running job has. Later members depend on earlier ones.
#pragma once

#include <numeric>

#include "context.h"
#include "csrc/collectives/rendezvous.h"
#include "csrc/collectives/team.h"
#include "csrc/failure/watchdog.h"
#include "csrc/messages/messenger.h"
#include "csrc/rma/stream/semaphores.h"
#include "csrc/rma/stream/stream_path.h"

namespace pyshmem::core {

struct Settings {
  int me;
  bool direct;  // on a host
  u64 timeout_ns;
  bool flexible_deadlines;
  bool oversubscribed;
  Sockets sockets;
  std::vector<int> hosts;  // a number for each PE's
  FaultInjectionSettings fault_injection;
};

struct Gpu {
  Gpu(WaitContext& waiter, std::shared_ptr<cuda::Device> device, std::shared_ptr<Heap> heap,
      TransportManager& transport, GpuSharing sharing, const std::map<std::string, u64>& kernels)
      : context(waiter, std::move(device), std::move(heap), transport, sharing),
        path(context, transport, kernels) {}

  DeviceContext context;
  StreamPath path;
};

struct Job {
  // The heap's first chunk is mapped, but not yet committed.
  Job(std::shared_ptr<Heap> cpu_heap, const Settings& settings)
      : settings(settings),
        heap(std::move(cpu_heap)),
        health(settings.me, controls(*heap), settings.timeout_ns, settings.oversubscribed),
        watchdog(health, settings.sockets, settings.flexible_deadlines),
        transport(health, heap, settings.fault_injection),
        context(*heap, transport, settings.direct, {all_pes(health), settings.me}),
        world(health, context.path, pages, all_pes(health), 0, settings.hosts,
              settings.fault_injection.first_index),
        rendezvous(health, context.path) {}

  // Leaves the job, once this PE's calls are complete. After this, no PE addresses another. Unless it leaves
  // `permanently`, the PEs only synchronise, and may still make collective calls.
  void leave(WaitContext& waiter, bool permanently);
  // Ends its part in the job, whether or not it has left.
  void close();

  const Settings settings;
  const std::shared_ptr<Heap> heap;
  Health health;
  Watchdog watchdog;
  TransportManager transport;
  Context context;  // the default one
  const PageMap pages;
  Team world;
  Rendezvous rendezvous;
  // The user's contexts and teams. Python's objects refer to them weakly, so that they end with the job.
  std::vector<std::shared_ptr<Context>> contexts;
  std::array<std::shared_ptr<Team>, kMaxTeams> teams;  // by slot
  std::unique_ptr<Gpu> gpu;                            // from the first use of the GPU on
  std::unique_ptr<Semaphores> semaphores;              // from the first import of one on
  std::shared_ptr<messages::Messenger> messenger;      // the PyTorch backend's latest

 private:
  static std::vector<int> all_pes(const Health& health) {
    std::vector<int> pes(health.pes());
    std::iota(pes.begin(), pes.end(), 0);
    return pes;
  }

  static std::vector<Control*> controls(const Heap& heap) {
    std::vector<Control*> all;
    for (size_t pe = 0; pe < heap.peers().size(); ++pe) {
      all.push_back(heap.maps(pe) ? heap.peer_ptr(pe, &HostLayout::of(heap.base()).control) : nullptr);
    }
    return all;
  }
};

}  // namespace pyshmem::core
