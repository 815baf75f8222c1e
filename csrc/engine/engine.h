// The thread that serves every ring of this PE that no NIC does. It never takes the GIL.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "executor.h"

namespace pyshmem::core {

class Engine {
 public:
  explicit Engine(Health& health) : health_(health) {}
  ~Engine();

  // The thread starts with the first ring. A kernel's doorbell wakes no thread, so its ring is `polled`.
  void add(Executor& executor, bool polled);
  void remove(Executor& executor);

  // Host threads call this after ringing.
  void wake() {
    if (asleep_.load()) [[unlikely]]
      rouse();
  }

 private:
  struct Served {
    Executor* executor;
    bool polled;
  };

  void run();
  bool sweep(Call& call);
  bool sleep(std::unique_lock<std::mutex>& lock, Call& call, u64 poll_ns);
  void rouse();
  std::unique_lock<std::mutex> visit();

  Health& health_;
  std::mutex mutex_;               // The thread holds it whenever it is awake...
  std::atomic<int> visitors_ = 0;  // ...and stands aside for these.
  std::atomic<bool> asleep_ = false;
  std::mutex sleep_mutex_;
  std::condition_variable woken_;
  bool stopping_ = false;
  std::vector<Served> served_;
  std::thread thread_;
};

}  // namespace pyshmem::core
