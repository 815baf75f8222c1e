// Pinned memory through which many requests pass together: one download from the GPU brings all that they
// read, and one upload takes all that they write.
//
// The writes fall into phases. Those of a phase touch different bytes and have no fence between them, so they
// may be copied in any order.
#pragma once

#include <unordered_map>

#include "backend.h"
#include "copy_stream.h"

namespace pyshmem::core {

// Ranges of addresses, few enough to search one by one.
class RangeSet {
 public:
  void add(const char* low, const char* high);
  bool overlaps(const char* low, const char* high) const;
  void clear() { ranges_.clear(); }

 private:
  struct Range {
    const char *low, *high;
  };
  std::vector<Range> ranges_;
  Range bounds_{};
};

class Slab {
 public:
  static constexpr u64 kDataBytes = 2 << 20;
  static constexpr size_t kMaxWrites = 256;
  // After the data come the words on which atomics work, and their new values.
  static constexpr u64 kBytes = kDataBytes + 2 * kMaxWrites * sizeof(u64);

  explicit Slab(char* memory) : memory_(memory) {}

  // Empties it, to take up to `capacity` bytes of data.
  void reset(u64 capacity);
  bool empty() const { return writes_.empty(); }
  u64 used() const { return used_; }
  // Whether the driver takes longer to accept its atomics' copies than the GPU to answer.
  bool has_many_words() const { return words_.size() >= kManyWords; }

  // Takes a write's or a read's bytes from `offset` on, as far as they fit one CopyDesc. Returns how many.
  u32 add_transfer(Request& request, u32 offset);
  // These return whether there was room. The caller must hold the lock of the word's owner until the slab has
  // retired.
  bool add_atomic(Request& request);
  bool add_store(Request& request);  // an atomic that `only_stores`
  void fence() { fenced_ = true; }

  // Whether a transfer, or an atomic, is to change any of those bytes.
  bool transfers_to(const char* low, const char* high) const { return transferred_.overlaps(low, high); }
  bool updates(const char* low, const char* high) const { return updated_.overlaps(low, high); }

  void download(CopyStream& stream);
  // Applies the atomics, and starts the writes. The download must have ended.
  void upload(CopyStream& stream);

  // Drops the writes of requests that have been abandoned.
  void forget(std::span<const Request> requests);

 private:
  static constexpr size_t kManyWords = 64;

  struct Write {
    Request* request;  // null once forgotten
    CopyDesc target;   // of an update, `staged` is its word's place in `words_`
    bool begins_phase, updates = false;
  };

  // An aligned 8 bytes of GPU memory. Only the halves that change are written back.
  struct Word {
    MappedAddress place;
    const char* downloaded = nullptr;  // its place among the data, if it comes with its neighbours
    u64 stored = 0;
    bool touched = false;  // in this phase
  };

  void add_write(Request& request, const CopyDesc& target, bool must_follow);
  void add_sources_of_words();
  void apply(const Write& write);
  void end_phase(CopyStream& stream);
  u64* values() const { return reinterpret_cast<u64*>(memory_ + kDataBytes); }

  char* const memory_;
  u64 capacity_ = 0, used_ = 0;
  std::vector<CopyDesc> sources_;
  std::vector<Write> writes_;
  std::vector<Word> words_;
  std::vector<Word*> by_address_;
  std::unordered_map<const char*, size_t> word_at_;
  RangeSet transferred_, updated_, phase_;
  bool fenced_ = false;  // since the last write

  // While it uploads.
  std::vector<CopyDesc> targets_;
  std::vector<size_t> touched_;
  char* results_ = nullptr;
};

}  // namespace pyshmem::core
