// A queue pair to one PE, for kernels that count their doorbells: the type of `QueuePair.handle`.
// Any number of threads and blocks may post to it at once.
#pragma once

#include "core/checks.cuh"
#include "core/verbs.h"
#include "scope.cuh"

namespace pyshmem {
namespace core {

// Completes `count` adjacent rings. Lanes that arrive together send one of their number.
PYSHMEM_COLD bool quiet_all(DeviceState* state, Ring* rings, int count, u64* counter) {
  const Lanes lanes(reinterpret_cast<u64>(rings));
  lanes.sync();
  bool ok = state->watch.known_ok();
  if (lanes.last()) {
    tally(counter, lanes.size());
    for (int i = 0; ok && i < count; ++i) ok = rings[i].quiet(&state->watch);
  }
  return lanes.from_last(ok);
}

}  // namespace core

class QueuePair {
 public:
  PYSHMEM_FN explicit QueuePair(core::QueueHandle handle) : state_(handle.state), ring_(handle.ring) {}

  PYSHMEM_FN int pe() const { return ring_->memory.pe; }
  PYSHMEM_FN bool ok() const { return watch()->ok(); }

  // Both arrays are symmetric. `signaled` asks for a CQE; without `ring`, the WQE waits for a doorbell.
  template <class Scope = Thread, class T>
  PYSHMEM_FN void put_nbi(T* dst, const T* src, core::u64 count, bool signaled = false,
                          bool ring = true) const {
    transfer<Scope>(core::Direction::Put, dst, src, count, flags(signaled, ring));
  }

  template <class Scope = Thread, class T>
  PYSHMEM_FN void get_nbi(T* dst, const T* src, core::u64 count, bool signaled = false,
                          bool ring = true) const {
    transfer<Scope>(core::Direction::Get, src, dst, count, flags(signaled, ring));
  }

  // One element, inside the WQE.
  template <class T>
  PYSHMEM_FN void p(T* dst, core::Like<T> value, bool signaled = false, bool ring = true) const {
    if (!core::check_aligned(state_, dst)) return;
    core::count_bytes(&ring_->counters, core::Direction::Put, sizeof(T));
    ring_->post(watch(), core::Wqe::write_inline(remote(dst), &value, sizeof(T)), flags(signaled, ring));
  }

  template <class T>
  PYSHMEM_FN T g(const T* src) const {
    if (!core::check_aligned(state_, src)) return T{};
    core::count_bytes(&ring_->counters, core::Direction::Get, sizeof(T));
    const core::Receipt receipt =
        ring_->post(watch(), core::Wqe::read(remote(src), {}, sizeof(T)), core::kFetch);
    return core::bit_cast<T>(ulonglong2{receipt.low, receipt.high});
  }

  // The scope makes one update, and all its threads get the old value.
  template <class Scope = Thread, class T>
  PYSHMEM_FN T atomic_fetch(T* target, Atomic op, core::Like<T> value, core::Like<T> compare = T{}) const {
    core::u64 old = 0;
    Scope::sync();
    if (Scope::rank() == 0) old = update(target, op, value, compare, core::kFetch);
    return core::bit_cast<T>(Scope::from_leader(old));
  }

  template <class Scope = Thread, class T>
  PYSHMEM_FN void atomic(T* target, Atomic op, core::Like<T> value, core::Like<T> compare = T{}) const {
    core::by_leader<Scope>([&] { return update(target, op, value, compare, 0), true; });
  }

  // Posts and rings a signalled read of nothing: a round trip to the peer that moves no data.
  template <class Scope = Thread>
  PYSHMEM_FN void zero_byte_read() const {
    core::by_leader<Scope>([&] {
      return ring_->post(watch(), core::Wqe::read(remote(state_->chunks.base), {}, 0), core::kSignal).ok;
    });
  }

  template <class Scope = Thread>
  PYSHMEM_FN void ring_doorbell() const {
    core::by_leader<Scope>([&] { return ring_->ring(), true; });
  }

  // Earlier posts take effect before later ones.
  template <class Scope = Thread>
  PYSHMEM_FN void fence() const {
    core::by_leader<Scope>([&] { return ring_->order(), true; });
  }

  // Waits until earlier posts are complete, ringing for them if need be.
  template <class Scope = Thread>
  PYSHMEM_FN bool quiet() const {
    return core::by_leader<Scope>([&] { return core::quiet_all(state_, ring_, 1, &ring_->counters.quiets); });
  }

 private:
  friend class Ctx;

  PYSHMEM_FN static core::u32 flags(bool signaled, bool ring) {
    return (signaled ? core::kSignal : 0u) | (ring ? 0u : core::kDefer);
  }

  PYSHMEM_FN core::Watch* watch() const { return &state_->watch; }
  PYSHMEM_FN core::Keyed remote(const void* address) const {
    return state_->chunks.remote(address, pe()).start;
  }

  template <class Scope, class T>
  PYSHMEM_FN bool transfer(core::Direction direction, const T* remote, const T* local, core::u64 count,
                           core::u32 flags) const {
    return core::by_leader<Scope>([&] {
      if (!count) return true;
      if (!core::check_symmetric(state_, remote, count) || !core::check_symmetric(state_, local, count))
        return false;
      core::count_bytes(&ring_->counters, direction, count * sizeof(T));
      return core::post_transfer(
          ring_, watch(), direction, {&state_->chunks, reinterpret_cast<const char*>(remote)},
          {&state_->chunks, reinterpret_cast<const char*>(local)}, count * sizeof(T), flags);
    });
  }

  template <class T>
  PYSHMEM_FN core::u64 update(T* target, Atomic op, T value, T compare, core::u32 flags) const {
    if (!core::check_aligned(state_, target)) return 0;
    return core::post_atomic(ring_, watch(), remote(target), core::atomic_call(op, value, compare), flags)
        .low;
  }

  core::DeviceState* state_;
  core::Ring* ring_;
};

static_assert(sizeof(QueuePair) == sizeof(core::QueueHandle));

}  // namespace pyshmem
