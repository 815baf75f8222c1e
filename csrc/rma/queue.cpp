#include "queue.h"

#include <cstring>

#include "csrc/engine/ring_layout.h"

namespace pyshmem::core {

std::shared_ptr<Queue> Queue::for_host(TransportManager& transport, int pe, u32 depth) {
  return open(transport, pe, depth, nullptr, std::make_shared<Ring>());
}

std::shared_ptr<Queue> Queue::for_kernels(TransportManager& transport, int pe, u32 depth,
                                          std::shared_ptr<cuda::Device> device, std::shared_ptr<Ring> ring) {
  transport.serve_gpu(device->ordinal());
  return open(transport, pe, depth, std::move(device), std::move(ring));
}

std::shared_ptr<Queue> Queue::open(TransportManager& transport, int pe, u32 depth,
                                   std::shared_ptr<cuda::Device> device, std::shared_ptr<Ring> ring) {
  const std::shared_ptr<Queue> queue(new Queue(transport, pe, depth, std::move(device), std::move(ring)));
  const std::lock_guard lock(transport.mutex_);
  transport.queues_.push_back(queue);
  return queue;
}

Queue::Queue(TransportManager& transport, int pe, u32 depth, std::shared_ptr<cuda::Device> device,
             std::shared_ptr<Ring> ring)
    : transport_(transport), device_(std::move(device)), ring_(std::move(ring)) {
  Ring fresh{};
  if (transport.has_rings()) {
    nic_ring_ = transport.network_->open_ring(pe, depth, device_);
    fresh.memory = nic_ring_->memory;
    memory_ = nic_ring_->on_host;
    shared_ = allocate(sizeof(u32), true);
    fresh.memory.doorbell_pending = memory_.doorbell_pending = reinterpret_cast<u32*>(shared_.get());
    if (device_ && memory_.address) {
      const u64 bytes = transport.health_.pes() * sizeof(AddressVector);
      address_vectors_ = allocate(bytes, false);
      device_->write(address_vectors_.get(), memory_.address, bytes);
      fresh.memory.address = reinterpret_cast<const AddressVector*>(address_vectors_.get());
    }
    transport.expect_kernel();  // The engine makes the connection.
  } else {
    first_index_ = transport.fault_injection.first_index;
    shared_ = allocate(shared_ring_bytes(depth, depth), true);
    fresh = lay_out_ring(shared_.get(), nullptr, depth, depth, transport.next_qpn_++ & 0xffffff, pe,
                         first_index_);
    memory_ = fresh.memory;
  }
  block_infos_ = allocate(memory_.depth * sizeof(BlockInfo), false);
  fresh.memory.block_infos = reinterpret_cast<BlockInfo*>(block_infos_.get());
  if (transport.journal_ && !device_)
    fresh.observer = &tracker_.emplace(*transport.journal_, memory_.depth, transport.has_rings());
  if (device_) {
    device_->write(ring_.get(), &fresh, sizeof fresh);
  } else {
    *ring_ = fresh;
  }
  if (nic_ring_) return;
  executor_.emplace(memory_, first_index_, transport.health_.me(), transport.regions_,
                    static_cast<Backend&>(transport), tracker_ ? &*tracker_ : nullptr);
  transport.engine_.add(*executor_, for_kernels());
}

// Zeroed memory for the posters, and if `shared`, for the engine too.
std::shared_ptr<char> Queue::allocate(u64 bytes, bool shared) const {
  if (device_) return shared ? device_->allocate_pinned(bytes) : device_->allocate(bytes);
  constexpr std::align_val_t kAlignment{64};
  char* memory = static_cast<char*>(std::memset(operator new(bytes, kAlignment), 0, bytes));
  return {memory, [](char* p) { operator delete(p, kAlignment); }};
}

Queue::~Queue() {
  if (executor_) transport_.engine_.remove(*executor_);
  try {
    const Ring last = snapshot();
    const std::lock_guard lock(transport_.mutex_);
    transport_.retired_.add(last, memory_.pe, for_kernels());
  } catch (const Error&) {
    // The CUDA context is lost, and the counters with it.
  }
}

Ring Queue::snapshot() const {
  Ring copy{};
  if (device_) {
    device_->read(&copy, ring(), offsetof(Ring, marks));
    return copy;
  }
  const Counters& live = ring_->counters;
  copy.reserved = load(&ring_->reserved);
  copy.counters = {load(&live.wqes),   load(&live.doorbells), load(&live.cqes),
                   load(&live.quiets), load(&live.bytes_put), load(&live.bytes_got)};
  const Times& times = ring_->times;
  copy.times = {{load(&times.building.ns), 0}, {load(&times.ringing.ns), 0}, {load(&times.polling.ns), 0}, 0};
  return copy;
}

bool Queue::connected() const {
  return !nic_ring_ || transport_.network_->with_link([&](Link&) { return nic_ring_->connected(); });
}

void Queue::await_connection(WaitContext& waiter) const {
  waiter.wait(Awaited::Connection, memory_.pe, [&] { return connected(); });
}

// A read of GPU memory takes 10 us, so it is made only when the doorbell record may fall short.
u64 Queue::doorbell_target() {
  const std::lock_guard lock(target_mutex_);
  if (std::atomic_ref(*memory_.doorbell_pending).exchange(0))
    device_->read(&doorbell_target_, &ring()->doorbell_target, sizeof doorbell_target_);
  return doorbell_target_;
}

void Queue::drain(WaitContext& waiter) {
  const u64 target = std::max(doorbell_target(), executor_->doorbell_index());
  if (executor_->completed() < target) transport_.expect_kernel();
  waiter.wait(Awaited::Completion, memory_.pe, [&] { return executor_->completed() >= target; });
  // The kernel that posted may have ended without looking at its CQ.
  if (const u32 error = executor_->error()) waiter.report(Cause::Completion, memory_.pe, error);
  waiter.health.check();
}

void Queue::after_post(WaitContext& waiter, bool ok) {
  if (!ok) {
    abandon();  // The caller's buffers are about to be released.
    waiter.health.raise();
  }
  if (!executor_) return;
  // Launching a batch takes no longer than waking the engine to do it.
  if (transport_.routes_[memory_.pe].load(std::memory_order_relaxed)) executor_->serve(waiter);
  transport_.wake();
}

// Nothing marks where the oldest whole WQE starts, so this finds the earliest block from which WQEs with
// the right numbers lead to the newest.
std::vector<std::string> Queue::contents() const {
  const u64 end = snapshot().reserved;
  WqeBuffer spare;
  ParsedWqe wqe;
  for (u64 start = end - std::min<u64>(memory_.depth, end - first_index_); start < end; ++start) {
    std::vector<std::string> found;
    for (u64 index = start; index < end; index += wqe.blocks) {
      const auto bytes = unwrap(memory_.wqes, memory_.depth, index, spare);
      if (parse(bytes, QpType::Rc, wqe) || wqe.index != u16(index) || wqe.qpn != memory_.qpn) break;
      found.emplace_back(bytes.begin(), bytes.end());
      if (index + wqe.blocks == end) return found;
    }
  }
  return {};
}

}  // namespace pyshmem::core
