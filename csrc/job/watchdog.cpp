#include "watchdog.h"

namespace pyshmem::core {
namespace {

constexpr int kTickMs = 100, kHurriedTickMs = 1;

}  // namespace

Watchdog::Watchdog(Health& health, const Sockets& sockets)
    : health_(health),
      neighbours_(sockets.neighbours),
      relay_(health, sockets.hosts),
      thread_(&Watchdog::run, this) {}

void Watchdog::hurry() {
  hurrying_ = true;
  alarm_.ring();
}

void Watchdog::stop() {
  stopping_ = true;
  alarm_.ring();
  if (thread_.joinable()) thread_.join();
}

void Watchdog::run() {
  std::vector<pollfd> watched{{alarm_.fd, POLLIN, 0}};
  for (const auto& [pe, socket] : neighbours_) watched.push_back({socket, POLLRDHUP, 0});
  relay_.watch(watched);

  while (!health_.failed()) {
    relay_.tell();
    poll(watched.data(), watched.size(), hurrying_ ? kHurriedTickMs : kTickMs);
    if (watched.front().revents) alarm_.silence();
    if (stopping_) break;
    auto entry = watched.begin() + 1;
    for (const auto& [pe, socket] : neighbours_) {
      if (entry->revents) {
        entry->fd = -1;
        if (!load(&health_.control(pe).finished)) health_.fail(ErrorKind::Peer, text("PE ", pe, " died"));
      }
      ++entry;
    }
    relay_.listen({entry, watched.end()});
    watch_gate();
  }
  if (health_.failed()) health_.spread();
  relay_.tell();
  relay_.finish();
}

// A stream's wait has no deadline of its own. Marking a closed gate tells one long wait from many.
void Watchdog::watch_gate() {
  constexpr u64 kMarked = kGateClosed + 1;
  u64 gate = kGateClosed;
  if (std::atomic_ref(health_.own().gate).compare_exchange_strong(gate, kMarked)) closed_at_ = clock_ns();
  if (gate != kMarked || !health_.timeout_ns() || clock_ns() - closed_at_ < health_.timeout_ns()) return;
  const std::vector<int> absent =
      health_.neighbours_where([](const Control& other) { return !load(&other.gate); });
  const std::string missing = absent.empty() ? "a PE on another host" : name_pes(absent);
  health_.fail(ErrorKind::Timeout, health_.timeout_text("barrier_all(stream=...)", missing));
}

}  // namespace pyshmem::core
