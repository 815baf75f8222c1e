// Emulates the NIC for one ring: reads what the doorbell record covers, checks it, has a back end carry it
// out, and answers with CQEs. It sees only what a NIC would, never the posters' counters.
#pragma once

#include <pyshmem/detail/mlx5/ring.h>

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

  // Starts a batch, and finishes those that have ended. False if there is nothing to do for now, or another
  // thread is serving the ring.
  bool serve(WaitContext& waiter);

  // The index that the doorbell record stands at, and that up to which all is complete.
  u64 doorbell_index() const;
  u64 completed() const { return completed_.load(std::memory_order_acquire); }

  // The first error CQE's opcode << 8 | syndrome, or 0.
  u32 error() const { return error_.load(std::memory_order_acquire); }

  // For a job that has stopped: ends the active batches, after which none touches memory.
  void abandon() {
    const std::lock_guard lock(busy_);
    for (const auto& batch : batches_) batch->in_flight.reset();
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

  // The requests that are valid, and the error of the next one.
  struct Batch {
    std::array<Request, kBatch> requests;
    std::array<Pending, kBatch> pending;
    size_t valid;
    Syndrome first_error;
    std::unique_ptr<InFlightBatch> in_flight;  // null if it is for Backend::execute

    bool may_be_followed(size_t active) const {
      return in_flight && first_error == Syndrome::None && in_flight->may_be_followed() &&
             active < in_flight->window();
    }
  };

  size_t room_in_cq() const;
  bool start(WaitContext& waiter);
  bool finish_oldest(WaitContext& waiter);
  void finish(Batch& batch, Outcome outcome);
  void track(Batch& batch, size_t count);
  Syndrome decode(u64 index, u64 limit, Request& request, Pending& pending);
  MappedAddress find_local(const ParsedWqe& wqe) const;
  void complete(u64 index, const Request& request, const Pending& pending, Syndrome syndrome);

  const RingMemory memory_;
  const int me_;
  const Regions& regions_;
  Backend& backend_;
  Tracker* const tracker_;

  std::mutex busy_;
  std::atomic<u64> completed_;
  std::atomic<u32> error_ = 0;
  u64 decoded_;                   // the index at which the next batch starts
  u64 produced_, reserved_cqes_;  // CQEs; the latter counts those that active batches will make too
  // The first `active_` batches are in progress, the oldest first. More are made as needed: most rings of a
  // large job stay empty.
  std::vector<std::unique_ptr<Batch>> batches_;
  size_t active_ = 0;
  WqeBuffer spare_;  // The active batches are no longer than the ring, so they wrap at most once.
};

}  // namespace pyshmem::core
