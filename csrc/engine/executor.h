// Plays the NIC for one ring: reads what the doorbell record covers, checks it, has a back end carry it
// out, and answers with CQEs. It sees only what a NIC would, never the posters' counters.
#pragma once

#include <pyshmem/core/ring.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "parser.h"
#include "tracker.h"

namespace pyshmem::core {

class Executor {
 public:
  // `first` is the index at which the ring and its CQ start.
  Executor(const RingMemory& memory, u64 first, int me, const Regions& regions, Backend& backend,
           Tracker* tracker = nullptr);

  // Starts or finishes a batch. False if there is nothing to do for now, or another thread is at it.
  bool serve(Call& call);

  // The index that the doorbell record stands at, and that up to which all is complete.
  u64 rung() const;
  u64 completed() const { return completed_.load(std::memory_order_acquire); }

  // The first error CQE's opcode << 8 | syndrome, or 0.
  u32 error() const { return error_.load(std::memory_order_acquire); }

  // For a job that has stopped: ends the batch in hand, after which none touches memory.
  void settle() {
    const std::lock_guard lock(busy_);
    flight_.reset();
  }

 private:
  static constexpr size_t kBatch = 254;

  // What a WQE's completion needs.
  struct Pending {
    char* result;  // of an atomic
    u8 blocks;
    Opcode opcode;
    bool signaled;
  };

  size_t room_in_cq() const;
  bool start(Call& call);
  void finish(Outcome outcome);
  void track(size_t count);
  Syndrome decode(u64 index, u64 limit, Request& request, Pending& pending);
  Place find_local(const ParsedWqe& wqe) const;
  void complete(u64 index, const Request& request, const Pending& pending, Syndrome syndrome);

  const RingMemory memory_;
  const int me_;
  const Regions& regions_;
  Backend& backend_;
  Tracker* const tracker_;

  std::mutex busy_;
  std::atomic<u64> completed_;
  std::atomic<u32> error_ = 0;
  u64 produced_;  // CQEs
  // The batch in hand: requests that are sound, and why the next is not. Most rings of a large job stay
  // empty.
  std::vector<Request> requests_;
  std::vector<Pending> pending_;
  size_t sound_;
  Syndrome unsound_;
  WqeBuffer spare_;  // A batch is no longer than the ring, so it wraps at most once.
  std::unique_ptr<Flight> flight_;
};

}  // namespace pyshmem::core
