#include "gpu_lane.h"

#include <cstring>

namespace pyshmem::core {
namespace {

// The driver carries out a smaller one-row upload on the SMs' channel. One with two rows always goes to
// a copy engine.
constexpr u32 kCopyEngineBytes = 32 << 10;
// A copy costs as much as this many stream writes.
constexpr u32 kWordsPerCopy = 4;
// Few enough that the GPU writes one lot while the driver encodes the next.
constexpr size_t kMaxWordsPerCall = 64;
constexpr u32 kTurnsPerQuery = 4096;

}  // namespace

u32 Strip::word() const {
  const u64 alignment = reinterpret_cast<u64>(address) | pitch | width;
  const u32 word = alignment % 8 == 0 ? 8 : alignment % 4 == 0 ? 4 : 0;
  return u64{width} * rows <= word * kWordsPerCopy ? word : 0;
}

GpuLane::GpuLane(u64* marker) : marker_(marker) { cuda::create_stream(&stream_, cuda::kStreamNonBlocking); }

void GpuLane::download(const Strip& strip) {
  busy_ = true;
  if (strip.rows == 1) return cuda::download(strip.staged, strip.address, strip.width, stream_);
  const cuda::Copy2D copy{.from = {.address = strip.address, .pitch = strip.pitch},
                          .to = {.address = strip.staged, .pitch = strip.width},
                          .width = strip.width,
                          .height = strip.rows};
  cuda::copy_2d(&copy, stream_);
}

void GpuLane::upload(const Strip& strip) {
  busy_ = true;
  const auto [address, staged, pitch, width, rows] = strip;
  if (const u32 word = strip.word()) {
    for (u32 byte = 0; byte < width * rows; byte += word) {
      u64 value = 0;
      std::memcpy(&value, staged + byte, word);
      write_word(address + byte / width * pitch + byte % width, value, word);
    }
    return;
  }

  flush_words();
  if (rows > 1) return upload_rows(address, pitch, staged, width, rows);
  // A lone byte cannot be made two rows. Without MPS it waits for the end of a time slice.
  if (width >= kCopyEngineBytes || width == 1) return cuda::upload(address, staged, width, stream_);
  upload_rows(address, width / 2, staged, width / 2, 2);
  if (width % 2) upload_rows(address + width - 2, 1, staged + width - 2, 1, 2);
}

void GpuLane::upload_rows(char* to, u64 pitch, const char* from, u32 width, u32 rows) {
  const cuda::Copy2D copy{.from = {.address = from, .pitch = width},
                          .to = {.address = to, .pitch = pitch},
                          .width = width,
                          .height = rows};
  cuda::copy_2d(&copy, stream_);
}

void GpuLane::write_word(void* address, u64 value, u32 width) {
  if (words_.size() == kMaxWordsPerCall) flush_words();
  const int operation = width == 8 ? cuda::StreamOp::kWrite64 : cuda::StreamOp::kWrite32;
  words_.push_back({.operation = operation, .address = address, .value = value});
}

void GpuLane::flush_words() {
  if (!words_.empty()) cuda::stream_ops(stream_, words_.size(), words_.data(), 0);
  words_.clear();
}

// Watching a word that the stream writes is quicker than asking the driver.
u64 GpuLane::mark() {
  if (busy_) {
    write_word(marker_, ++tickets_, 8);
    flush_words();
    busy_ = false;
  }
  return tickets_;
}

void GpuLane::await(Call& call, u64 ticket, int pe) const {
  u32 turns = 0;
  call.wait(Awaited::Completion, pe, [&] {
    if (++turns % kTurnsPerQuery == 0) cuda::query_stream.ready(stream_);  // throws if the stream has failed
    return load(marker_) >= ticket;
  });
}

}  // namespace pyshmem::core
