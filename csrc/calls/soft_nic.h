// All that stands in for a NIC on this PE: registered memory, the engine and its back end.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "../backends/loopback.h"
#include "../backends/unruly.h"
#include "../engine/engine.h"
#include "../memory/heap.h"

namespace pyshmem::core {

class Queue;

// What tests can ask of the engine.
struct Stress {
  u64 first_index = 0;      // of rings and epochs
  std::optional<u64> seed;  // for delays and reordering
};

inline Counters& operator+=(Counters& sum, const Counters& more) {
  sum.wqes += more.wqes;
  sum.doorbells += more.doorbells;
  sum.cqes += more.cqes;
  sum.quiets += more.quiets;
  sum.bytes_put += more.bytes_put;
  sum.bytes_got += more.bytes_got;
  return sum;
}

class SoftNic {
 public:
  SoftNic(Health& health, Stress stress);

  const Stress stress;

  // Registers every PE's newest chunk of the heap.
  void register_chunk(const Heap& heap);
  void serve_gpu(int ordinal) { loopback_.serve_gpu(ordinal); }
  void wake() { engine_.wake(); }

  // Waits for all that kernels have rung.
  void settle_kernels(Call& call);
  // Of all queue pairs, closed ones too.
  Counters counters();

 private:
  friend class Queue;

  Backend& backend() { return unruly_ ? static_cast<Backend&>(*unruly_) : loopback_; }
  std::vector<std::shared_ptr<Queue>> queues();

  Health& health_;
  Regions regions_;
  Loopback loopback_;
  std::optional<Unruly> unruly_;
  Engine engine_;

  std::atomic<u32> next_qpn_ = 0x100;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Queue>> queues_;
  Counters retired_{};
};

}  // namespace pyshmem::core
