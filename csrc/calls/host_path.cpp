#include "host_path.h"

#include <algorithm>

namespace pyshmem::core {

HostPath::HostPath(const Heap& heap, Nic& nic, bool direct)
    : heap_(heap),
      nic_(nic),
      direct_(direct),
      queues_(direct && !std::ranges::count(heap.shifts(), kUnmapped) ? 0 : heap.peers().size()),
      opened_(queues_.size()) {}

void HostPath::assist(Call& call) {
  nic_.attend(call);
  for (const auto& queue : opened()) queue->serve(call);
}

Queue& HostPath::open_queue(int pe) {
  const std::lock_guard lock(opening_);
  for (const auto& queue : opened()) {
    if (queue->memory().pe == pe) return *queue;
  }
  opened_[open_count_] = Queue::for_host(nic_, pe, depth_for(queues_.size()));
  return *opened_[open_count_++];
}

Queue& HostPath::connect(Call& call, int pe) {
  call.block();
  Queue& queue = open_queue(pe);
  queue.await_connection(call);
  queues_[pe] = &queue;
  return queue;
}

}  // namespace pyshmem::core
