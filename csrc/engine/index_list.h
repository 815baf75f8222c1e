// The list that an indexed request carries: one access to many runs of a PE's host memory.
//
// A record is a run's 32-bit offset from the request's remote address, then the run's new values unless the
// access is a get, and then its conditions if it compares. Records are not padded, and are in host order.
#pragma once

#include "scatter.h"

namespace pyshmem::core {

// It travels in messages as it is.
struct ListFormat {
  // Several records of this size fit a message. Longer runs are worth a write or a read each.
  static constexpr u32 kMaxRun = 8 << 10;

  ListFormat() = default;
  ListFormat(Access access, u32 run, u32 span)
      : span(span), run(run), code(u32(access.kind) << 16 | u32(access.op) << 8 | u32(access.word)) {}

  u32 span = 0;  // No run ends further than this from the remote address.
  u32 run = 0;
  u32 code = 0;  // the access
  u32 unused = 0;

  Access access() const { return {Access::Kind(code >> 16), Atomic(code >> 8 & 0xff), Word(code & 0xff)}; }
  u32 record_bytes() const { return 4 + run * ((access().kind != Access::Kind::Get) + access().compares()); }
  // What that many bytes of records fetch.
  u64 result_bytes(u64 bytes) const { return access().fetches() ? bytes / record_bytes() * run : 0; }

  // Whether it makes sense, and `bytes` are whole records. The two functions above rely on that.
  bool valid_for(u32 bytes) const {
    const Access what = access();
    if (!run || run > kMaxRun || run > span || what.kind > Access::Kind::FetchUpdate) return false;
    if (!what.is_atomic()) return !(code & 0xffff) && bytes % record_bytes() == 0;
    if (what.op == Atomic::Fetch || what.op > Atomic::Max || what.word > Word::Float64) return false;
    return !(is_bitwise(what.op) && is_float(what.word)) && run % width_of(what.word) == 0 &&
           bytes % record_bytes() == 0;
  }

  // Whether every run lies within the span, and is aligned if need be.
  bool covers(u64 address, std::span<const char> records) const;
};

// The list must have passed both checks.
void execute_list(const ListFormat& format, char* base, std::span<const char> records, char* results);

}  // namespace pyshmem::core
