#include "soft_nic.h"

#include "queue.h"

namespace pyshmem::core {

SoftNic::SoftNic(Health& health, Stress stress)
    : stress(stress), health_(health), regions_(health.pes()), loopback_(regions_), engine_(health) {
  if (stress.seed) unruly_.emplace(loopback_, *stress.seed + health.me());
}

void SoftNic::register_chunk(const Heap& heap) {
  const ChunkTable& table = heap.table();
  const u64 chunk = table.count - 1, start = chunk ? table.ends[chunk - 1] : 0;
  for (int pe = 0; pe < health_.pes(); ++pe) {
    const PeerKeys& peer = table.peers[pe];
    regions_.add(pe, {peer.base + start, table.ends[chunk] - start, heap.on(pe, heap.base()) + start,
                      heap.on_gpu(), peer.keys[chunk]});
  }
}

std::vector<std::shared_ptr<Queue>> SoftNic::queues() {
  std::vector<std::shared_ptr<Queue>> open;
  const std::lock_guard lock(mutex_);
  std::erase_if(queues_, [](const auto& queue) { return queue.expired(); });
  for (const auto& queue : queues_) {
    if (auto alive = queue.lock()) open.push_back(std::move(alive));
  }
  return open;
}

void SoftNic::settle_kernels(Call& call) {
  for (const auto& queue : queues()) {
    if (queue->for_kernels()) queue->settle(call);
  }
}

Counters SoftNic::counters() {
  Counters sum{};
  const auto open = queues();
  for (const auto& queue : open) sum += queue->snapshot().counters;
  const std::lock_guard lock(mutex_);
  return sum += retired_;
}

}  // namespace pyshmem::core
