#include "queue.h"

#include <cstring>

#include "../engine/ring_layout.h"

namespace pyshmem::core {
namespace {

std::shared_ptr<char> zeroed(u64 bytes) {
  constexpr std::align_val_t kAlignment{64};
  char* memory = static_cast<char*>(std::memset(operator new(bytes, kAlignment), 0, bytes));
  return {memory, [](char* p) { operator delete(p, kAlignment); }};
}

}  // namespace

std::shared_ptr<Queue> Queue::for_host(SoftNic& nic, int pe, u32 depth) {
  return open(nic, pe, depth,
              {zeroed(shared_ring_bytes(depth, depth)),
               zeroed(depth * sizeof(BlockNote)),
               std::make_shared<Ring>(),
               {}});
}

std::shared_ptr<Queue> Queue::for_kernels(SoftNic& nic, int pe, u32 depth,
                                          std::shared_ptr<cuda::Device> device, std::shared_ptr<Ring> ring) {
  nic.serve_gpu(device->ordinal());
  return open(nic, pe, depth,
              {device->allocate_pinned(shared_ring_bytes(depth, depth)),
               device->allocate(depth * sizeof(BlockNote)), std::move(ring), device});
}

std::shared_ptr<Queue> Queue::open(SoftNic& nic, int pe, u32 depth, Parts parts) {
  const Ring fresh = lay_out_ring(parts.shared.get(), reinterpret_cast<BlockNote*>(parts.notes.get()), depth,
                                  depth, nic.next_qpn_++ & 0xffffff, pe, nic.stress.first_index);
  if (parts.device) {
    parts.device->write(parts.ring.get(), &fresh, sizeof fresh);
  } else {
    *parts.ring = fresh;
  }
  const std::shared_ptr<Queue> queue(new Queue(nic, fresh.memory, std::move(parts)));
  const std::lock_guard lock(nic.mutex_);
  nic.queues_.push_back(queue);
  return queue;
}

Queue::Queue(SoftNic& nic, const RingMemory& memory, Parts parts)
    : nic_(nic),
      shared_(std::move(parts.shared)),
      notes_(std::move(parts.notes)),
      ring_(std::move(parts.ring)),
      device_(std::move(parts.device)),
      memory_(memory),
      executor_(memory, nic.stress.first_index, nic.health_.me(), nic.regions_, nic.backend()) {
  nic.engine_.add(executor_, for_kernels());
}

Queue::~Queue() {
  nic_.engine_.remove(executor_);
  try {
    const Counters last = snapshot().counters;
    const std::lock_guard lock(nic_.mutex_);
    nic_.retired_ += last;
  } catch (const Error&) {
    // The CUDA context is lost, and the counters with it.
  }
}

Ring Queue::snapshot() const {
  Ring copy;
  if (device_) {
    device_->read(&copy, ring(), sizeof copy);
    return copy;
  }
  const Counters& live = ring_->counters;
  copy.ready = load(&ring_->ready);
  copy.counters = {load(&live.wqes),   load(&live.doorbells), load(&live.cqes),
                   load(&live.quiets), load(&live.bytes_put), load(&live.bytes_got)};
  return copy;
}

void Queue::settle(Call& call) {
  const u64 rung = executor_.rung();
  if (executor_.completed() < rung) nic_.wake();
  call.wait(Awaited::Completion, memory_.pe, [&] { return executor_.completed() >= rung; });
  // The kernel that posted may have ended without looking at its CQ.
  if (const u32 error = executor_.error()) call.report(Cause::Completion, memory_.pe, error);
  call.health.check();
}

void Queue::posted(Call& call, bool ok) {
  if (ok) return nic_.wake();
  executor_.settle();  // The caller's buffers are about to be released.
  call.health.raise();
}

// Nothing marks where the oldest whole WQE starts, so this finds the earliest block from which WQEs with
// the right numbers lead to the newest.
std::vector<std::string> Queue::contents() const {
  const u64 end = snapshot().ready;
  WqeBuffer spare;
  ParsedWqe wqe;
  for (u64 start = end - std::min<u64>(memory_.depth, end - nic_.stress.first_index); start < end; ++start) {
    std::vector<std::string> found;
    for (u64 index = start; index < end; index += wqe.blocks) {
      const auto bytes = unwrap(memory_.wqes, memory_.depth, index, spare);
      if (parse(bytes, Transport::Rc, wqe) || wqe.index != u16(index) || wqe.qpn != memory_.qpn) break;
      found.emplace_back(bytes.begin(), bytes.end());
      if (index + wqe.blocks == end) return found;
    }
  }
  return {};
}

}  // namespace pyshmem::core
