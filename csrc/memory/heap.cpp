#include "heap.h"

#include <algorithm>

#include "../job/error.h"

namespace pyshmem::core {

Heap::Heap(std::unique_ptr<Window> window, int me, int pes, const std::vector<int>& mapped, u64 stride)
    : window_(std::move(window)), stride_(stride), shifts_(pes, kUnmapped), peers_(pes) {
  const i64 own = std::ranges::find(mapped, me) - mapped.begin();
  for (i64 place = 0; place < std::ssize(mapped); ++place) shifts_.at(mapped[place]) = (place - own) * stride;
  table_.base = window_->base() + own * stride;
  table_.peers = peers_.data();
  table_.on_gpu = window_->on_gpu();
}

int Heap::create(u64 size, bool sparse) {
  if (size > stride_ - bytes() || table_.count == kMaxChunks) {
    refuse(ErrorKind::Memory, "the symmetric heap cannot grow by ", size, " bytes: it holds ", bytes(),
           " of at most ", stride_);
  }
  return window_->create(base() + bytes(), size, sparse);
}

void Heap::attach(int pe, u64 size, int fd) { window_->attach(on(pe, base()) + bytes(), size, fd); }

void Heap::discard(u64 size) {
  if (size > stride_ - bytes()) return;
  for (size_t pe = 0; pe < peers_.size(); ++pe) {
    if (maps(pe)) window_->discard(on(pe, base()) + bytes(), size);
  }
}

void Heap::commit(u64 size, const std::vector<u64>& bases, const std::vector<u32>& keys, u32 local_key) {
  const u64 chunk = table_.count, end = bytes() + size;
  for (size_t pe = 0; pe < peers_.size(); ++pe) {
    if (!chunk) peers_[pe].base = bases.at(pe);
    peers_[pe].keys[chunk] = keys.at(pe);
  }
  table_.local_keys[chunk] = local_key;
  table_.ends[chunk] = end;
  store(&table_.count, chunk + 1);
  store(&table_.bytes, end);
}

std::vector<Heap::Extent>::const_iterator Heap::first_after(const char* address) const {
  return std::ranges::upper_bound(arrays_, address, {}, &Extent::begin);
}

void Heap::add_array(u64 offset, u64 size) {
  const char* begin = base() + offset;
  arrays_.insert(first_after(begin), {begin, begin + size});
  if (notify_) notify_();
}

void Heap::remove_array(u64 offset) {
  const auto next = first_after(base() + offset);
  if (next != arrays_.begin() && next[-1].begin == base() + offset) arrays_.erase(next - 1);
  recent_ = {};
  if (notify_) notify_();
}

bool Heap::search(const char* low, const char* high) const {
  const auto next = first_after(low);
  if (next == arrays_.begin() || high > next[-1].end) return false;
  recent_ = next[-1];
  return true;
}

}  // namespace pyshmem::core
