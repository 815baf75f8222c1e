#include "wait_context.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "csrc/common/waiters.h"

namespace pyshmem::core {
namespace {

constexpr u32 kIterationsPerClock = 16;
constexpr u64 kBlockAfterNs = 2'000;
constexpr u32 kChecksPerRemoteRead = 20;
// A kernel that times out can say what it waited for, so it should be the first to.
constexpr u64 kStreamGraceNs = 1'000'000'000;

// A wait inside a post or for the engine cannot be left half way; the deadline bounds those.
bool interruptible(Awaited what) {
  return what == Awaited::Value || what == Awaited::Collective || what == Awaited::Stream;
}

}  // namespace

void WaitContext::report(Cause cause, int pe, u64 detail) {
  if (cause != Cause::Timeout || Awaited(detail) != Awaited::Collective)
    return health.report(name, cause, pe, detail);
  const std::vector<int> missing = collective_members->missing(*this, pe);
  health.time_out(name, name_pes(missing), missing);
}

// The awaited PE may have sent its flag just before leaving, so it takes two checks to be sure.
void WaitContext::Spin::check_peer_left() {
  Health& health = waiter_.health;
  waiter_.collective_members->check_devices(waiter_, ++checks_ % kChecksPerRemoteRead ? health.me() : pe_);
  if (peer_left_)
    health.fail(ErrorKind::Peer,
                text("PE ", pe_, " left the job while PE ", health.me(), " called ", waiter_.name));
  peer_left_ = health.pe_state(pe_) >= PeState::Leaving && health.pe_state(health.me()) < PeState::Leaving;
}

// Making progress is often what ends the wait, so it comes just before the next poll, and before any pause.
bool WaitContext::Spin::again(u64) {
  waiter_.sleeping = waited_ > kSleepAfterNs;
  if (!waiter_.progress) return pause();
  if (std::exchange(made_progress_, true) && !pause()) return false;
  waiter_.progress->make_progress(waiter_);
  return true;
}

void WaitContext::Spin::end_long_wait() {
  waiter_.health.activity().end_wait();
  set_waiting(false);
}

bool WaitContext::Spin::pause() {
  Health& health = waiter_.health;

  // With too few cores, the awaited thread may need this core.
  const bool spinning = !health.oversubscribed() && waited_ < kYieldAfterNs;
  if (spinning) {
    cpu_relax();
    if (++iterations_ % kIterationsPerClock) return true;
  }

  const u64 now = clock_ns();
  if (!start_) start_ = now, began_ = health.clock();
  waited_ = now - start_;
  const u64 grace = what_ == Awaited::Stream ? kStreamGraceNs : 0;
  if (waited_ > health.timeout_ns() + grace && health.overdue(began_, grace))
    waiter_.report(Cause::Timeout, pe_, u32(what_));
  if (health.stopped()) return false;

  if (!spinning || waited_ > kBlockAfterNs) waiter_.before_blocking();
  if (interruptible(what_) && waited_ > next_interrupt_check_ + kInterruptCheckNs) {
    next_interrupt_check_ = waited_;
    waiter_.check_interrupt();
    if (what_ == Awaited::Collective) check_peer_left();
  }
  if (waiter_.sleeping) {
    if (!std::exchange(long_, true)) health.activity().begin_wait(now), set_waiting(true);
    health.activity().wait(waiter_.name, start_, now);
    if (what_ == Awaited::Stream) health.activity().await_stream(now);
    if (waited_ > kStalledNs &&
        (what_ == Awaited::Collective || (what_ == Awaited::Value && !waiter_.multithreaded)))
      health.activity().stall(now);
    // A put wakes nobody. Sleeping a fraction of the time so far bounds the delay that sleep adds.
    std::this_thread::sleep_for(std::chrono::nanoseconds(std::min(waited_ / 16, waiter_.max_sleep_ns)));
  } else if (!spinning) {
    back_off();
  }
  return true;
}

}  // namespace pyshmem::core
