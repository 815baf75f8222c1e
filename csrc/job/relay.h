// Between hosts, what shared memory tells the PEs of one: that the job has failed, and who is leaving it.
// It runs over sockets of its own, because the transport may be what has failed.
#pragma once

#include <poll.h>

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "health.h"

namespace pyshmem::core {

class Relay {
 public:
  // `sockets` lead, by PE, to other hosts' first PEs: from PE 0 to all, and from each of those to PE 0.
  Relay(Health& health, const std::map<int, int>& sockets);

  void watch(std::vector<pollfd>& watched) const;
  // Takes the entries that `watch` added, after a poll.
  void listen(std::span<pollfd> watched);
  // Passes on whatever this host has learnt since the last time.
  void tell();
  // Closing a socket that has unread input would discard what is still on its way out.
  void finish();

 private:
  struct Bulletin {
    Standing standings[kMaxPes];
    u32 failed;
    Failure failure;
  };

  struct Line {
    int pe, socket;
    Bulletin heard{};
    size_t received = 0;  // bytes of it
  };

  std::optional<int> receive(Line& line);

  Health& health_;
  std::vector<Line> lines_;
  Bulletin told_{};
};

}  // namespace pyshmem::core
