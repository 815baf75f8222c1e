// A thread that notices what no waiting call can: a dead peer, a fatal signal, a kernel's error, a stream
// stuck at a gate, a job that waits for a PE that has left. It ends a process that keeps running after its
// job has ended.
#pragma once

#include <span>
#include <thread>

#include "csrc/common/event_fd.h"
#include "deadlines.h"
#include "peer_monitor.h"
#include "relay.h"

namespace pyshmem::core {

// Sockets by PE. Each hangs up when that PE ends, and stays open until the watchdog has stopped.
struct Sockets {
  std::map<int, int> neighbours, hosts;
};

class Watchdog {
 public:
  Watchdog(Health& health, const Sockets& sockets, bool flexible_deadlines);
  ~Watchdog() { stop(); }

  void wake() { wakeup_.notify(); }
  // Shortens the tick, because other hosts are now waiting for this one's state.
  void poll_faster();
  void stop();

  // Whether a test runner drives this process. A deadlock then fails the job, but ends no process.
  static inline std::atomic<bool> runs_tests = false;
  // A PE is paused while it waits, outside the job, for the others to finish a test.
  void set_paused(bool paused) { paused_at_ = paused ? health_.clock() : 0; }

 private:
  void run();
  void check_neighbours(std::span<const pollfd> fds);
  void check_gate(u64 now);
  void check_kernels(u64 now);
  void check_stalls();
  void act_on_failure();
  void report_fatal_signal(int signal);

  Health& health_;
  std::map<int, int> neighbours_;  // those that have not hung up
  Relay relay_;
  Deadlines deadlines_;
  const EventFd wakeup_;
  std::atomic<bool> polling_fast_ = false, stopping_ = false;
  u64 closed_at_ = 0, stalls_ = 0, stalls_changed_at_ = 0;
  std::optional<PeerMonitor> peer_monitor_;
  std::atomic<u64> paused_at_ = 0;
  std::thread thread_;
};

}  // namespace pyshmem::core
