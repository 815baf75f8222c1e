// Matches this PE's messages, and turns them into frames. One thread at a time uses it.
//
// A short message goes at once, in one frame, and waits at its receiver if it is early. A longer one is
// offered, and follows in parts when a receive has accepted it. So a frame can always be taken from its ring,
// and no message holds up another for long.
#pragma once

#include <deque>
#include <unordered_map>
#include <unordered_set>

#include "channel.h"
#include "unmatched.h"

namespace pyshmem::core::messages {

class Protocol {
 public:
  Protocol(Health& health, HostPath& path, const Rings& rings)
      : health_(health), path_(path), rings_(rings), peers_(health.pes()) {}

  void post(WaitContext& waiter, const MessageRef& message);
  // Moves the frames that can move now. Returns whether there were any, or a message has ended.
  bool progress(WaitContext& waiter);

  bool is_idle() const { return open_.empty(); }
  // Whether a transfer is under way, so that more frames are sure to move soon.
  bool is_streaming() const;

  // Cancels the group's receives that have no message yet. Its sends go on, since a peer may want them.
  void close_group(u64 group);
  // Ends every message, once the transport has let go of its memory. No more may be posted.
  void stop(WaitContext& waiter);
  // Tells every PE that no more frames will come from this one.
  void announce_stop(WaitContext& waiter);

  // The messages that have ended, in that order, for the caller to remove.
  std::vector<MessageRef> ended;

 private:
  struct Outgoing {
    Frame::Kind kind;
    MessageRef message;
  };

  struct Leaving {
    u64 ticket;
    MessageRef send;
  };

  struct Peer {
    Channel channel;
    const int pe;
    u64 open = 0;            // how many open messages it may be the peer of
    bool active = false;     // It is in `active_`.
    bool exhausted = false;  // It has left, and nothing more can move.
    std::deque<Outgoing> outbox{};
    std::deque<Leaving> leaving{};  // sends whose last frame the transport is reading
    std::unordered_map<u64, MessageRef> offered{}, accepted{};  // by the send's number
  };

  struct Early {
    int pe;
    Frame frame;
    std::vector<char> payload;
  };

  Peer& peer(int pe);
  bool has_left(const Peer& peer) const;
  bool exchange(WaitContext& waiter, Peer& peer);
  bool send_frames(WaitContext& waiter, Peer& peer);
  template <class Condition>
  bool take_frames(Peer& peer, Condition is_enough);
  void line_up(WaitContext& waiter, const Message& receive);
  void take(Peer& peer, const Frame& frame, const char* payload);
  void match(const MessageRef& receive, int pe, const Frame& frame, const char* payload);
  bool end_deserted();
  void end(MessageRef message, Status status);

  Health& health_;
  HostPath& path_;
  const Rings rings_;
  std::vector<std::unique_ptr<Peer>> peers_;  // by PE, from their first use on
  std::vector<Peer*> active_;                 // Only these are polled.
  std::unordered_set<MessageRef> open_;
  Unmatched<MessageRef> posted_;
  Unmatched<Early> early_;
  std::unordered_set<u64> closed_groups_;
};

}  // namespace pyshmem::core::messages
