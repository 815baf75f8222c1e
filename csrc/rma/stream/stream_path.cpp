#include "stream_path.h"

#include <algorithm>
#include <bit>

#include "csrc/rma/self_test.h"

namespace pyshmem::core {
namespace {

constexpr u32 kSlots = 4096;
constexpr u32 kDirectThreads = 256, kQueuedThreads = 512, kUnitsPerThread = 4, kBlocksPerSm = 16;
constexpr u32 kPoisonShare = 64 << 10, kPoisonBlocks = 64;

using OwnedEvent = std::unique_ptr<cuda::EventTag, cuda::Result (*)(cuda::Event)>;

OwnedEvent new_event() {
  cuda::Event event;
  cuda::cuEventCreate(&event, cuda::kEventNoTiming);
  return {event, cuda::cuEventDestroy_v2.unchecked};
}

// Keeps a team's collectives in order when they move to another stream, within one graph or outside any.
void order_after(cuda::Stream stream, cuda::Stream previous) {
  if (previous == stream || cuda::capture_of(previous) != cuda::capture_of(stream)) return;
  const OwnedEvent event = new_event();
  cuda::cuEventRecord(event.get(), previous);
  cuda::cuStreamWaitEvent(stream, event.get(), 0);
}

// The widest access, up to 16 bytes, that stays aligned throughout.
u32 widest_unit(const TransferLaunch& args) {
  u64 bits = 16 | args.bytes;
  for (const Strided* view : {&args.remote, &args.local}) {
    bits |= reinterpret_cast<u64>(view->data) | (view->rank ? view->run : 0);
    for (u32 axis = 0; axis < view->rank; ++axis) bits |= view->stride[axis];
  }
  return bits & -bits;
}

u64 divide_up(u64 a, u64 b) { return (a + b - 1) / b; }

}  // namespace

// The default stream is never captured, and asking about it would need a current context.
bool StreamPath::capturing(Stream stream) {
  int status = 0;
  if (stream) cuda::cuStreamIsCapturing(stream, &status);
  return status;
}

// Any driver call may block, so this releases the GIL, and then makes the context current.
class StreamPath::DriverScope {
 public:
  DriverScope(const StreamPath& path, WaitContext& waiter)
      : current_((waiter.before_blocking(), path.context_.device->context())) {}

  // For a call that blocks the host, which a graph cannot hold.
  DriverScope(const StreamPath& path, WaitContext& waiter, Stream stream) : DriverScope(path, waiter) {
    if (capturing(stream))
      throw_error(ErrorKind::Runtime, waiter.name, " blocks the host, so a CUDA graph cannot capture it");
  }

 private:
  const cuda::ScopedContext current_;
};

class StreamPath::Slot {
 public:
  explicit Slot(StreamPath& path) : path_(path) {
    const std::lock_guard lock(path.slots_mutex_);
    if (path.free_slots_.empty())
      throw_error(ErrorKind::Runtime, "more than ", kSlots, " calls are fetching from the GPU");
    word = path.free_slots_.back();
    path.free_slots_.pop_back();
    *word = 0;
  }

  // The slot of an interrupted call is not taken back: the GPU may yet write to it.
  u64 take() { return path_.collect(word); }

  u64* word;

 private:
  StreamPath& path_;
};

StreamPath::StreamPath(const DeviceContext& context, TransportManager& transport,
                       const std::map<std::string, u64>& kernels)
    : attendant(context),
      context_(context),
      handle_(context.handle()),
      transport_(transport),
      max_blocks_(context.device->get(cuda::kMultiprocessorCount) * kBlocksPerSm),
      transfer_contiguous_(cuda::Function(kernels.at("transfer_contiguous"))),
      transfer_strided_(cuda::Function(kernels.at("transfer_strided"))),
      transfer_queued_(cuda::Function(kernels.at("transfer_queued"))),
      word_atomic_(cuda::Function(kernels.at("word_atomic"))),
      word_signal_(cuda::Function(kernels.at("word_signal"))),
      word_wait_(cuda::Function(kernels.at("word_wait"))),
      sync_quiet_(cuda::Function(kernels.at("sync_quiet"))),
      sync_queue_(cuda::Function(kernels.at("sync_queue"))),
      sync_settle_(cuda::Function(kernels.at("sync_settle"))),
      sync_barrier_(cuda::Function(kernels.at("sync_barrier"))),
      sync_arrive_(cuda::Function(kernels.at("sync_arrive"))),
      indexed_check_(cuda::Function(kernels.at("indexed_check"))),
      indexed_claim_(cuda::Function(kernels.at("indexed_claim"))),
      indexed_copy_(cuda::Function(kernels.at("indexed_copy"))),
      indexed_update_(cuda::Function(kernels.at("indexed_update"))),
      indexed_combine_(cuda::Function(kernels.at("indexed_combine"))),
      indexed_post_copies_(cuda::Function(kernels.at("indexed_post_copies"))),
      indexed_post_updates_(cuda::Function(kernels.at("indexed_post_updates"))),
      write_words_(cuda::Function(kernels.at("write_words"))),
      spoil_(cuda::Function(kernels.at("spoil"))),
      log_(*context.device),
      slots_(context.device->allocate_pinned(kSlots * sizeof(u64))) {
  for (size_t i = 0; i < collectives_.size(); ++i) {
    if (const auto found = kernels.find(kCollectiveKernelNames[i]); found != kernels.end())
      collectives_[i] = cuda::Function(found->second);
  }
  for (u32 i = 0; i < kSlots; ++i) free_slots_.push_back(reinterpret_cast<u64*>(slots_.get()) + i);
}

template <class... Arguments>
void StreamPath::launch(cuda::Function kernel, Stream stream, Grid grid, u32 threads,
                        const Arguments&... arguments) {
  if (handle_.rings) transport_.expect_kernel();
  void* pointers[] = {const_cast<Arguments*>(&arguments)...};
  cuda::cuLaunchKernel(kernel, grid.blocks, 1, 1, threads, 1, 1, grid.shared_bytes, stream, pointers,
                       nullptr);
}

template <class... Arguments>
void StreamPath::launch_waiting(cuda::Function kernel, Stream stream, Grid grid, u32 threads,
                                const Arguments&... arguments) {
  attendant.around_kernel(stream, [&] { launch(kernel, stream, grid, threads, arguments...); });
}

template <class F>
bool StreamPath::logged(WaitContext& waiter, Stream stream, F enqueue) {
  const DriverScope scope(*this, waiter);
  const bool captured = capturing(stream);
  if (!captured) log_.respect_fence(stream);
  enqueue();
  if (!captured) log_.record(stream);
  return captured;
}

bool StreamPath::transfer(WaitContext& waiter, Stream stream, const Transfer& transfer, int pe,
                          const Segment* scalar) {
  TransferLaunch args{transfer.remote, transfer.local, {}, transfer.bytes, 0, transfer.direction, pe,
                      nullptr};
  if (scalar) args.value = *scalar, args.local.data = nullptr;
  return logged(waiter, stream, [&] { launch_transfer(stream, args); });
}

void StreamPath::launch_transfer(Stream stream, TransferLaunch args) {
  args.unit = widest_unit(args);
  if (context_.direct(args.pe)) {
    args.remote.data = context_.heap->peer_ptr(args.pe, args.remote.data);
    if (args.local.data && !args.remote.rank && !args.local.rank) {
      const bool put = args.direction == Direction::Put;
      return launch(transfer_contiguous_, stream, divide_up(args.bytes, kSliceBytes), kDirectThreads,
                    put ? args.remote.data : args.local.data, put ? args.local.data : args.remote.data,
                    args.bytes, args.unit);
    }
    const u64 blocks = divide_up(args.bytes / args.unit, kDirectThreads * kUnitsPerThread);
    return launch(transfer_strided_, stream, std::min<u64>(blocks, max_blocks_), kDirectThreads, args);
  }
  if (args.local.rank || !context_.heap->table().covers(args.local.data, args.bytes))
    args.bounce = context_.bounce();
  const u64 blocks = args.bounce ? std::min<u64>(divide_up(args.bytes, kBounceSlotBytes), kBounceSlots) : 1;
  launch(transfer_queued_, stream, blocks, kQueuedThreads, handle_, args);
}

void StreamPath::launch_atomic(Stream stream, char* word, const AtomicCall& atomic, int pe, void* result) {
  const AtomicLaunch args{handle_.rings ? word : context_.heap->peer_ptr(pe, word), atomic, pe, result};
  launch(word_atomic_, stream, 1, 1, handle_, args);
}

bool StreamPath::update(WaitContext& waiter, Stream stream, char* word, const AtomicCall& atomic, int pe,
                        void* result) {
  return logged(waiter, stream, [&] { launch_atomic(stream, word, atomic, pe, result); });
}

bool StreamPath::access_by_index(WaitContext& waiter, Stream stream, const IndexedPlan& plan) {
  IndexedLaunch args = plan.launch;
  const IndexedCall& call = args.call;
  const Members members = call.members;
  PeList list;
  if (members.list) std::copy_n(members.list, members.size, list.pes);
  const auto run = [&](cuda::Function kernel, u64 threads) {
    const u64 blocks = std::clamp<u64>(divide_up(threads, kIndexedThreads), 1, max_blocks_);
    launch(kernel, stream, blocks, kIndexedThreads, handle_, args, list);
  };
  // The engine is far slower than a few blocks that post.
  const auto post = [&](cuda::Function kernel, u64 blocks) {
    launch(kernel, stream, std::min<u64>(blocks, kBounceSlots), kIndexedQueuedThreads, handle_, args, list);
  };
  const u64 bytes = call.count * call.row_bytes, units = bytes / args.unit;
  const bool gets = call.access.kind == Access::Kind::Get;

  const auto update = [&] {
    if (plan.combines_in_blocks) {
      run(indexed_combine_, std::min<u64>(units / kUnitsPerThread, max_blocks_ / 4 * kIndexedThreads));
    } else if (!plan.posts || args.mirror.data) {
      run(indexed_update_, units);
    }
    const u64 updates = args.mirror.data ? call.owners() * call.rows * call.row_bytes / args.unit : units;
    if (plan.posts) post(indexed_post_updates_, divide_up(updates, kIndexedQueuedThreads));
  };
  const auto get_through_mirror = [&] {
    Mirror& mirror = args.mirror;
    for (const u64 most = mirror.rows; mirror.first_row < call.rows; mirror.first_row += most) {
      mirror.rows = std::min(most, call.rows - mirror.first_row);
      const u64 size = mirror.rows * call.row_bytes;
      const Strided part = contiguous(call.table.data + mirror.first_row * call.row_bytes, size);
      for (u64 owner = 0; owner < call.owners(); ++owner) {
        const int pe = members.pe(call.rank_of(owner));
        if (context_.direct(pe)) continue;
        launch_transfer(
            stream,
            {part, contiguous(mirror.data + owner * size, size), {}, size, 0, Direction::Get, pe, nullptr});
      }
      run(indexed_copy_, units);
    }
  };
  return logged(waiter, stream, [&] {
    // A get writes only its result, so the kernels that read can check its items as they go.
    if (!gets || !bytes) run(indexed_check_, std::max(call.count, args.scratch_words) / kCheckedAtOnce);
    if (!bytes) return;
    if (call.access.is_atomic()) return update();
    if (args.mirror.data) return get_through_mirror();
    if (args.won) run(indexed_claim_, call.count);
    // A posted get fills its whole result, so the rows that loads reach come after it.
    if (plan.posts) post(indexed_post_copies_, divide_up(bytes, kBounceSlotBytes));
    if (plan.reaches_some) run(indexed_copy_, units);
  });
}

void StreamPath::write(Stream stream, void* target, const void* data, u64 bytes) {
  WordsLaunch args;
  for (u64 done = 0; done < bytes; done += sizeof args.words) {
    const u64 now = std::min<u64>(sizeof args.words, bytes - done);
    args.target = static_cast<u64*>(target) + done / sizeof(u64);
    std::memcpy(args.words, static_cast<const char*>(data) + done, now);
    launch(write_words_, stream, 1, divide_up(now, sizeof(u64)), args);
  }
}

// A captured write happens only when its graph runs, so the next launch must write the list again.
const TeamLayout& StreamPath::prepare_team(Stream stream, const TeamOnStream& team, bool captured) {
  TeamState& state = teams_[team.slot];
  if (!state.layout) state = {context_.team(team.members, team.slot), false};
  if (team.members.list && !state.has_list)
    write(stream, state.layout->list, team.members.list, team.members.size * sizeof(u16));
  state.has_list |= !captured;
  return *state.layout;
}

void StreamPath::collective(WaitContext& waiter, Stream stream, const TeamOnStream& team,
                            CollectiveLaunch args, CollectiveOptions options) {
  const DriverScope scope(*this, waiter);
  const bool captured = capturing(stream);
  order_after(stream, team.previous);
  if (!captured) log_.respect_fence(stream);
  const TeamLayout& layout = prepare_team(stream, team, captured);
  if (options.host_counts) {
    const int size = team.members.size;
    std::vector<i64> counts(args.counts.sent, args.counts.sent + size);
    counts.insert(counts.end(), args.counts.expected, args.counts.expected + size);
    write(stream, layout.counts, counts.data(), counts.size() * sizeof(i64));
    args.counts.sent = layout.counts, args.counts.expected = layout.counts + size,
    args.counts.received = nullptr;
  }
  const CollectivePlan plan = plan_collective(layout, args);
  const cuda::Function kernel = collectives_[int(plan.kernel)];
  if (plan.bulk_blocks) {
    args.stage = Stage::Offer;
    launch_waiting(kernel, stream, 1, 32, handle_, args);
    args.stage = Stage::Bulk;
    launch(kernel, stream, {plan.bulk_blocks, plan.shared_bytes}, plan.threads, handle_, args);
    args.stage = Stage::Finish;
  }
  launch_waiting(kernel, stream, {plan.blocks, plan.shared_bytes}, plan.threads, handle_, args);
  if (options.logs && !captured) log_.record(stream);
}

void StreamPath::launch_for_messages(cuda::Function kernel, Stream stream, u32 blocks, u32 threads,
                                     const char* call, u64 number) {
  launch(kernel, stream, blocks, threads, context_.latest_handle(), *call, number);
}

void StreamPath::follow(WaitContext& waiter, Stream stream, Stream previous) {
  const DriverScope scope(*this, waiter);
  order_after(stream, previous);
}

void StreamPath::forget_team(int slot) {
  if (std::exchange(teams_[slot], {}).layout) context_.clear_team(slot);
}

void StreamPath::poison_on_failure(WaitContext& waiter, Stream stream, char* result, u64 bytes, u8 filler) {
  const DriverScope scope(*this, waiter);
  const u64 blocks = std::min<u64>(divide_up(bytes, kPoisonShare), kPoisonBlocks);
  if (blocks) launch(spoil_, stream, blocks, kPoisonThreads, handle_, result, bytes, filler);
}

bool StreamPath::signal(WaitContext& waiter, Stream stream, const SignalLaunch& signal) {
  return logged(waiter, stream, [&] { launch(word_signal_, stream, 1, 1, handle_, signal); });
}

void StreamPath::enqueue_wait(WaitContext& waiter, Stream stream, const WaitLaunch& wait) {
  const DriverScope scope(*this, waiter);
  launch_waiting(word_wait_, stream, 1, 1, handle_, wait);
}

// A quiet covers earlier calls on other streams too.
void StreamPath::enqueue_quiet(WaitContext& waiter, Stream stream) {
  const DriverScope scope(*this, waiter);
  if (!capturing(stream)) log_.order_after(stream, log_.latest());
  if (handle_.rings) launch(sync_quiet_, stream, 1, 1, handle_);
}

void StreamPath::enqueue_barrier(WaitContext& waiter, Stream stream) {
  const DriverScope scope(*this, waiter);
  if (!capturing(stream)) log_.order_after(stream, log_.latest());
  if (!context_.sharing.time_sliced) return launch_waiting(sync_barrier_, stream, 1, 1, handle_);
  attendant.around(stream, [&] { enqueue_time_sliced_barrier(stream); });
}

void StreamPath::enqueue_time_sliced_barrier(Stream stream) {
  if (!handle_.rings) {
    auto operations = context_.stream_barrier();
    return cuda::cuStreamBatchMemOp_v2(stream, operations.size(), operations.data(), 0);
  }
  launch(sync_arrive_, stream, 1, 1, handle_, context_.gates());
  cuda::cuStreamWaitValue64_v2(stream, context_.gates().own, 0, cuda::kWaitEqual);
}

u64 StreamPath::replay(WaitContext& waiter, Stream stream, cuda::GraphExec graph, u64 after,
                       std::span<const Stream> previous) {
  const DriverScope scope(*this, waiter);
  if (capturing(stream))
    throw_error(ErrorKind::Runtime, "a CUDA graph cannot capture a command buffer's submit");
  for (const Stream other : previous) order_after(stream, other);
  log_.order_after_one(stream, after);
  log_.respect_fence(stream);
  if (handle_.rings) transport_.expect_kernel();
  attendant.around(stream, [&] { cuda::cuGraphLaunch(graph, stream); });
  return log_.record(stream);
}

bool StreamPath::finished(WaitContext& waiter, u64 number, bool wait) {
  const DriverScope scope(*this, waiter);
  if (!wait) return log_.has_finished(number);
  waiter.wait(Awaited::Stream, handle_.me, [&] { return log_.has_finished(number); });
  return true;
}

// No graph can capture it, since the host has to pass the value on.
StreamPath::Fetch StreamPath::start_fetch(WaitContext& waiter, Stream stream, char* word,
                                          const AtomicCall& atomic, int pe) {
  const DriverScope scope(*this, waiter, stream);
  const Slot slot(*this);
  log_.respect_fence(stream);
  launch_atomic(stream, word, atomic, pe, slot.word);
  return {log_.record(stream), slot.word};
}

u64 StreamPath::collect(u64* slot) {
  const u64 value = load(slot);
  const std::lock_guard lock(slots_mutex_);
  free_slots_.push_back(slot);
  return value;
}

u64 StreamPath::fetch(WaitContext& waiter, Stream stream, char* word, const AtomicCall& atomic, int pe) {
  const DriverScope scope(*this, waiter, stream);
  Slot slot(*this);
  log_.respect_fence(stream);
  launch_atomic(stream, word, atomic, pe, slot.word);
  await(waiter, stream);
  return slot.take();
}

// This reads by a copy, which takes neither an SM nor a time slice from the PE that is to write the word.
u64 StreamPath::peek(WaitContext& waiter, Stream stream, const char* word, u32 width) {
  const DriverScope scope(*this, waiter, stream);
  Slot slot(*this);
  cuda::cuMemcpyDtoHAsync_v2(slot.word, word, width, stream);
  await(waiter, stream);
  return slot.take();
}

void StreamPath::quiet(WaitContext& waiter, Stream stream) {
  const DriverScope scope(*this, waiter, stream);
  const u64 latest = log_.latest();
  await(waiter, stream);
  log_.await(waiter, latest);
  drain(waiter, stream);
}

void StreamPath::drain(WaitContext& waiter, Stream stream) {
  const DriverScope scope(*this, waiter);
  for (const auto& queue : transport_.queues()) {
    if (!queue->for_kernels()) continue;
    if (!transport_.has_rings()) {
      queue->drain(waiter);
    } else if (const u64 activity = queue->activity(); activity != queue->drained_activity) {
      launch(sync_settle_, stream, 1, 1, QueueHandle{handle_.state, queue->ring(), queue->memory().pe});
      await(waiter, stream);
      queue->drained_activity = activity;
    }
  }
}

SelfTestMemory StreamPath::self_test(WaitContext& waiter, Stream stream, cuda::Function kernel) {
  const DriverScope scope(*this, waiter);
  SelfTestMemory* const memory = &reinterpret_cast<DeviceControl*>(handle_.heap)->self_test;
  context_.device->zero(memory, sizeof *memory);
  launch(kernel, stream, 1, 1, handle_, kSelfTestTimeoutNs);
  await(waiter, stream);
  SelfTestMemory outcome;
  context_.device->read(&outcome, memory, sizeof outcome);
  return outcome;
}

void StreamPath::quiet(WaitContext& waiter, Stream stream, const Queue& queue) {
  const DriverScope scope(*this, waiter, stream);
  transport_.expect_kernel();
  launch(sync_queue_, stream, 1, 1, QueueHandle{handle_.state, queue.ring(), queue.memory().pe});
  await(waiter, stream);
}

void StreamPath::synchronize(WaitContext& waiter, Stream stream) {
  const DriverScope scope(*this, waiter, stream);
  await(waiter, stream);
}

bool StreamPath::idle(WaitContext& waiter, u64 timeout_ns) {
  const DriverScope scope(*this, waiter);
  const OwnedEvent event = new_event();
  cuda::cuCtxRecordEvent(context_.device->context(), event.get());
  const u64 start = clock_ns();
  bool idle;
  waiter.wait(Awaited::Stream, handle_.me, [&] {
    idle = cuda::cuEventQuery.ready(event.get());
    return idle || (timeout_ns && clock_ns() - start > timeout_ns);
  });
  return idle;
}

void StreamPath::await(WaitContext& waiter, Stream stream) {
  waiter.wait(Awaited::Stream, handle_.me, [&] { return cuda::cuStreamQuery.ready(stream); });
  waiter.health.check();
}

void StreamPath::await_fenced(WaitContext& waiter) {
  const DriverScope scope(*this, waiter);
  log_.await(waiter, log_.fenced());
}

}  // namespace pyshmem::core
