// A symmetric heap. The parts that this process maps have fixed places in one window, so a peer's address is
// a sum. It gains a chunk at a time: each PE creates its own, attaches its neighbours', and then all commit.
// A chunk's memory goes back to the system once all of them have removed it.
#pragma once

#include <pyshmem/detail/mlx5/chunks.h>

#include <functional>
#include <map>
#include <ranges>
#include <vector>

#include "window.h"

namespace pyshmem::core {

// Where a chunk lies in the heap. It is the same on every PE, and covers whole granules.
struct ChunkPlace {
  u32 number;
  u64 offset, bytes;
};

class Heap {
 public:
  struct Extent {
    const char *begin, *end;
  };

  // The window has `stride` bytes for each of the `mapped` PEs, in their order. This PE is among them.
  Heap(std::unique_ptr<Window> window, int me, int pes, const std::vector<int>& mapped, u64 stride);

  bool on_gpu() const { return table_.on_gpu; }
  char* base() const { return table_.base; }
  u64 stride() const { return stride_; }
  u64 bytes() const { return load(&table_.bytes); }
  const ChunkTable& table() const { return table_; }
  const std::vector<PeerKeys>& peers() const { return peers_; }

  bool maps(int pe) const { return peer_offsets_[pe] != kUnmapped; }
  const std::vector<i64>& peer_offsets() const { return peer_offsets_; }
  // A mapped peer's copy of one of our addresses.
  template <class T>
  T* peer_ptr(int pe, T* address) const {
    return reinterpret_cast<T*>(reinterpret_cast<u64>(address) + peer_offsets_[pe]);
  }

  int create(ChunkPlace chunk, bool sparse);
  void attach(int pe, ChunkPlace chunk, int fd);
  void discard(ChunkPlace chunk);
  void commit(ChunkPlace chunk, const std::vector<u64>& bases, const std::vector<u32>& keys, u32 local_key);
  bool contains(ChunkPlace chunk) const { return numbers_[chunk.offset / kWindowAlignment] == chunk.number; }
  // Nothing may be using the chunk.
  void remove(ChunkPlace chunk);

  // The arrays that calls may name. The caller serialises these, as the GIL does.
  void add_array(u64 offset, u64 bytes);
  void remove_array(u64 offset);
  // Where each array begins and ends, in order.
  auto arrays() const { return std::views::reverse(arrays_); }
  const auto& arrays_descending() const { return arrays_; }
  void on_arrays_changed(std::function<void()> notify) { notify_ = std::move(notify); }
  bool within_array(const char* low, const char* high) const {
    return (low >= recent_.begin && high <= recent_.end) || search(low, high);
  }
  bool within_own_part(const char* address) const { return u64(address - base()) < stride_; }
  // Whether the address is in any PE's part.
  bool within_window(const char* address) const { return u64(address - window_->base()) < window_bytes_; }

 private:
  bool search(const char* low, const char* high) const;
  void mark(ChunkPlace chunk, u8 number);

  const std::unique_ptr<Window> window_;
  const u64 stride_, window_bytes_;
  std::vector<i64> peer_offsets_;
  std::vector<PeerKeys> peers_;
  std::vector<u8> numbers_;
  ChunkTable table_{};
  std::map<const char*, const char*, std::greater<>>
      arrays_;  // The order descends, so `lower_bound` finds the array that may hold an address.
  mutable Extent recent_{};
  std::function<void()> notify_;
};

}  // namespace pyshmem::core
