// What the engine asks of a back end. Nothing here is particular to mlx5.
#pragma once

#include <pyshmem/detail/mlx5/cqe.h>
#include <pyshmem/detail/mlx5/strides.h>

#include <atomic>
#include <memory>
#include <optional>
#include <span>

#include "csrc/failure/wait_context.h"
#include "csrc/memory/regions.h"
#include "index_list.h"
#include "update.h"

namespace pyshmem::core {

// Whether back ends record when requests arrive at their target. All PEs of a job agree.
inline std::atomic<bool> tracing_arrivals = false;

struct Arrival {
  u64 at = 0;                 // 0 if it was not observed
  bool remote_clock = false;  // `at` is by the target's clock.
};

struct Request {
  enum class Kind : u8 { Nothing, Write, Read, Atomic, Indexed };

  Kind kind;
  bool fence;
  u32 bytes;             // packed, if it has strides; of the list, if it is indexed
  KeyedAddress remote;   // for the back end to check
  MappedAddress local;   // the checked local side of a write or a read, or a list
  MappedAddress mapped;  // `remote`, as the back end has resolved it
  Update update;
  u64 old;  // an atomic's result, from the back end
  Arrival arrival = {};
  Strides strides = {};  // for the remote side; valid for `bytes`, or with no run
  bool posted = false;   // A write that may count as complete once it has left. No back end has to heed it.
  // An indexed request has no order with those that follow it, unless they are fenced. All that it touches is
  // host memory.
  ListFormat list = {};  // valid for `bytes`
  char* results = nullptr;

  std::span<const char> records() const { return {local.address, bytes}; }

  // The distance from `remote` to the end of the last byte that it touches there.
  u64 span() const { return kind == Kind::Indexed ? list.span : strides.span(bytes); }
};

struct Outcome {
  size_t completed;
  Syndrome syndrome;  // the next request's, if not all completed
};

// Requests in progress over a network or through a GPU's copy engines. Destroying the batch abandons them,
// and their local memory is not touched again.
class InFlightBatch {
 public:
  virtual ~InFlightBatch() = default;

  // Never waits. Returns the outcome once there is one.
  virtual std::optional<Outcome> advance(WaitContext& waiter) = 0;

  // Whether later requests may be launched before it ends. The back end then keeps them in order.
  virtual bool may_be_followed() const { return false; }
  // How many batches of a ring are worth having in flight then.
  virtual size_t window() const { return 8; }
};

// This wait does not serve rings, because that could re-enter it.
inline Outcome await(WaitContext& caller, InFlightBatch& in_flight, int pe) {
  caller.before_blocking();
  WaitContext waiter(caller.name, caller.health);
  for (WaitContext::Spin spin(&waiter, Awaited::Completion, pe);;) {
    if (const std::optional<Outcome> outcome = in_flight.advance(waiter)) return *outcome;
    if (!spin.again()) return {0, Syndrome::RemoteOperation};
  }
}

class Backend {
 public:
  virtual ~Backend() = default;

  // Carries out requests to one PE, stopping at the first that fails, and returns when they are complete.
  // A fenced request, and all after it, start once all before it have finished. Reads and atomics see
  // earlier writes; writes to the same bytes keep their order. Threads may call this at the same time.
  virtual Outcome execute(WaitContext& waiter, int pe, std::span<Request> requests) = 0;

  // Starts the same without waiting. Returns null if the requests must go to `execute` instead.
  virtual std::unique_ptr<InFlightBatch> launch(int /*pe*/, std::span<Request>) { return nullptr; }
};

}  // namespace pyshmem::core
