#include "device_context.h"

namespace pyshmem::core {

DeviceContext::DeviceContext(std::shared_ptr<cuda::Device> gpu, std::shared_ptr<Heap> gpu_heap,
                             const Heap& cpu_heap, Health& health, SoftNic& nic, bool direct,
                             GpuSharing sharing)
    : device(std::move(gpu)), heap(std::move(gpu_heap)), sharing(sharing), health_(health) {
  const int me = health.me(), pes = health.pes();
  for (int pe = 0; pe < pes; ++pe) controls_.push_back(device->pin(&health.control(pe), kControlBytes));
  device->zero(heap->base(), reserved_bytes(direct));

  peers_ = allocate<PeerKeys>(pes);
  handle_ = {allocate<DeviceState>(),
             nullptr,
             heap->base(),
             heap->stride(),
             me,
             pes,
             sharing.one_gpu ? Reach::Gpu : Reach::System};
  DeviceState state{};
  state.watch.abort = seen_by_kernels(0, &health.control(0).abort);
  state.watch.trouble = seen_by_kernels(me, &health.own().trouble);
  state.watch.timeout_ns = health.timeout_ns();
  state.epoch = nic.stress.first_index;
  state.chunks.base = heap->base();
  state.chunks.peers = peers_;
  state.chunks.on_gpu = true;
  device->write(handle_.state, &state, sizeof state);
  publish_chunk();

  if (!direct) open_queues(nic);
  route_gates(cpu_heap, direct);
  health.on_failure([this] {
    store(&health_.own().gate, u64{0});
    device->write_word(&handle_.state->watch.failed, 1);
  });
}

DeviceContext::~DeviceContext() {
  health_.on_failure(nullptr);
  device->clean_up([] { cuda::synchronize_context.unchecked(); });
}

template <class T>
T* DeviceContext::allocate(u64 count) {
  return reinterpret_cast<T*>(memory_.emplace_back(device->allocate(count * sizeof(T))).get());
}

template <class T>
T* DeviceContext::seen_by_kernels(int pe, T* in_control) const {
  const auto offset = reinterpret_cast<char*>(in_control) - reinterpret_cast<char*>(&health_.control(pe));
  return reinterpret_cast<T*>(controls_[pe].get() + offset);
}

void DeviceContext::open_queues(SoftNic& nic) {
  handle_.rings = allocate<Ring>(handle_.pes);
  for (int pe = 0; pe < handle_.pes; ++pe) {
    queues_.push_back(
        Queue::for_kernels(nic, pe, kDefaultDepth, device, {memory_.back(), handle_.rings + pe}));
  }
}

void DeviceContext::route_gates(const Heap& cpu_heap, bool direct) {
  std::vector<Keyed> routes;
  for (int pe = 0; pe < handle_.pes; ++pe) {
    const u64 mapped = reinterpret_cast<u64>(seen_by_kernels(pe, &health_.control(pe).gate));
    routes.push_back(direct ? Keyed{mapped, 0} : cpu_heap.table().remote(&health_.own().gate, pe).start);
  }
  Keyed* on_device = allocate<Keyed>(routes.size());
  device->write(on_device, routes.data(), routes.size() * sizeof(Keyed));
  gates_ = {seen_by_kernels(handle_.me, &health_.own().gate), on_device};
}

// What kernels may be reading is rewritten with the bytes that it has. The count goes last.
void DeviceContext::publish_chunk() {
  const ChunkTable& table = heap->table();
  ChunkTable* copy = &handle_.state->chunks;
  device->write(peers_, table.peers, handle_.pes * sizeof(PeerKeys));
  device->write(copy->local_keys, table.local_keys, sizeof table.local_keys);
  device->write(copy->ends, table.ends, sizeof table.ends);
  device->write(&copy->count, &table.count, sizeof table.count);
  device->write(&copy->bytes, &table.bytes, sizeof table.bytes);
}

u64 DeviceContext::quiets() const {
  u64 count;
  device->read(&count, &handle_.state->quiets, sizeof count);
  return count;
}

}  // namespace pyshmem::core
