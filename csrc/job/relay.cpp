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
    if (!watched[i].revents || receive(lines_[i])) continue;
    watched[i].fd = -1;
    const int pe = lines_[i].pe;
    if (health_.standing(pe) != Standing::Drained) health_.fail(ErrorKind::Peer, text("PE ", pe, " died"));
  }
}

// False once the other end has hung up.
bool Relay::receive(Line& line) {
  for (;;) {
    char* rest = reinterpret_cast<char*>(&line.heard) + line.received;
    const ssize_t bytes = recv(line.socket, rest, sizeof line.heard - line.received, MSG_DONTWAIT);
    if (bytes <= 0) return bytes < 0 && (errno == EAGAIN || errno == EINTR);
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

}  // namespace pyshmem::core
