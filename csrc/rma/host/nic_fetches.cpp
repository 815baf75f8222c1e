#include "nic_fetches.h"

#include <cstring>

#include "posting.h"

namespace pyshmem::core {

bool NicFetches::post(WaitContext& waiter, Endpoint to, const char* word, const AtomicCall& atomic,
                      char* fetch, u32 flags) {
  HostLayout& layout = HostLayout::of(heap_.base());
  for (u32 tries = 0; tries < HostLayout::kFetchSlots; ++tries) {
    const u32 slot = next_slot_++ % HostLayout::kFetchSlots;
    if (!try_lock(layout.fetch_locks + slot)) continue;
    const Wqe wqe = atomic_wqe(remote_word(to, heap_, word), atomic);
    post_fetch(waiter, to, wqe, heap_.table().local(layout.fetched + slot).start, flags);
    const std::lock_guard lock(mutex_);
    pending_.push_back({slot, atomic, fetch});
    ++posted_;
    return true;
  }
  return false;
}

void NicFetches::deliver(u64 mark) {
  HostLayout& layout = HostLayout::of(heap_.base());
  const std::lock_guard lock(mutex_);
  for (; posted_ - pending_.size() < mark; pending_.pop_front()) {
    const auto& [slot, atomic, fetch] = pending_.front();
    const u64 old = old_value(atomic, load(layout.fetched + slot));
    std::memcpy(fetch, &old, width_of(atomic.word));
    unlock(layout.fetch_locks + slot);
  }
}

}  // namespace pyshmem::core
