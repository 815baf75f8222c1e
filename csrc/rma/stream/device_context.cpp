#include "device_context.h"

namespace pyshmem::core {

DeviceContext::DeviceContext(WaitContext& waiter, std::shared_ptr<cuda::Device> gpu,
                             std::shared_ptr<Heap> gpu_heap, TransportManager& transport, GpuSharing sharing)
    : device(std::move(gpu)),
      heap(std::move(gpu_heap)),
      sharing(sharing),
      health_(waiter.health),
      direct_(sharing.route == GpuRoute::Direct) {
  Health& health = health_;
  const int me = health.me(), pes = health.pes();
  int first = pes;
  for (int pe = 0; pe < pes; ++pe) {
    if (health.on_this_host(pe)) first = std::min(first, pe);
    const bool needed = direct_ || pe == me || pe == first;
    controls_.push_back(needed ? device->pin(&health.control(pe), kControlBytes) : nullptr);
  }
  device->zero(heap->base(), GpuLayout::bytes(direct_));

  peers_ = allocate<PeerKeys>(pes);
  chunk_numbers_ = allocate<u8>(heap->stride() / kWindowAlignment);
  if (!direct_) rings_ = device->allocate(transport.ring_count() * sizeof(Ring));
  handle_ = {.state = allocate<DeviceState>(),
             .rings = reinterpret_cast<Ring*>(rings_.get()),
             .peer_offsets = sharing.route == GpuRoute::Mixed ? upload(heap->peer_offsets()) : nullptr,
             .heap = heap->base(),
             .stride = heap->stride(),
             .mapped = heap->bytes(),
             .me = me,
             .pes = pes,
             .fence_scope = sharing.one_gpu ? FenceScope::Gpu : FenceScope::System,
             .needs_flush = false,
             .ring_mask = transport.ring_mask()};
  DeviceState state{};
  if (transport.ring_peer(me) == kAnyPe) state.traffic = traffic_ = allocate<Counters>(pes);
  state.guard.abort = seen_by_kernels(first, &health.first().abort);
  state.guard.device_error = seen_by_kernels(me, &health.own().device_error);
  state.guard.timeout_ns = health.timeout_ns();
  state.epoch = transport.fault_injection.first_index;
  state.world = team({0, 1, pes, me}, 0).all;
  state.direct_stride = direct_ ? heap->stride() : 0;
  state.chunks.base = heap->base();
  state.chunks.peers = peers_;
  state.chunks.numbers = chunk_numbers_;
  state.chunks.granule_bits = heap->table().granule_bits;
  state.chunks.on_gpu = true;
  device->write(handle_.state, &state, sizeof state);
  publish_chunks();
  if (transport.has_rings() && transport.needs_flush(*device)) enable_flush();

  if (direct_) {
    plan_stream_barrier();
  } else {
    open_queues(waiter, transport);
    route_gates(transport.cpu_heap());
  }
  health.on_failure([this] {
    store(&health_.own().gate, u64{0});
    for (auto& phase : health_.own().stream_flags) {
      for (StreamFlag& flag : phase) store(&flag.abandoned, 1u);
    }
    device->write_word(&handle_.state->guard.failed, 1);
  });
}

DeviceContext::~DeviceContext() {
  health_.on_failure(nullptr);
  heap->on_arrays_changed(nullptr);
  device->clean_up([] { cuda::cuCtxSynchronize.unchecked(); });
}

template <class T>
T* DeviceContext::allocate(u64 count) {
  return reinterpret_cast<T*>(memory_.emplace_back(device->allocate(count * sizeof(T))).get());
}

template <class T>
T* DeviceContext::upload(const std::vector<T>& values) {
  T* copy = allocate<T>(values.size());
  device->write(copy, values.data(), values.size() * sizeof(T));
  return copy;
}

template <class T>
T* DeviceContext::seen_by_kernels(int pe, T* in_control) const {
  const auto offset = reinterpret_cast<char*>(in_control) - reinterpret_cast<char*>(&health_.control(pe));
  return reinterpret_cast<T*>(controls_[pe].get() + offset);
}

void DeviceContext::open_queues(WaitContext& waiter, TransportManager& transport) {
  const int count = handle_.ring_count();
  for (int i = 0; i < count; ++i) {
    queues_.push_back(Queue::for_kernels(transport, transport.ring_peer(i), depth_for(count, true), device,
                                         {rings_, handle_.rings + i}));
  }
  for (const auto& queue : queues_) queue->await_connection(waiter);
}

// A dissemination barrier of stream operations alone, which the GPU does without switching its SMs to
// another process. A graph replays constants, so flags are lowered again in place of counting. Going
// round twice keeps a peer from raising one that is still up.
void DeviceContext::plan_stream_barrier() {
  using Op = cuda::StreamOp;
  const int me = handle_.me, pes = handle_.pes;
  u64* gate = seen_by_kernels(me, &health_.own().gate);
  stream_barrier_.push_back({Op::kWrite64, gate, kGateClosed});
  for (int phase = 0; phase < 2; ++phase) {
    for (int round = 0; 1 << round < pes; ++round) {
      const auto flag = [&](int pe) {
        return seen_by_kernels(pe, &health_.control(pe).stream_flags[phase][round]);
      };
      stream_barrier_.push_back({Op::kWrite32, flag((me + (1 << round)) % pes), 1});
      stream_barrier_.push_back({Op::kWait64, flag(me), 1});
      stream_barrier_.push_back({Op::kWrite32, flag(me), 0});
    }
  }
  stream_barrier_.push_back({Op::kWrite64, gate, 0});
}

void DeviceContext::route_gates(const Heap& cpu_heap) {
  std::vector<KeyedAddress> routes;
  for (int pe = 0; pe < handle_.pes; ++pe)
    routes.push_back(cpu_heap.table().remote(&health_.own().gate, pe).start);
  gates_ = {seen_by_kernels(handle_.me, &health_.own().gate), upload(routes)};
}

// What kernels may be reading is rewritten with the bytes that it has. The heap's size goes last.
void DeviceContext::publish_chunks() {
  const ChunkTable& table = heap->table();
  ChunkTable* copy = &handle_.state->chunks;
  device->write(peers_, table.peers, handle_.pes * sizeof(PeerKeys));
  device->write(copy->local_keys, table.local_keys, sizeof table.local_keys);
  device->write(copy->ends, table.ends, sizeof table.ends);
  device->write(chunk_numbers_, table.numbers, table.bytes / kWindowAlignment);
  device->write(&copy->bytes, &table.bytes, sizeof table.bytes);
}

void DeviceContext::track_arrays() {
  arrays_ = allocate<LiveArrays>();
  publish_arrays();
  device->write(&handle_.state->arrays, &arrays_, sizeof arrays_);
  heap->on_arrays_changed([this] { publish_arrays(); });
}

// Arrays past the table's capacity count as one with the last that fits.
void DeviceContext::publish_arrays() {
  std::vector<Span> spans;
  for (const auto& [begin, end] : heap->arrays()) {
    if (spans.size() < kMaxLiveArrays) spans.push_back({reinterpret_cast<u64>(begin), 0});
    spans.back().bytes = reinterpret_cast<u64>(end) - spans.back().address;
  }
  const u64 count = spans.size();
  LiveArrays::Bank* bank = &arrays_->banks[++arrays_version_ % 2];
  if (count) device->write(bank->arrays, spans.data(), count * sizeof(Span));
  device->write(&bank->count, &count, sizeof count);
  device->write(&arrays_->version, &arrays_version_, sizeof arrays_version_);
}

u64 DeviceContext::checked_uses() const {
  u64 count = 0;
  if (arrays_) device->read(&count, &arrays_->uses, sizeof count);
  return count;
}

void DeviceContext::add_counts(Usage& usage) const {
  u64 quiets;
  device->read(&quiets, &handle_.state->quiets, sizeof quiets);
  usage.quiets += quiets;
  if (!traffic_) return;
  std::vector<Counters> traffic(handle_.pes);
  device->read(traffic.data(), traffic_, traffic.size() * sizeof(Counters));
  for (int pe = 0; pe < handle_.pes; ++pe)
    usage.traffic[pe] += {traffic[pe].bytes_put, traffic[pe].bytes_got, 0};
}

void DeviceContext::enable_flush() {
  handle_.needs_flush = true;
  Ring* const ring = handle_.queue(handle_.me).ring;
  device->write(&handle_.state->flush_ring, &ring, sizeof ring);
}

}  // namespace pyshmem::core
