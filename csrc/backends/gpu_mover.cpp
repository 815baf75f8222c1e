#include "gpu_mover.h"

#include <pyshmem/core/team.h>

#include <algorithm>
#include <utility>

#include "../memory/host_access.h"

namespace pyshmem::core {
namespace {

constexpr u64 kMaxPitch = 1 << 30;
constexpr u64 kLargePiece = 4096, kLargeAlignment = 256;
constexpr size_t kFewestScattered = 24;  // strips that repay a second stream's marker
constexpr size_t kWordsBytes = 256;      // a cache line for each lane's marker, and one for atomics

}  // namespace

GpuMover::GpuMover(int ordinal) {
  cuda::create_context(&context_, 0, ordinal);
  cuda::Context pushed;
  cuda::pop_context(&pushed);
  try {
    const cuda::Using current(context_);
    char* pinned;
    cuda::allocate_pinned(&pinned, kSlabs * kSlabBytes + kWordsBytes, cuda::kHostPortableMapped);
    for (u32 i = 0; i < kSlabs; ++i) slabs_[i].memory = pinned + i * kSlabBytes;
    word_ = static_cast<u64*>(std::memset(pinned + kSlabs * kSlabBytes, 0, kWordsBytes));
    down_.emplace(word_ + 8);
    up_.emplace(word_ + 16);
    beside_.emplace(word_ + 24);
  } catch (...) {
    cuda::destroy_context.unchecked(context_);
    throw;
  }
}

GpuMover::~GpuMover() { cuda::destroy_context.unchecked(context_); }

void GpuMover::Strips::add(Place place, char* staged, u32 bytes) {
  if (std::exchange(joinable, true) && !entries.empty()) {
    Entry& last = entries.back();
    const u64 distance = place.address - last.address;
    const bool follows =
        last.rows == 1 ? distance >= bytes && distance <= kMaxPitch : distance == last.rows * last.pitch;
    if (follows && last.width == bytes && last.region == place.region &&
        staged == last.staged + u64{bytes} * last.rows) {
      last.pitch = distance / last.rows++;
      return;
    }
  }
  entries.push_back({{place.address, staged, 0, bytes, 1}, place.region});
}

// Starts filling the open slab, empties the one before it meanwhile, and opens the next.
void GpuMover::seal(Call& call, int pe) {
  Slab& open = slab(sealed_);
  if (!open.used) return;
  for (const Strip& source : open.sources.entries) down_->download(source);
  open.filled = down_->mark();
  if (delivered_ < sealed_) deliver(call, pe);

  Slab& next = slab(++sealed_);
  up_->await(call, next.emptied, pe);
  next.used = 0;
  next.fenced = false;
  next.sources.entries.clear();
  next.targets.entries.clear();
}

bool GpuMover::Slab::holds_loose_words() const {
  const auto words = [](const Strips::Entry& strip) {
    return strip.region && strip.region->on_gpu && strip.word() == strip.width;
  };
  return !fenced && targets.entries.size() >= kFewestScattered && std::ranges::all_of(targets.entries, words);
}

// Two streams write words a third faster than one, and more gain nothing. The address chooses the stream, so
// writes to the same bytes keep their order.
void GpuMover::scatter(Slab& full, Call& call, int pe) {
  up_->await(call, up_->mark(), pe);
  for (const Strip& strip : full.targets.entries) {
    for (u64 row = 0; row < strip.rows; ++row) {
      char* address = strip.address + row * strip.pitch;
      GpuLane& lane = mix(0, reinterpret_cast<u64>(address) / 8) >> 63 ? *up_ : *beside_;
      lane.upload({address, strip.staged + row * strip.width, 0, strip.width, 1});
    }
  }
  full.emptied = up_->mark();
  beside_->await(call, beside_->mark(), pe);
}

void GpuMover::deliver(Call& call, int pe) {
  Slab& full = slab(delivered_++);
  down_->await(call, full.filled, pe);
  if (full.holds_loose_words()) return scatter(full, call, pe);
  for (const Strips::Entry& target : full.targets.entries) {
    if (target.region && target.region->on_gpu) {
      up_->upload(target);
      continue;
    }
    release_fence();
    for (u64 row = 0; row < target.rows; ++row) {
      copy_bytes(target.address + row * target.pitch, target.staged + row * target.width, target.width);
    }
  }
  full.emptied = up_->mark();
}

// Its waits must not turn to serving rings: that could lead back here.
GpuMover::Batch::Batch(GpuMover& mover, Call& call, int pe)
    : mover_(mover),
      lock_((call.block(), mover.mutex_)),
      current_(mover.context_),
      call_(call.name, call.health),
      pe_(pe) {}

GpuMover::Batch::~Batch() {
  if (held_) unlock(&call_.health.control(pe_).atomics_lock);
}

void GpuMover::Batch::add(Request& request, Place remote) {
  if (request.kind == Request::Kind::Atomic) {
    if (!held_ || held_->address != remote.address || held_->width != request.bytes)
      hold(remote, request.bytes);
    request.old = held_->value;
    held_->value = request.update.applied_to(request.old) & (~u64{0} >> (64 - 8 * request.bytes));
    return;
  }
  release();
  if (request.kind == Request::Kind::Read) {
    if (writing_) drain();
    copy(request.local, remote, request.bytes);
    reading_ = true;
  } else {
    // Stores to the host would overtake earlier uploads.
    if (!remote.on_gpu() && writing_) drain();
    copy(remote, request.local, request.bytes);
    writing_ = true;
  }
}

// The stream orders the uploads. What is left is to keep a later write out of an earlier one's strip.
void GpuMover::Batch::fence() {
  if (reading_) drain();
  Slab& open = mover_.slab(mover_.sealed_);
  open.targets.joinable = false;
  open.fenced |= open.used > 0;
}

void GpuMover::Batch::finish() {
  release();
  drain();
}

void GpuMover::Batch::copy(Place to, Place from, u64 bytes) {
  while (bytes) {
    Slab& open = mover_.slab(mover_.sealed_);
    const u64 start = open.used + (bytes < kLargePiece ? 0 : -open.used % kLargeAlignment);
    // A small piece is never split, so that a word is never torn.
    if (start + std::min(bytes, kLargePiece) > kSlabBytes) {
      mover_.seal(call_, pe_);
      continue;
    }
    const u32 piece = std::min(bytes, kSlabBytes - start);
    char* staged = open.memory + start;
    open.used = start + piece;
    if (from.on_gpu()) {
      open.sources.add(from, staged, piece);
    } else {
      copy_bytes(staged, from.address, piece);
    }
    open.targets.add(to, staged, piece);
    from.address += piece;
    to.address += piece;
    bytes -= piece;
  }
}

void GpuMover::Batch::drain() {
  mover_.seal(call_, pe_);
  if (mover_.delivered_ < mover_.sealed_) mover_.deliver(call_, pe_);
  mover_.up_->await(call_, mover_.up_->mark(), pe_);
  reading_ = writing_ = false;
}

// No copy is atomic, so all engines take turns at a PE's words. A run of updates to one word, as a warp
// makes, costs one read and one write.
void GpuMover::Batch::hold(Place word, u32 width) {
  finish();
  call_.wait(Awaited::Retry, pe_, [&] { return try_lock(&call_.health.control(pe_).atomics_lock); });
  held_ = {word.address, width, 0, 0};
  *mover_.word_ = 0;
  mover_.down_->download({word.address, reinterpret_cast<char*>(mover_.word_), 0, width, 1});
  mover_.down_->await(call_, mover_.down_->mark(), pe_);
  held_->stored = held_->value = *mover_.word_;
}

void GpuMover::Batch::release() {
  if (!held_) return;
  if (held_->value != held_->stored) {
    *mover_.word_ = held_->value;
    mover_.up_->upload({held_->address, reinterpret_cast<char*>(mover_.word_), 0, held_->width, 1});
    mover_.up_->await(call_, mover_.up_->mark(), pe_);
  }
  unlock(&call_.health.control(pe_).atomics_lock);
  held_.reset();
}

}  // namespace pyshmem::core
