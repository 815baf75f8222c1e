// A symmetric heap. The parts that this process maps have fixed places in one window, so a peer's address is
// a sum. It grows a chunk at a time: each PE creates its own, attaches its neighbours', and then all commit.
#pragma once

#include <pyshmem/core/chunks.h>

#include <functional>
#include <vector>

#include "window.h"

namespace pyshmem::core {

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

  bool maps(int pe) const { return shifts_[pe] != kUnmapped; }
  const std::vector<i64>& shifts() const { return shifts_; }
  // A mapped peer's copy of one of our addresses.
  template <class T>
  T* on(int pe, T* address) const {
    return reinterpret_cast<T*>(reinterpret_cast<u64>(address) + shifts_[pe]);
  }

  int create(u64 bytes, bool sparse);
  void attach(int pe, u64 bytes, int fd);
  void discard(u64 bytes);
  void commit(u64 bytes, const std::vector<u64>& bases, const std::vector<u32>& keys, u32 local_key);

  // The arrays that calls may name. The caller serialises these, as the GIL does.
  void add_array(u64 offset, u64 bytes);
  void remove_array(u64 offset);
  const std::vector<Extent>& arrays() const { return arrays_; }
  void on_arrays_changed(std::function<void()> notify) { notify_ = std::move(notify); }
  bool within_array(const char* low, const char* high) const {
    return (low >= recent_.begin && high <= recent_.end) || search(low, high);
  }
  bool within_own_part(const char* address) const { return u64(address - base()) < stride_; }

 private:
  bool search(const char* low, const char* high) const;
  std::vector<Extent>::const_iterator first_after(const char* address) const;

  const std::unique_ptr<Window> window_;
  const u64 stride_;
  std::vector<i64> shifts_;
  std::vector<PeerKeys> peers_;
  ChunkTable table_{};
  std::vector<Extent> arrays_;  // sorted
  mutable Extent recent_{};
  std::function<void()> notify_;
};

}  // namespace pyshmem::core
