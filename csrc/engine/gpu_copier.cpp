#include "gpu_copier.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "copy_order.h"
#include "host_requests.h"

namespace pyshmem::core {
namespace {

constexpr size_t kMarkerBytes = 64;
// No upload starts until the first slab is downloaded, so slabs start small, and grow with what is in flight.
constexpr u64 kFirstSlabBytes = 1 << 20;
// Two downloads keep the copy engine busy. More would only hold back what is posted next.
constexpr u64 kMaxDownloads = 2;
constexpr u32 kPollsPerCheck = 4096;
// Fewer requests than this cannot be joined into one copy.
constexpr size_t kMinSorted = 4;

cuda::Context create_context(int ordinal) {
  cuda::Context context, pushed;
  if (const cuda::Result result = cuda::cuCtxCreate_v2.unchecked(&context, 0, ordinal)) {
    int mode;
    cuda::cuDeviceGetAttribute(&mode, cuda::kComputeMode, ordinal);
    if (mode != cuda::kExclusiveProcess || result == cuda::kOutOfMemory)
      cuda::raise(cuda::cuCtxCreate_v2.symbol, result);
    throw_error(ErrorKind::Runtime, "the engine needs a CUDA context of its own, but device ", ordinal,
                " is in exclusive-process mode and refused it (CUDA error ", result,
                "); run the job under MPS, or have the mode changed with `nvidia-smi -c DEFAULT`");
  }
  cuda::cuCtxPopCurrent_v2(&pushed);
  return context;
}

}  // namespace

class GpuCopier::Batch final : public InFlightBatch {
 public:
  Batch(GpuCopier& copier, int pe, std::span<Request> requests, Outcome outcome)
      : pe(pe), requests(requests.first(outcome.completed)), copier_(copier), outcome_(outcome) {
    const std::lock_guard lock(copier_.mutex_);
    for (Request& request : this->requests) copier_.waiting_.push_back({this, &request});
    if (!left) last_slab = 0;
  }

  ~Batch() override {
    if (ended_) return;
    const std::lock_guard lock(copier_.mutex_);
    if (left && copier_.waiting_.front().batch == this) copier_.offset_ = 0, copier_.begun_ = false;
    std::erase_if(copier_.waiting_, [&](const Waiting& entry) { return entry.batch == this; });
    copier_.sorted_ = copier_.waiting_.size();
    for (u64 number = copier_.uploading_; number < copier_.filled_; ++number)
      copier_.stage(number).slab.forget(requests);
  }

  std::optional<Outcome> advance(WaitContext& waiter) override {
    waiter.before_blocking();  // Any driver call may block.
    const std::unique_lock lock(copier_.mutex_, std::try_to_lock);
    if (!lock) return {};
    if (copier_.retired_ < last_slab) copier_.advance(waiter);
    if ((ended_ = copier_.retired_ >= last_slab)) return outcome_;
    return copier_.stopped_ ? std::optional(Outcome{0, Syndrome::RemoteOperation}) : std::nullopt;
  }

  bool may_be_followed() const override { return outcome_.syndrome == Syndrome::None; }
  // Neighbours are joined only if they are here at the same time.
  size_t window() const override { return 32; }

  const int pe;
  const std::span<Request> requests;
  size_t left = requests.size();  // to be taken
  u64 last_slab = ~u64{0};        // once all are taken, how many slabs must retire

 private:
  GpuCopier& copier_;
  const Outcome outcome_;
  bool ended_ = false;
};

GpuCopier::GpuCopier(int ordinal) : context_(create_context(ordinal)) {
  try {
    const cuda::ScopedContext current(context_);
    char* pinned;
    cuda::cuMemHostAlloc(&pinned, kSlabs * Slab::kBytes + 2 * kMarkerBytes, cuda::kHostPortableMapped);
    for (u32 i = 0; i < kSlabs; ++i, pinned += Slab::kBytes) stages_.push_back({Slab(pinned)});
    int under_mps;
    cuda::cuDeviceGetAttribute(&under_mps, cuda::kMpsEnabled, ordinal);
    for (std::optional<CopyStream>* stream : {&download_stream_, &upload_stream_}) {
      stream->emplace(static_cast<u64*>(std::memset(pinned, 0, kMarkerBytes)), under_mps);
      pinned += kMarkerBytes;
    }
  } catch (...) {
    cuda::cuCtxDestroy_v2.unchecked(context_);
    throw;
  }
}

GpuCopier::~GpuCopier() { cuda::cuCtxDestroy_v2.unchecked(context_); }

std::unique_ptr<InFlightBatch> GpuCopier::launch(int pe, std::span<Request> requests, Outcome outcome) {
  return std::make_unique<Batch>(*this, pe, requests, outcome);
}

bool GpuCopier::poll(WaitContext& waiter) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  return lock && advance(waiter);
}

WaitHint GpuCopier::prepare_wait() {
  const std::lock_guard lock(mutex_);
  return {-1, stopped_ || (waiting_.empty() && retired_ == filled_) ? kForever : 0};
}

bool GpuCopier::advance(WaitContext& waiter) {
  if (waiting_.empty() && retired_ == filled_) return false;
  if ((stopped_ |= waiter.health.stopped())) return false;
  try {
    const cuda::ScopedContext current(context_);
    bool moved = retire();
    moved |= fill(waiter);
    moved |= upload();
    if (!moved && ++idle_polls_ % kPollsPerCheck == 0) upload_stream_->check();
    return moved;
  } catch (const Error& error) {
    stopped_ = true;
    waiter.health.fail(ErrorKind::Transport,
                       text("the engine of PE ", waiter.health.me(), " stopped: ", error.what()));
    return false;
  }
}

bool GpuCopier::retire() {
  const u64 before = retired_;
  for (; retired_ < uploading_; ++retired_) {
    Stage& oldest = stage(retired_);
    if (!upload_stream_->has_reached(oldest.uploaded)) break;
    if (oldest.ticket) std::exchange(oldest.ticket, {})->release();
  }
  return retired_ != before;
}

bool GpuCopier::upload() {
  if (uploading_ == filled_) return false;
  Stage& next = stage(uploading_);
  if (!download_stream_->has_reached(next.downloaded)) return false;
  next.slab.upload(*upload_stream_);
  next.uploaded = upload_stream_->mark();
  ++uploading_;
  return true;
}

// Fills the next slab as far as it can, and starts its download.
bool GpuCopier::fill(WaitContext& waiter) {
  if (waiting_.empty() || filled_ - retired_ == kSlabs || filled_ - uploading_ >= kMaxDownloads) return false;
  Stage& open = stage(filled_);
  u64 in_flight = 0;
  for (u64 number = retired_; number < filled_; ++number) in_flight += stage(number).slab.used();
  open.slab.reset(std::clamp<u64>(std::bit_floor(in_flight), kFirstSlabBytes, Slab::kDataBytes));

  const size_t waited = waiting_.size();
  for (; !waiting_.empty(); waiting_.pop_front(), --sorted_) {
    if (!sorted_) sort_next();
    const auto [batch, request] = waiting_.front();
    if (!take(waiter, batch->pe, *request)) break;
    offset_ = 0, begun_ = false;
    if (!--batch->left) batch->last_slab = taken();
  }
  if (open.slab.empty()) return waiting_.size() != waited;
  open.slab.download(*download_stream_);
  open.downloaded = download_stream_->mark();
  ++filled_;
  return true;
}

// Settles the order of the next request, and of those after it that may change places with it.
void GpuCopier::sort_next() {
  const auto stays = [&](const Waiting& entry) { return !may_move(*waiting_[0].request, *entry.request); };
  const auto end = std::ranges::find_if(waiting_, stays);
  sorted_ = std::max<size_t>(end - waiting_.begin(), 1);
  if (sorted_ < kMinSorted) return;
  const std::vector<Waiting> posted(waiting_.begin(), end);
  std::vector<const Request*> requests(sorted_);
  std::ranges::transform(posted, requests.begin(), &Waiting::request);
  std::ranges::transform(copy_order(requests), waiting_.begin(), [&](u32 number) { return posted[number]; });
}

// Returns whether all of the request is in a slab, or done. If not, it must wait for a slab.
bool GpuCopier::take(WaitContext& waiter, int pe, Request& request) {
  using Kind = Request::Kind;
  Stage& open = stage(filled_);
  if (!std::exchange(begun_, true) && request.fence) {
    open.slab.fence();
    fenced_ = taken();
  }
  if (request.kind == Kind::Nothing) return true;
  if (!request.mapped.on_gpu() && !request.local.on_gpu()) {
    if (retired_ < taken()) return false;
    release_fence();
    execute_on_host(request);
    return true;
  }

  if (request.kind == Kind::Atomic) return take_atomic(waiter.health.control(pe).atomics_lock, request);

  // The stream keeps uploads behind a fence. Reads, and the processor's stores, must wait.
  const bool reads = request.kind == Kind::Read;
  if ((reads || !request.mapped.on_gpu()) && retired_ < fenced_) return false;
  const char* source = reads ? request.mapped.address : request.local.address;
  if (!offset_ && will_change(source, reads ? request.span() : request.bytes, true)) return false;
  while (const u32 piece = open.slab.add_transfer(request, offset_)) {
    if ((offset_ += piece) == request.bytes) return true;
  }
  return false;
}

// No copy is atomic, so the engines lock a PE's words, a slab at a time. Atomics that only store, as to set a
// signal, share the lock: they only have to stay out from between another engine's read and its write.
bool GpuCopier::take_atomic(TicketLock& lock, Request& request) {
  using Mode = TicketLock::Mode;
  Stage& open = stage(filled_);
  const bool stores =
      request.update.only_stores(request.bytes) && !(open.ticket && open.ticket->mode == Mode::Exclusive);
  const Mode mode = stores ? Mode::Shared : Mode::Exclusive;
  if (!stores && will_change(request.mapped.address, request.bytes, false)) return false;
  if (!open.ticket) {
    // The driver's work on one slab would prolong the other's lock, and leave other engines idle.
    if (!awaited_ && retired_ < filled_ && stage(filled_ - 1).slab.has_many_words()) return false;
    if (!awaited_) awaited_.emplace(lock, mode);
    if (!awaited_->granted()) return false;
    open.ticket = std::exchange(awaited_, {});
  }
  if (open.ticket->lock != &lock || open.ticket->mode != mode) return false;
  return stores ? open.slab.add_store(request) : open.slab.add_atomic(request);
}

bool GpuCopier::will_change(const char* low, u64 bytes, bool by_atomics_too) const {
  for (u64 number = retired_; number <= filled_; ++number) {
    const Slab& slab = stages_[number % kSlabs].slab;
    if (slab.transfers_to(low, low + bytes) || (by_atomics_too && slab.updates(low, low + bytes)))
      return true;
  }
  return false;
}

}  // namespace pyshmem::core
