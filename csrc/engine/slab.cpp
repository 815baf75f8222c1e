#include "slab.h"

#include <algorithm>
#include <utility>

#include "csrc/memory/host_access.h"

namespace pyshmem::core {
namespace {

// A smaller piece is never split, so that a word is never torn.
constexpr u64 kLargePiece = 4096, kLargeAlignment = 256;
// The bus moves this many bytes in less time than the driver takes to accept another copy.
constexpr i64 kMaxGap = 4096;

// The remote side of as many of `at_most` packed bytes from `offset` on as one copy can take.
CopyDesc remote_desc(const Request& request, u32 offset, u32 at_most) {
  const auto [run, rows, pitch, plane_pitch] = request.strides;
  const u32 bytes = request.strides.piece(offset, at_most);
  const MappedAddress place{request.mapped.address + request.strides.offset(offset), request.mapped.region};
  if (!run || bytes <= run) return {place, nullptr, bytes};
  const u32 runs = bytes / run;
  const u64 step = rows == 1 ? plane_pitch : pitch;
  if (step > CopyDesc::kMaxPitch) return {place, nullptr, run};
  if (rows == 1) return {place, nullptr, run, runs, 1, step};
  const u32 planes = plane_pitch > CopyDesc::kMaxPitch ? 1 : std::max(runs / rows, 1u);
  return {place, nullptr, run, std::min(runs, rows), planes, pitch, plane_pitch};
}

}  // namespace

void RangeSet::add(const char* low, const char* high) {
  bounds_ =
      ranges_.empty() ? Range{low, high} : Range{std::min(bounds_.low, low), std::max(bounds_.high, high)};
  if (!ranges_.empty() && ranges_.back().high == low) {
    ranges_.back().high = high;
  } else {
    ranges_.push_back({low, high});
  }
}

bool RangeSet::overlaps(const char* low, const char* high) const {
  const auto intersects = [&](const Range& range) { return (low < range.high) & (range.low < high); };
  return intersects(bounds_) && std::ranges::any_of(ranges_, intersects);
}

void Slab::reset(u64 capacity) {
  capacity_ = capacity, used_ = 0, fenced_ = false;
  sources_.clear(), writes_.clear();
  if (!words_.empty()) words_.clear(), word_at_.clear();
  transferred_.clear(), updated_.clear(), phase_.clear();
}

u32 Slab::add_transfer(Request& request, u32 offset) {
  const u64 left = request.bytes - offset;
  const u64 start = used_ + (left < kLargePiece ? 0 : -used_ % kLargeAlignment);
  if (writes_.size() == kMaxWrites || start + std::min(left, kLargePiece) > capacity_) return 0;

  CopyDesc remote = remote_desc(request, offset, std::min(left, capacity_ - start));
  remote.staged = memory_ + start;
  const CopyDesc local{
      {request.local.address + offset, request.local.region}, remote.staged, u32(remote.bytes())};
  const bool writes = request.kind == Request::Kind::Write;
  const CopyDesc &source = writes ? local : remote, &target = writes ? remote : local;
  used_ = start + local.width;
  if (source.place.on_gpu()) {
    sources_.push_back(source);
  } else {
    source.for_each_row([&](const char* row, char* staged) { copy_bytes(staged, row, source.width); });
  }
  add_write(request, target, phase_.overlaps(target.place.address, target.end()));
  transferred_.add(target.place.address, target.end());
  return local.width;
}

bool Slab::add_atomic(Request& request) {
  if (writes_.size() == kMaxWrites) return false;
  const MappedAddress word{request.mapped.address - reinterpret_cast<u64>(request.mapped.address) % 8,
                           request.mapped.region};
  const auto [entry, fresh] = word_at_.try_emplace(word.address, words_.size());
  char* staged = reinterpret_cast<char*>(values() + entry->second);
  if (fresh) words_.push_back({word});
  const CopyDesc target{request.mapped, staged + (request.mapped.address - word.address), request.bytes};
  add_write(request, target, false);
  writes_.back().updates = true;
  updated_.add(target.place.address, target.end());
  return true;
}

bool Slab::add_store(Request& request) {
  const u64 start = used_ + -used_ % request.bytes;
  if (writes_.size() == kMaxWrites || start + request.bytes > capacity_) return false;
  const CopyDesc target{request.mapped, memory_ + start, request.bytes};
  std::memcpy(target.staged, &request.update.operand, request.bytes);
  used_ = start + request.bytes;
  request.old = 0;
  add_write(request, target, phase_.overlaps(target.place.address, target.end()));
  transferred_.add(target.place.address, target.end());
  return true;
}

void Slab::add_write(Request& request, const CopyDesc& target, bool must_follow) {
  const bool begins_phase = (std::exchange(fenced_, false) || must_follow) && !empty();
  if (begins_phase) phase_.clear();
  phase_.add(target.place.address, target.end());
  writes_.push_back({&request, target, begins_phase});
}

// Words that lie close together come down in one copy, with the bytes between them. They cannot go up that
// way, since others may be writing those bytes.
void Slab::add_sources_of_words() {
  by_address_.clear();
  for (Word& word : words_) by_address_.push_back(&word);
  std::ranges::sort(by_address_, {}, [](const Word* word) { return word->place.address; });
  const auto apart = [](const Word* low, const Word* high) {
    return low->place.region != high->place.region || high->place.address - low->place.address > kMaxGap;
  };
  u64 start = used_;
  for (auto first = by_address_.begin(), end = first; first != by_address_.end(); first = end) {
    end = std::adjacent_find(first, by_address_.end(), apart);
    end += end != by_address_.end();
    const MappedAddress low = (*first)->place;
    const u64 bytes = end[-1]->place.address + sizeof(u64) - low.address;
    start += -start % sizeof(u64);
    const bool together = end - first > 1 && start + bytes <= kDataBytes;
    if (together) sources_.push_back({low, memory_ + start, u32(bytes)});
    for (Word* word : std::span(first, end)) {
      if (together) {
        word->downloaded = memory_ + start + (word->place.address - low.address);
      } else {
        sources_.push_back({word->place, reinterpret_cast<char*>(values() + (word - words_.data())), 8});
      }
    }
    if (together) start += bytes;
  }
}

void Slab::download(CopyStream& stream) {
  add_sources_of_words();
  join_rows(sources_);
  stream.download(sources_);
}

void Slab::upload(CopyStream& stream) {
  results_ = reinterpret_cast<char*>(values() + kMaxWrites);
  for (size_t i = 0; i < words_.size(); ++i) {
    if (words_[i].downloaded) std::memcpy(values() + i, words_[i].downloaded, sizeof(u64));
  }
  for (const Write& write : writes_) {
    if (write.begins_phase) end_phase(stream);
    const CopyDesc& target = write.target;
    if (!write.request) continue;
    if (write.updates) {
      apply(write);
    } else if (target.place.on_gpu()) {
      targets_.push_back(target);
    } else {
      release_fence();
      target.for_each_row([&](char* row, const char* staged) { copy_bytes(row, staged, target.width); });
    }
  }
  end_phase(stream);
}

void Slab::apply(const Write& write) {
  const size_t number = (write.target.staged - reinterpret_cast<char*>(values())) / sizeof(u64);
  if (Word& word = words_[number]; !std::exchange(word.touched, true)) {
    word.stored = values()[number];
    touched_.push_back(number);
  }
  Request& request = *write.request;
  request.old = load_word(write.target.staged, request.bytes);
  const u64 value = request.update.applied_to(request.old);
  std::memcpy(write.target.staged, &value, request.bytes);
}

// A word's new value is copied aside, since a later phase may change it before the GPU has read it.
void Slab::end_phase(CopyStream& stream) {
  for (const size_t number : touched_) {
    Word& word = words_[number];
    word.touched = false;
    const u64 changed = values()[number] ^ word.stored;
    const u32 begin = u32(changed) ? 0 : 4, end = changed >> 32 ? 8 : 4;
    if (begin == end) continue;
    results_ += -reinterpret_cast<u64>(results_) % (end - begin);
    std::memcpy(results_, reinterpret_cast<char*>(values() + number) + begin, end - begin);
    targets_.push_back({{word.place.address + begin, word.place.region}, results_, end - begin});
    results_ += end - begin;
  }
  touched_.clear();
  join_rows(targets_);
  stream.upload(targets_);
  targets_.clear();
}

void Slab::forget(std::span<const Request> requests) {
  for (Write& write : writes_) {
    if (write.request >= requests.data() && write.request < requests.data() + requests.size())
      write.request = nullptr;
  }
}

}  // namespace pyshmem::core
