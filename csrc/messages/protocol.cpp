#include "protocol.h"

#include <algorithm>

namespace pyshmem::core::messages {
namespace {

using Kind = Frame::Kind;

// A peer that sends or receives without pause must not keep a thread from the others.
constexpr int kFramesPerTurn = 32;
// This bounds the copy of a message that arrives before its receive.
constexpr u32 kMaxWholeBytes = 256 << 10;
// Short parts let the two PEs' copies overlap. On a network, each part costs packets, so they are long there.
constexpr u32 kDirectPartBytes = 64 << 10;

MessageRef take_from(std::unordered_map<u64, MessageRef>& messages, u64 number) {
  MessageRef message = std::move(messages.at(number));
  messages.erase(number);
  return message;
}

}  // namespace

Protocol::Peer& Protocol::peer(int pe) {
  if (!peers_[pe]) peers_[pe].reset(new Peer{{path_, rings_, health_.me(), pe}, pe});
  return *peers_[pe];
}

void Protocol::post(WaitContext& waiter, const MessageRef& message) {
  for (const int pe : message->peers) {
    Peer& each = peer(pe);
    ++each.open;
    if (!std::exchange(each.active, true)) active_.push_back(&each);
  }
  open_.insert(message);
  if (message->is_send) {
    const bool fits = message->envelope.size <= std::min(rings_.max_payload, kMaxWholeBytes);
    return peer(message->peers[0]).outbox.push_back({fits ? Kind::Whole : Kind::Offer, message});
  }
  const int source = message->peers.size() == 1 ? message->peers[0] : kAnySource;
  if (source == kAnySource) line_up(waiter, *message);
  if (const std::optional<Early> early = early_.take(message->envelope.key, source))
    return match(message, early->pe, early->frame, early->payload.data());
  posted_.add(message->envelope.key, source, message);
}

// Rings do not say whose message came first, and the PEs that are polled first could starve the others. So
// each PE's next message for the receive joins the early ones, which are matched in order.
void Protocol::line_up(WaitContext& waiter, const Message& receive) {
  for (const int pe : receive.peers) {
    Peer& each = peer(pe);
    if (take_frames(each, [&] { return early_.has(receive.envelope.key, pe); }))
      each.channel.return_credit(waiter);
  }
}

bool Protocol::progress(WaitContext& waiter) {
  bool moved = false, any_exhausted = false;
  for (Peer* peer : active_) {
    if (!peer->open) continue;
    const bool left = has_left(*peer);  // What a PE has sent arrives before it leaves.
    const bool exchanged = exchange(waiter, *peer);
    peer->exhausted = left && !exchanged && peer->leaving.empty() && peer->channel.has_sent_all(waiter);
    moved |= exchanged, any_exhausted |= peer->exhausted;
  }
  if (any_exhausted) moved |= end_deserted();
  std::erase_if(active_, [](Peer* peer) { return !(peer->active = peer->open); });
  return moved;
}

bool Protocol::is_streaming() const {
  return std::ranges::any_of(active_, [](const Peer* peer) {
    return !peer->outbox.empty() || !peer->leaving.empty() || !peer->accepted.empty();
  });
}

bool Protocol::has_left(const Peer& peer) const {
  return peer.pe != health_.me() &&
         (peer.channel.is_closed() || health_.pe_state(peer.pe) >= PeState::Leaving);
}

// A frame that no message may need stays in its ring, which spares it a copy.
bool Protocol::exchange(WaitContext& waiter, Peer& peer) {
  const bool sent = send_frames(waiter, peer);
  // It stops at a complete receive, or a slow receiver would copy ever more of a fast sender's messages.
  const size_t ended_before = ended.size();
  if (!peer.open || !take_frames(peer, [&] { return ended.size() != ended_before; })) return sent;
  send_frames(waiter, peer);
  peer.channel.return_credit(waiter);
  return true;
}

bool Protocol::send_frames(WaitContext& waiter, Peer& peer) {
  int frames = 0;
  for (; !peer.outbox.empty() && frames < kFramesPerTurn; ++frames) {
    const auto [kind, message] = peer.outbox.front();
    const bool has_payload = kind == Kind::Whole || kind == Kind::Part;
    const u64 left = has_payload ? message->envelope.size - message->moved : 0;
    const u32 most = kind == Kind::Part && path_.direct(peer.pe) ? kDirectPartBytes : rings_.max_payload;
    const u32 bytes = std::min<u64>({left, most, rings_.max_payload});
    if (!peer.channel.has_room(bytes)) break;
    const u64 number = kind == Kind::Accept ? message->sent_number : message->number;
    const u64 ticket =
        peer.channel.send(waiter, {kind, bytes, number, message->envelope}, message->data + message->moved);
    message->moved += bytes;
    if (kind == Kind::Part) message->moved_at = health_.clock();
    if (bytes < left) continue;
    peer.outbox.pop_front();
    if (kind == Kind::Offer) peer.offered.emplace(number, message);
    if (has_payload) ticket ? peer.leaving.push_back({ticket, message}) : end(message, Status::Complete);
  }
  for (; !peer.leaving.empty() && peer.channel.has_sent(waiter, peer.leaving.front().ticket); ++frames) {
    end(peer.leaving.front().send, Status::Complete);
    peer.leaving.pop_front();
  }
  return frames;
}

template <class Condition>
bool Protocol::take_frames(Peer& peer, Condition is_enough) {
  int frames = 0;
  for (; frames < kFramesPerTurn; ++frames) {
    const Frame* frame = peer.channel.peek();
    if (!frame || is_enough()) break;
    take(peer, *frame, peer.channel.payload());
    peer.channel.release();
  }
  return frames;
}

void Protocol::take(Peer& peer, const Frame& frame, const char* payload) {
  if (frame.kind == Kind::Accept)
    return peer.outbox.push_back({Kind::Part, take_from(peer.offered, frame.number)});
  if (frame.kind == Kind::Part) {
    Message& receive = *peer.accepted.at(frame.number);
    copy_bytes(receive.data + receive.moved, payload, frame.bytes);
    receive.moved_at = health_.clock();
    if ((receive.moved += frame.bytes) == receive.envelope.size)
      end(take_from(peer.accepted, frame.number), Status::Complete);
    return;
  }
  if (closed_groups_.contains(frame.envelope.group())) return;
  while (const std::optional<MessageRef> receive = posted_.take(frame.envelope.key, peer.pe)) {
    if ((*receive)->is_open()) return match(*receive, peer.pe, frame, payload);
  }
  early_.add(frame.envelope.key, peer.pe, {peer.pe, frame, {payload, payload + frame.bytes}});
}

void Protocol::match(const MessageRef& receive, int pe, const Frame& frame, const char* payload) {
  for (const int candidate : receive->peers) peer(candidate).open -= candidate != pe;
  receive->peers.assign(1, pe);
  receive->sent_number = frame.number, receive->sent = frame.envelope;
  if (frame.envelope != receive->envelope) return end(receive, Status::Mismatched);
  if (frame.kind == Kind::Whole) {
    if (frame.bytes) copy_bytes(receive->data, payload, frame.bytes);
    return end(receive, Status::Complete);
  }
  peer(pe).accepted.emplace(frame.number, receive);
  peer(pe).outbox.push_front({Kind::Accept, receive});  // ahead of this PE's own parts
}

// A receive from any source waits for as long as one other PE could still send, or this one has sent.
bool Protocol::end_deserted() {
  const auto is_gone = [&](int pe) {
    const Peer& each = peer(pe);
    return pe == health_.me() ? each.outbox.empty() && each.channel.is_empty() : each.exhausted;
  };
  std::vector<MessageRef> deserted;
  for (const MessageRef& message : open_) {
    const bool is_own = message->peers.size() == 1 && message->peers[0] == health_.me();
    if (!is_own && std::ranges::all_of(message->peers, is_gone)) deserted.push_back(message);
  }
  for (Peer* peer : active_) {
    if (peer->exhausted) peer->outbox.clear(), peer->offered.clear(), peer->accepted.clear();
  }
  for (const MessageRef& message : deserted) end(message, Status::Deserted);
  return !deserted.empty();
}

void Protocol::end(MessageRef message, Status status) {
  for (const int pe : message->peers) --peer(pe).open;
  open_.erase(message);
  message->status = status;
  ended.push_back(std::move(message));
}

void Protocol::close_group(u64 group) {
  closed_groups_.insert(group);
  early_.take_group(group);
  for (const MessageRef& receive : posted_.take_group(group)) {
    if (receive->is_open()) end(receive, Status::Cancelled);
  }
}

void Protocol::stop(WaitContext& waiter) {
  bool posted = false;
  for (const auto& peer : peers_) {
    if (!peer || path_.direct(peer->pe)) continue;
    posted = true;
    try {
      if (!health_.stopped()) peer->channel.flush(waiter, false);
    } catch (const Error&) {
      // The job has failed meanwhile, which the next call reports.
    }
  }
  if (posted) path_.release_operands(waiter);
  while (!open_.empty()) end(*open_.begin(), health_.failed() ? Status::Failed : Status::Cancelled);
  active_.clear(), posted_.clear(), early_.clear();
  std::ranges::fill(peers_, nullptr);
}

void Protocol::announce_stop(WaitContext& waiter) {
  health_.check();
  for (int pe = 0; pe < health_.pes(); ++pe) Channel(path_, rings_, health_.me(), pe).flush(waiter, true);
  path_.quiet(waiter);
}

}  // namespace pyshmem::core::messages
