#include "watchdog.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cstring>

namespace pyshmem::core {
namespace {

constexpr int kTickMs = 100;

int new_event() {
  const int fd = eventfd(0, EFD_CLOEXEC);
  if (fd < 0) refuse(ErrorKind::Runtime, "eventfd failed: ", std::strerror(errno));
  return fd;
}

}  // namespace

Watchdog::Watchdog(Health& health, const std::vector<int>& sockets)
    : health_(health), stop_(new_event()), thread_(&Watchdog::run, this, sockets) {}

Watchdog::~Watchdog() {
  stop();
  close(stop_);
}

void Watchdog::stop() {
  eventfd_write(stop_, 1);
  if (thread_.joinable()) thread_.join();
}

void Watchdog::run(std::vector<int> sockets) {
  std::vector<pollfd> watched;
  for (int socket : sockets) watched.push_back({socket, POLLRDHUP, 0});
  watched.push_back({stop_, POLLIN, 0});

  while (!health_.failed()) {
    poll(watched.data(), watched.size(), kTickMs);
    if (watched.back().revents) break;
    for (int pe = 0; pe < int(sockets.size()); ++pe) {
      if (!watched[pe].revents) continue;
      watched[pe].fd = -1;
      if (!load(&health_.control(pe).finished)) health_.fail(ErrorKind::Peer, text("PE ", pe, " died"));
    }
    watch_gate();
  }
  if (health_.failed()) health_.spread();
}

// A stream's wait has no deadline of its own. Marking a closed gate tells one long wait from many.
void Watchdog::watch_gate() {
  constexpr u64 kMarked = kGateClosed + 1;
  u64 gate = kGateClosed;
  if (std::atomic_ref(health_.own().gate).compare_exchange_strong(gate, kMarked)) closed_at_ = clock_ns();
  if (gate != kMarked || !health_.timeout_ns() || clock_ns() - closed_at_ < health_.timeout_ns()) return;
  const std::string missing =
      name_pes(health_.pes_where([](const Control& other) { return !load(&other.gate); }));
  health_.fail(ErrorKind::Timeout, health_.timeout_text("barrier_all(stream=...)", missing));
}

}  // namespace pyshmem::core
