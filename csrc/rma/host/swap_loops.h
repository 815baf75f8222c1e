// One context's atomics that a NIC lacks, as compare-and-swap loops that share their round trips.
//
// No call waits for its loop. The engine's thread drives them, since a peer may be waiting for the new value,
// and so does a thread that needs them finished. Updates of one word share a loop.
#pragma once

#include <deque>
#include <unordered_map>

#include "csrc/rma/queue.h"

namespace pyshmem::core {

class SwapLoops final : Pollable {
 public:
  SwapLoops(const Heap& heap, TransportManager& transport) : heap_(heap), transport_(transport) {}
  ~SwapLoops();

  // The queue pair and, unless it is null, `fetch` must last until the update is finished.
  void add(WaitContext& waiter, Endpoint to, const char* word, const AtomicCall& atomic, char* fetch);

  bool busy() const { return updates_ != 0; }
  void finish(WaitContext& waiter);
  // For a job that has stopped: returns once no thread is storing a fetch.
  void abandon() { const std::lock_guard lock(mutex_); }
  // Keeps another atomic on that word from overtaking its loop.
  void finish_if_on(WaitContext& waiter, int pe, const char* word, Word type);

 private:
  struct Step {
    AtomicCall atomic;
    char* fetch;
  };

  struct Loop {
    Endpoint to;
    const char* word;
    std::vector<Step> steps = {};
    size_t tried = 0;  // how many of them the pending swap covers
    u64 expected = 0;  // a guess at first, and then what the word was last seen to hold

    Word type() const { return steps.front().atomic.word; }
    u64 applied_to(u64 old) const;
  };

  bool poll(WaitContext& waiter) override;
  WaitHint prepare_wait() override { return {-1, busy() ? 0 : kForever}; }

  u64 key(int pe, const char* word, Word type) const;
  std::unique_lock<std::mutex> enter(WaitContext& waiter);
  void drain(WaitContext& waiter);
  bool advance(WaitContext& waiter);
  bool start_round(WaitContext& waiter);
  void end_round();

  const Heap& heap_;
  TransportManager& transport_;
  bool listening_ = false;
  std::once_flag once_;
  std::atomic<size_t> updates_ = 0;

  std::mutex mutex_;
  std::unordered_map<u64, Loop> loops_;
  std::deque<Loop*> ready_;
  std::vector<Loop*> round_;                    // those whose swaps are pending
  std::unordered_map<Queue*, u64> unanswered_;  // how far each of their rings must complete
  u32 bank_ = 0;                                // the bank of the heap that takes their results
};

}  // namespace pyshmem::core
