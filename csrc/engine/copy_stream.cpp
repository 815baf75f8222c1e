#include "copy_stream.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace pyshmem::core {
namespace {

// The driver carries out a smaller one-row upload on the SMs' channel, where without MPS it waits for the end
// of a time slice. One with two rows always goes to a copy engine.
constexpr u32 kCopyEngineBytes = 32 << 10;
// A copy costs as much as this many stream writes.
constexpr u32 kWordsPerCopy = 4;
// This is few enough that the GPU writes one lot while the driver encodes the next.
constexpr size_t kMaxWordsPerCall = 64;
// Fewer copies than this go quicker one by one than as a batch, and more rows go quicker as one 2-D copy.
constexpr size_t kMinBatched = 3;
constexpr size_t kMinJoined = 4;
constexpr u32 kMinPlainRowBytes = 256;
// The GPU precedes each stream write with a memory barrier, so under MPS this many go quicker as a batch.
constexpr i64 kMinBatchedWords = 16;

// How many of the copies, from the first on, are like rows at one distance.
size_t rows_in_step(std::span<const CopyDesc> descs) {
  const CopyDesc& first = descs.front();
  const u64 pitch = descs.size() > 1 ? descs[1].place.address - first.place.address : 0;
  if (!first.is_row() || pitch < first.width || pitch > CopyDesc::kMaxPitch) return 1;
  size_t count = 1;
  for (; count < descs.size(); ++count) {
    const CopyDesc& next = descs[count];
    if (!next.is_row() || next.width != first.width || next.place.region != first.place.region ||
        next.place.address != first.place.address + count * pitch ||
        next.staged != first.staged + count * first.width)
      break;
  }
  return count;
}

// Makes `desc` take in `next`, if that goes on where it ends, both on the GPU and in pinned memory.
bool extend(CopyDesc& desc, const CopyDesc& next) {
  if (next.place.region != desc.place.region || next.staged != desc.staged + desc.bytes() ||
      desc.planes > 1 || next.planes > 1 || desc.rows == 1 || next.rows == 1 || next.width != desc.width ||
      next.pitch != desc.pitch || next.place.address != desc.place.address + desc.rows * desc.pitch)
    return false;
  desc.rows += next.rows;
  return true;
}

}  // namespace

u32 CopyDesc::word() const {
  const u64 alignment = reinterpret_cast<u64>(place.address) | pitch | plane_pitch | width;
  const u32 word = alignment % 8 == 0 ? 8 : alignment % 4 == 0 ? 4 : 0;
  return bytes() <= word * kWordsPerCopy ? word : 0;
}

void join_rows(std::vector<CopyDesc>& descs) {
  size_t kept = 0;
  for (size_t next = 0; next < descs.size();) {
    const size_t rows = rows_in_step(std::span(descs).subspan(next));
    CopyDesc desc = descs[next];
    if (rows >= kMinJoined) {
      desc.rows = rows;
      desc.pitch = descs[next + 1].place.address - desc.place.address;
      // A plain copy can be part of a batch, but might tear rows that are words.
      if (desc.pitch == desc.width && desc.width >= kMinPlainRowBytes)
        desc.width *= std::exchange(desc.rows, 1), desc.pitch = 0;
    }
    next += rows >= kMinJoined ? rows : 1;
    if (!kept || !extend(descs[kept - 1], desc)) descs[kept++] = desc;
  }
  descs.resize(kept);
}

CopyStream::CopyStream(u64* marker, bool under_mps) : marker_(marker), under_mps_(under_mps) {
  cuda::cuStreamCreate(&stream_, cuda::kStreamNonBlocking);
  for (Ticket& ticket : outstanding_) cuda::cuEventCreate(&ticket.event, cuda::kEventNoTiming);
}

void CopyStream::download(std::span<const CopyDesc> descs) {
  busy_ |= !descs.empty();
  for (const CopyDesc& desc : descs) desc.is_row() ? add_to_batch(desc) : copy_rows(desc, false);
  flush_batch(false);
}

// Words go first: one is often a signal, and the copies beside it belong to a later one.
void CopyStream::upload(std::span<const CopyDesc> descs) {
  busy_ |= !descs.empty();
  const bool batches_words = under_mps_ && cuda::cuMemcpyBatchAsync_v2.unchecked &&
                             std::ranges::count_if(descs, &CopyDesc::word) >= kMinBatchedWords;
  const auto word_of = [&](const CopyDesc& desc) { return batches_words && desc.is_row() ? 0 : desc.word(); };
  for (const CopyDesc& desc : descs) {
    const u32 word = word_of(desc);
    if (!word) continue;
    desc.for_each_row([&](char* to, const char* from) {
      for (u32 byte = 0; byte < desc.width; byte += word) {
        u64 value = 0;
        std::memcpy(&value, from + byte, word);
        write_word(to + byte, value, word);
      }
    });
  }
  for (const CopyDesc& desc : descs) {
    if (word_of(desc)) continue;
    flush_words();
    if (!desc.is_row()) {
      copy_rows(desc, true);
    } else if (under_mps_ || desc.width >= kCopyEngineBytes) {
      add_to_batch(desc);
    } else {
      upload_row(desc.place.address, desc.staged, desc.width);
    }
  }
  flush_batch(true);
}

void CopyStream::add_to_batch(const CopyDesc& desc) {
  on_gpu_.push_back(desc.place.address);
  staged_.push_back(desc.staged);
  sizes_.push_back(desc.width);
}

void CopyStream::flush_batch(bool to_gpu) {
  if (sizes_.size() >= kMinBatched && cuda::cuMemcpyBatchAsync_v2.unchecked) {
    cuda::CopyAttributes attributes;
    size_t from_first = 0;
    cuda::cuMemcpyBatchAsync_v2((to_gpu ? on_gpu_ : staged_).data(), (to_gpu ? staged_ : on_gpu_).data(),
                                sizes_.data(), sizes_.size(), &attributes, &from_first, 1, stream_);
  } else {
    for (size_t i = 0; i < sizes_.size(); ++i)
      to_gpu ? upload_row(on_gpu_[i], staged_[i], sizes_[i])
             : cuda::cuMemcpyDtoHAsync_v2(staged_[i], on_gpu_[i], sizes_[i], stream_);
  }
  on_gpu_.clear(), staged_.clear(), sizes_.clear();
}

void CopyStream::upload_row(char* to, char* from, u32 bytes) {
  // A lone byte cannot be made two rows.
  if (under_mps_ || bytes >= kCopyEngineBytes || bytes == 1)
    return cuda::cuMemcpyHtoDAsync_v2(to, from, bytes, stream_);
  copy_rows({{to, nullptr}, from, bytes / 2, 2, 1, bytes / 2}, true);
  if (bytes % 2) copy_rows({{to + bytes - 2, nullptr}, from + bytes - 2, 1, 2, 1, 1}, true);
}

// A 3-D copy needs a whole number of pitches between planes. Otherwise 2-D ones take the longer axis.
void CopyStream::copy_rows(const CopyDesc& desc, bool to_gpu) {
  if (desc.planes == 1 || desc.plane_pitch % desc.pitch) {
    struct Axis {
      u64 extent, pitch, staged_pitch;
    } along{desc.rows, desc.pitch, desc.width},
        across{desc.planes, desc.plane_pitch, u64{desc.rows} * desc.width};
    if (along.extent < across.extent) std::swap(along, across);
    for (u64 i = 0; i < across.extent; ++i) {
      const cuda::Copy2D::Side gpu{.address = desc.place.address + i * across.pitch, .pitch = along.pitch},
          host{.address = desc.staged + i * across.staged_pitch, .pitch = along.staged_pitch};
      const cuda::Copy2D copy{to_gpu ? host : gpu, to_gpu ? gpu : host, desc.width, along.extent};
      cuda::cuMemcpy2DAsync_v2(&copy, stream_);
    }
    return;
  }
  const cuda::Copy3D::Side gpu{
      .address = desc.place.address, .pitch = desc.pitch, .height = desc.plane_pitch / desc.pitch},
      host{.address = desc.staged, .pitch = desc.width, .height = desc.rows};
  const cuda::Copy3D copy{to_gpu ? host : gpu, to_gpu ? gpu : host, desc.width, desc.rows, desc.planes};
  cuda::cuMemcpy3DAsync_v2(&copy, stream_);
}

void CopyStream::write_word(void* address, u64 value, u32 width) {
  if (words_.size() == kMaxWordsPerCall) flush_words();
  const int operation = width == 8 ? cuda::StreamOp::kWrite64 : cuda::StreamOp::kWrite32;
  words_.push_back({.operation = operation, .address = address, .value = value});
}

void CopyStream::flush_words() {
  if (!words_.empty()) cuda::cuStreamBatchMemOp_v2(stream_, words_.size(), words_.data(), 0);
  words_.clear();
}

// A marker shares the driver's call with the words before it, and is the quickest to poll. After a copy it
// would hold the stream up for 7 us, while the GPU passed from a copy engine to another channel and back.
u64 CopyStream::mark() {
  if (!std::exchange(busy_, false)) return tickets_;
  Ticket& ticket = outstanding_[++tickets_ % kMaxTickets];
  ticket.by_marker = !words_.empty();
  ticket.by_marker ? write_word(marker_, tickets_, 8) : cuda::cuEventRecord(ticket.event, stream_);
  flush_words();
  return tickets_;
}

bool CopyStream::has_reached(u64 number) {
  if (number <= reached_) return true;
  const Ticket& ticket = outstanding_[number % kMaxTickets];
  if (!(ticket.by_marker ? load(marker_) >= number : cuda::cuEventQuery.ready(ticket.event))) return false;
  reached_ = number;
  return true;
}

}  // namespace pyshmem::core
