// Detects a local peer's exit through a robust futex, before the launcher kills the other PEs. Linux marks a
// dying thread's robust futexes at once, but closes its sockets and tells its parent only after tearing down
// its memory.
#pragma once

#include <linux/futex.h>
#include <pyshmem/detail/platform/platform.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <thread>

#include "csrc/common/thread_id.h"

namespace pyshmem::core {

class PeerMonitor {
 public:
  // Both words are in shared memory, and each has one monitor waiting on it.
  PeerMonitor(u32& own, u32& watched, std::function<void()> on_death)
      : watched_(watched), thread_([this, &own, on_death] { run(own, on_death); }) {}

  ~PeerMonitor() {
    stopping_ = true;
    syscall(SYS_futex, &watched_, FUTEX_WAKE, 1);
    thread_.join();
  }

 private:
  // A robust pthread mutex would do the same, but a wait for one cannot be cancelled.
  void run(u32& own, const std::function<void()>& on_death) {
    constexpr timespec kMaxWait{0, 200'000'000};  // bounds a lost wake-up
    robust_list entry;
    robust_list_head list{{&entry}, long(u64(&own) - u64(&entry)), nullptr};
    entry.next = &list.list;
    store(&own, u32(thread_id()) | FUTEX_WAITERS);
    syscall(SYS_set_robust_list, &list, sizeof list);

    for (u32 seen; !stopping_; syscall(SYS_futex, &watched_, FUTEX_WAIT, seen, &kMaxWait)) {
      if ((seen = load(&watched_)) & FUTEX_OWNER_DIED) {
        on_death();
        break;
      }
    }
    syscall(SYS_set_robust_list, nullptr, sizeof list);
  }

  u32& watched_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace pyshmem::core
