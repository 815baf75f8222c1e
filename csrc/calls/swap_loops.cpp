#include "swap_loops.h"

#include "bounce_buffer.h"
#include "posting.h"

namespace pyshmem::core {

static_assert(kMostSwapLoops * sizeof(u64) <= HostLayout::kBounceBytes);

void run_swap_loops(Call& call, Queue& queue, const Heap& heap, Atomic op, Word type,
                    std::span<SwapLoop> loops) {
  const BounceBuffer buffer(call, queue, loops.size() * sizeof(u64));
  const u64* results = reinterpret_cast<const u64*>(buffer.data);
  const auto swap_of = [&](const SwapLoop& loop) {
    return AtomicCall{Atomic::CompareSwap, type,
                      AtomicCall{op, type, loop.value, 0}.applied_to(loop.expected), loop.expected};
  };
  call.wait(Awaited::Retry, queue.memory().pe, [&] {
    for (size_t i = 0; i < loops.size(); ++i) {
      Wqe wqe = atomic_wqe(remote_word(queue, heap, loops[i].word), swap_of(loops[i]));
      wqe.deliver_to(buffer.table->local(results + i).start);
      const u32 flags = kDelivers | (i + 1 < loops.size() ? kDefer : kAwait);
      if (!queue.ring()->post(&call, wqe, flags).ok) queue.posted(call, false);
    }
    size_t left = 0;
    for (size_t i = 0; i < loops.size(); ++i) {
      const u64 old = old_value({Atomic::CompareSwap, type, 0, 0}, load(results + i));
      if (old != loops[i].expected) loops[left++] = {loops[i].word, loops[i].value, old};
    }
    loops = loops.first(left);
    return !left;
  });
}

}  // namespace pyshmem::core
