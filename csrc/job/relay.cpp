#include "relay.h"

#include <sys/socket.h>

#include <cstring>

namespace pyshmem::core {

Relay::Relay(Health& health, const std::map<int, int>& sockets) : health_(health) {
  for (const auto& [pe, socket] : sockets) lines_.push_back({pe, socket});
}

void Relay::watch(std::vector<pollfd>& watched) const {
  for (const Line& line : lines_) watched.push_back({line.socket, POLLIN, 0});
}

void Relay::listen(std::span<pollfd> watched) {
  for (size_t i = 0; i < lines_.size(); ++i) {
    const std::optional<int> error = watched[i].revents ? receive(lines_[i]) : std::nullopt;
    if (!error) continue;
    watched[i].fd = -1;
    shutdown(lines_[i].socket, SHUT_WR);
    const int pe = lines_[i].pe;
    if (health_.standing(pe) == Standing::Drained) continue;
    const bool gone = !*error || *error == ECONNRESET || *error == EPIPE;
    health_.fail(ErrorKind::Peer,
                 gone ? text("PE ", pe, " died") : text("the host of PE ", pe, " has stopped answering"));
  }
}

// Once the line has ended, returns the error, or 0 if it was hung up.
std::optional<int> Relay::receive(Line& line) {
  for (;;) {
    char* rest = reinterpret_cast<char*>(&line.heard) + line.received;
    const ssize_t bytes = recv(line.socket, rest, sizeof line.heard - line.received, MSG_DONTWAIT);
    if (bytes < 0 && (errno == EAGAIN || errno == EINTR)) return {};
    if (bytes <= 0) return bytes ? errno : 0;
    if ((line.received += bytes) < sizeof line.heard) continue;
    line.received = 0;
    if (line.heard.failed) health_.adopt(line.heard.failure);
    for (int pe = 0; pe < health_.pes(); ++pe) {
      if (!health_.on_this_host(pe) && line.heard.standings[pe] > health_.standing(pe)) {
        health_.set_standing(pe, line.heard.standings[pe]);
      }
    }
  }
}

void Relay::tell() {
  if (lines_.empty()) return;
  Bulletin news{};
  for (int pe = 0; pe < health_.pes(); ++pe) news.standings[pe] = health_.standing(pe);
  if (const Failure* failure = health_.failure()) news.failed = true, news.failure = *failure;
  if (!std::memcmp(&news, &told_, sizeof news)) return;
  told_ = news;
  // The sockets have a deadline for sending. A line that takes no more is ended, which `listen` then finds.
  for (const Line& line : lines_) {
    if (send(line.socket, &news, sizeof news, MSG_NOSIGNAL) != sizeof news) shutdown(line.socket, SHUT_WR);
  }
}

void Relay::finish() {
  constexpr u64 kPatienceNs = 1'000'000'000;
  for (const Line& line : lines_) shutdown(line.socket, SHUT_WR);
  const u64 start = clock_ns();
  for (Line& line : lines_) {
    for (pollfd input{line.socket, POLLIN, 0}; !receive(line) && clock_ns() - start < kPatienceNs;)
      poll(&input, 1, 10);
  }
}

}  // namespace pyshmem::core
