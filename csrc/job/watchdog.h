// A thread that notices what no waiting call can: a dead peer, a kernel's trouble, a stream stuck at a gate.
#pragma once

#include <thread>
#include <vector>

#include "health.h"

namespace pyshmem::core {

class Watchdog {
 public:
  // `sockets[pe]` hangs up when that PE ends; -1 for this one. They stay open until `stop`.
  Watchdog(Health& health, const std::vector<int>& sockets);
  ~Watchdog();

  void stop();

 private:
  void run(std::vector<int> sockets);
  void watch_gate();

  Health& health_;
  const int stop_;
  u64 closed_at_ = 0;
  std::thread thread_;
};

}  // namespace pyshmem::core
