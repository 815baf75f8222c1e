#include "engine.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

namespace pyshmem::core {
namespace {

constexpr u64 kStayAwakeNs = 1'000'000;
// A wake-up costs up to 30 us in a virtual machine, so the longer the calm, the rarer the polls.
constexpr u64 kCalmPerPoll = 16, kLongestPollNs = 5'000'000;

// mpirun binds a PE to one core by default, where the engine would take turns with the thread that
// waits for it. The launcher's own mask is what the user has given the job.
void leave_bound_core() {
  cpu_set_t own, launcher;
  if (sched_getaffinity(0, sizeof own, &own) || sched_getaffinity(getppid(), sizeof launcher, &launcher))
    return;
  const char* launched = getenv("OMPI_COMM_WORLD_SIZE") ?: getenv("PMI_SIZE");
  if (launched && CPU_COUNT(&own) <= 2 && CPU_COUNT(&launcher) > CPU_COUNT(&own)) {
    sched_setaffinity(0, sizeof launcher, &launcher);
  }
}

}  // namespace

Engine::~Engine() {
  {
    const auto lock = visit();
    stopping_ = true;
  }
  rouse();
  if (thread_.joinable()) thread_.join();
}

std::unique_lock<std::mutex> Engine::visit() {
  ++visitors_;
  std::unique_lock lock(mutex_);
  --visitors_;
  return lock;
}

void Engine::add(Executor& executor, bool polled) {
  const auto lock = visit();
  served_.push_back({&executor, polled});
  if (!thread_.joinable()) thread_ = std::thread(&Engine::run, this);
  rouse();
}

void Engine::remove(Executor& executor) {
  const auto lock = visit();
  std::erase_if(served_, [&](const Served& served) { return served.executor == &executor; });
}

void Engine::rouse() {
  const std::lock_guard lock(sleep_mutex_);
  asleep_ = false;
  woken_.notify_one();
}

bool Engine::sweep(Call& call) {
  bool worked = false;
  for (const Served& served : served_) worked |= served.executor->serve(call);
  return worked;
}

void Engine::run() {
  pthread_setname_np(pthread_self(), "pyshmem-engine");
  leave_bound_core();
  Call call("the engine", health_);
  std::unique_lock lock(mutex_);
  for (u64 active = 0; !stopping_;) {
    if (sweep(call)) {
      active = clock_ns();
    } else if (clock_ns() - active > kStayAwakeNs) {
      if (sleep(lock, call, std::min((clock_ns() - active) / kCalmPerPoll, kLongestPollNs)))
        active = clock_ns();
    } else if (health_.crowded()) {
      give_way();
    } else {
      relax();
    }
    if (visitors_.load(std::memory_order_relaxed)) {
      lock.unlock();
      while (visitors_) give_way();
      lock.lock();
    }
  }
}

// Returns whether there has been activity.
bool Engine::sleep(std::unique_lock<std::mutex>& lock, Call& call, u64 poll_ns) {
  // A poster rings and then looks at this flag; we set it and then look at the rings.
  asleep_ = true;
  if (sweep(call)) return asleep_ = false, true;
  // Work is left over when another thread is serving its ring, or its CQ is full.
  const bool polling = std::ranges::any_of(served_, [](const Served& served) {
    return served.polled || served.executor->rung() != served.executor->completed();
  });
  lock.unlock();
  {
    std::unique_lock sleeping(sleep_mutex_);
    const auto roused = [&] { return !asleep_; };
    if (polling) {
      woken_.wait_for(sleeping, std::chrono::nanoseconds(poll_ns), roused);
    } else {
      woken_.wait(sleeping, roused);
    }
  }
  lock.lock();
  return !asleep_.exchange(false);
}

}  // namespace pyshmem::core
