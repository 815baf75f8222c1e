#include "channel.h"

#include <algorithm>

namespace pyshmem::core::messages {
namespace {

// The rings from all PEs share this much, unless that would make them too small.
constexpr u64 kTotalBytes = 16 << 20, kMinRingBytes = 16 << 10, kMaxRingBytes = 2 << 20;
constexpr u64 kAlignment = 128;

constexpr u64 aligned(u64 bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

u64 ring_bytes(int pes) {
  return std::clamp(kTotalBytes / pes / kMinRingBytes * kMinRingBytes, kMinRingBytes, kMaxRingBytes);
}

}  // namespace

u64 Rings::bytes_for(int pes) { return pes * ring_bytes(pes); }

Rings::Rings(char* memory, int pes) : base(memory), bytes_each(ring_bytes(pes)), max_payload(bytes_each / 4) {
  // No slot may span two chunks of the heap.
  if (reinterpret_cast<u64>(memory) % kAlignment)
    throw_error(ErrorKind::Value, "the rings must be aligned to ", kAlignment, " bytes");
}

Channel::Channel(HostPath& path, const Rings& rings, int me, int peer)
    : path_(path),
      peer_(peer),
      capacity_(rings.bytes_each - sizeof(RingHead)),
      outgoing_(reinterpret_cast<RingHead*>(rings.base + me * rings.bytes_each)),
      incoming_(reinterpret_cast<RingHead*>(rings.base + peer * rings.bytes_each)) {
  // A payload may skip nearly its own size. Beside the credit that a reader holds back, it must still fit.
  static_assert(kMinRingBytes / 2 <= (kMinRingBytes - sizeof(RingHead)) * 3 / 4);
}

u64 Channel::place(u64 end, u32 bytes) const {
  const u64 left = capacity_ - end % capacity_;
  return bytes <= left ? end : end + left;
}

Channel::Position Channel::after(Position position, u32 bytes) const {
  return {position.frames + 1,
          bytes <= kShortBytes ? position.bytes : place(position.bytes, bytes) + aligned(bytes)};
}

bool Channel::has_room(u32 bytes) {
  note_released(load(&incoming_->released));
  const Position next = after(sent_, bytes);
  return next.frames - freed_.frames <= kSlots && next.bytes - freed_.bytes <= capacity_;
}

void Channel::note_released(u64 frames) {
  if (frames > freed_.frames) freed_ = {frames, ends_[(frames - 1) % kSlots]};
}

u64 Channel::send(WaitContext& waiter, const Frame& frame, const char* payload) {
  Slot::Contents contents{frame, received_.frames, {}};
  u64 bytes = offsetof(Slot::Contents, short_payload), ticket = 0;
  if (frame.bytes <= kShortBytes) {
    std::copy_n(payload, frame.bytes, contents.short_payload);
    bytes += frame.bytes;
  } else {
    char* const target = outgoing_->payloads() + place(sent_.bytes, frame.bytes) % capacity_;
    path_.put(waiter, target, payload, frame.bytes, peer_, kDefer);
    if (!path_.direct(peer_) && frame.bytes > kInlineLimit) {
      queue_ = path_.endpoint(waiter, peer_)->ring();
      ticket = last_ticket_ = load(&queue_->reserved);  // The flag's CQE will pass it.
    }
  }
  Slot& slot = outgoing_->slots[sent_.frames % kSlots];
  const Position next = after(sent_, frame.bytes);
  ends_[sent_.frames % kSlots] = next.bytes;
  sent_ = next, credited_ = received_;
  path_.put_with_flag(waiter, &slot.contents, &contents, bytes, &slot.flag, sent_.frames, peer_,
                      ticket ? kSignal : 0u);
  return frame.kind == Frame::Kind::Part ? last_ticket_ : ticket;
}

bool Channel::has_sent(WaitContext& waiter, u64 ticket) {
  return !ticket || queue_->poll(&waiter, ticket) == Ring::Polled::Reached;
}

const Frame* Channel::peek() const {
  const Slot& slot = incoming_->slots[received_.frames % kSlots];
  return load(&slot.flag) == received_.frames + 1 ? &slot.contents.frame : nullptr;
}

const char* Channel::payload() const {
  const Slot::Contents& contents = incoming_->slots[received_.frames % kSlots].contents;
  if (contents.frame.bytes <= kShortBytes) return contents.short_payload;
  return incoming_->payloads() + place(received_.bytes, contents.frame.bytes) % capacity_;
}

void Channel::release() {
  const Slot::Contents& contents = incoming_->slots[received_.frames % kSlots].contents;
  note_released(contents.released);
  received_ = after(received_, contents.frame.bytes);
}

void Channel::return_credit(WaitContext& waiter) {
  if (received_.frames - credited_.frames < kSlots / 2 && received_.bytes - credited_.bytes < capacity_ / 4)
    return;
  credited_ = received_;
  u64* const word = &outgoing_->released;
  path_.put_with_flag(waiter, word, word, 0, word, received_.frames, peer_);
}

// Frames are not acknowledged, but this addition is, and it stays behind them.
void Channel::flush(WaitContext& waiter, bool closing) {
  path_.signal(waiter, &outgoing_->closed, Signal::Add, closing, peer_, kSignalIfIdle);
}

}  // namespace pyshmem::core::messages
