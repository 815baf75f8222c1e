// Tagged sends and receives for any number of threads. A thread that waits moves all messages along, and
// while none does, the one in `serve` does.
#pragma once

#include <mutex>
#include <set>

#include "csrc/common/event_fd.h"
#include "protocol.h"

namespace pyshmem::core::messages {

class Messenger {
 public:
  Messenger(Health& health, HostPath& path, const Rings& rings)
      : health_(health), path_(path), protocol_(health, path, rings) {}

  // These two return whether the message has ended. `deadline` is by `clock_ns`, or 0 for none.
  bool post(WaitContext& waiter, const MessageRef& message);
  bool wait(WaitContext& waiter, Message& message, u64 deadline);
  // Makes the job's timeout apply as if a thread were waiting, and `serve` report its end at once.
  void watch(WaitContext& waiter, const MessageRef& message);

  // Works in the background until messages have ended that no caller has learned of, and returns their
  // numbers. Returns none once it has stopped.
  std::vector<u64> serve();

  void close_group(WaitContext& waiter, u64 group);
  // Ends every message. After that, only `announce_stop` touches the rings.
  void stop(WaitContext& waiter);
  void announce_stop(WaitContext& waiter);

 private:
  using Lock = std::unique_lock<std::mutex>;

  Lock take_lock(WaitContext& waiter);
  template <class F>
  void guarded(WaitContext& waiter, F step);
  void hurry();
  void progress(WaitContext& waiter);
  void try_progress(WaitContext& waiter);
  void stop_locked(WaitContext& waiter);
  template <class Condition>
  void await_move(WaitContext& waiter, const Message& message, u64 since, Condition is_over);
  bool is_overdue(const Message& message, u64 since) const;
  void time_out(WaitContext& waiter, const Message& message);
  bool is_attended();
  bool move_all(WaitContext& waiter);
  std::vector<u64> take_reports(bool is_streaming);
  MessageRef next_watched(bool is_quiet) const;
  void await_watched(const Message& message);
  void sleep(u64 ns);

  Health& health_;
  HostPath& path_;
  const EventFd wakeup_;               // for the thread in `serve`
  std::atomic<int> waiters_ = 0;       // threads in `wait`
  std::atomic<bool> polled_ = false;   // by one of those, since the thread in `serve` last looked
  std::atomic<int> lock_waiters_ = 0;  // Threads that only poll leave the lock to these.
  std::atomic<u64> moves_ = 0;         // It changes whenever frames move or messages end.
  std::atomic<bool> urgent_ = false;   // A watched message has ended, or all have.

  std::mutex mutex_;  // for all that follows. No thread asks for the GIL while it holds this.
  Protocol protocol_;
  std::set<std::pair<u64, MessageRef>> watched_;  // with `watched_at`
  std::vector<MessageRef> unreported_;
  bool posted_ = false;  // since the thread in `serve` last looked
  bool asleep_ = false;  // That thread has stopped polling.
  bool stopped_ = false;
};

}  // namespace pyshmem::core::messages
