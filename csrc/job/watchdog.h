// A thread that notices what no waiting call can: a dead peer, a kernel's trouble, a stream stuck at a gate.
#pragma once

#include <thread>

#include "alarm.h"
#include "relay.h"

namespace pyshmem::core {

// By PE. Each hangs up when that PE ends, and stays open until the watchdog has stopped.
struct Sockets {
  std::map<int, int> neighbours, hosts;
};

class Watchdog {
 public:
  Watchdog(Health& health, const Sockets& sockets);
  ~Watchdog() { stop(); }

  // From now on other hosts are waiting for this one's news.
  void hurry();
  void stop();

 private:
  void run();
  void watch_gate();

  Health& health_;
  const std::map<int, int> neighbours_;
  Relay relay_;
  const Alarm alarm_;
  std::atomic<bool> hurrying_ = false, stopping_ = false;
  u64 closed_at_ = 0;
  std::thread thread_;
};

}  // namespace pyshmem::core
