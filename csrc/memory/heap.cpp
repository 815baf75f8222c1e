#include "heap.h"

#include <algorithm>
#include <bit>

namespace pyshmem::core {

Heap::Heap(std::unique_ptr<Window> window, int me, int pes, const std::vector<int>& mapped, u64 stride)
    : window_(std::move(window)),
      stride_(stride),
      window_bytes_(stride * mapped.size()),
      peer_offsets_(pes, kUnmapped),
      peers_(pes),
      numbers_(stride / kWindowAlignment) {
  const i64 own = std::ranges::find(mapped, me) - mapped.begin();
  for (i64 place = 0; place < std::ssize(mapped); ++place)
    peer_offsets_.at(mapped[place]) = (place - own) * stride;
  table_.base = window_->base() + own * stride;
  table_.peers = peers_.data();
  table_.numbers = numbers_.data();
  table_.granule_bits = std::countr_zero(kWindowAlignment);
  table_.on_gpu = window_->on_gpu();
  table_.ends[0] = ~u64{0};
}

int Heap::create(ChunkPlace chunk, bool sparse) {
  return window_->create(base() + chunk.offset, chunk.bytes, sparse);
}

void Heap::attach(int pe, ChunkPlace chunk, int fd) {
  window_->attach(peer_ptr(pe, base()) + chunk.offset, chunk.bytes, fd);
}

void Heap::discard(ChunkPlace chunk) {
  for (size_t pe = 0; pe < peers_.size(); ++pe) {
    if (maps(pe)) window_->discard(peer_ptr(pe, base()) + chunk.offset, chunk.bytes);
  }
}

void Heap::commit(ChunkPlace chunk, const std::vector<u64>& bases, const std::vector<u32>& keys,
                  u32 local_key) {
  for (size_t pe = 0; pe < peers_.size(); ++pe) {
    if (!bytes()) peers_[pe].base = bases.at(pe);
    peers_[pe].keys[chunk.number] = keys.at(pe);
  }
  table_.local_keys[chunk.number] = local_key;
  table_.ends[chunk.number] = chunk.offset + chunk.bytes;
  mark(chunk, chunk.number);
  store(&table_.bytes, std::max(bytes(), chunk.offset + chunk.bytes));
}

void Heap::remove(ChunkPlace chunk) {
  mark(chunk, 0);
  discard(chunk);
}

void Heap::mark(ChunkPlace chunk, u8 number) {
  std::fill_n(&numbers_[chunk.offset / kWindowAlignment], chunk.bytes / kWindowAlignment, number);
}

void Heap::add_array(u64 offset, u64 size) {
  arrays_.emplace(base() + offset, base() + offset + size);
  if (notify_) notify_();
}

void Heap::remove_array(u64 offset) {
  if (!arrays_.erase(base() + offset)) return;
  recent_ = {};
  if (notify_) notify_();
}

bool Heap::search(const char* low, const char* high) const {
  const auto array = arrays_.lower_bound(low);
  if (array == arrays_.end() || high > array->second) return false;
  recent_ = {array->first, array->second};
  return true;
}

}  // namespace pyshmem::core
