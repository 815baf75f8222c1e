// This PE's two ordered streams of frames with one peer, through a ring of fixed size in each one's heap.
// No call waits for the peer's program.
#pragma once

#include <array>

#include "csrc/rma/host/host_path.h"
#include "message.h"

namespace pyshmem::core::messages {

struct Frame {
  enum class Kind : u8 { Whole, Offer, Accept, Part };

  Kind kind;
  u32 bytes;   // of the payload
  u64 number;  // of the send
  Envelope envelope;
};

// Every PE has a ring for each PE to write to.
struct Rings {
  // The symmetric memory that they need. It must be zeroed.
  static u64 bytes_for(int pes);

  Rings(char* memory, int pes);

  char* const base;
  const u64 bytes_each;
  const u32 max_payload;  // of a frame
};

class Channel {
 public:
  Channel(HostPath& path, const Rings& rings, int me, int peer);

  bool has_room(u32 bytes);
  // Returns a ticket. The payload, and any earlier parts, must not change until `has_sent` says so of that.
  u64 send(WaitContext& waiter, const Frame& frame, const char* payload);
  bool has_sent(WaitContext& waiter, u64 ticket);
  bool has_sent_all(WaitContext& waiter) { return has_sent(waiter, last_ticket_); }

  // The next frame, or null. It and its payload stay valid until `release`.
  const Frame* peek() const;
  const char* payload() const;
  void release();
  // Tells the peer of the released frames, once they are enough to be worth a write.
  void return_credit(WaitContext& waiter);

  // Of a PE's channel with itself.
  bool is_empty() const { return received_.frames == sent_.frames; }

  // Whether the peer has closed it. Its last frames may still be in the ring.
  bool is_closed() const { return load(&incoming_->closed); }
  // A quiet then covers all that was sent. With `closing`, the peer also learns that no more will come.
  void flush(WaitContext& waiter, bool closing);

 private:
  static constexpr u32 kSlots = 32, kShortBytes = 40;

  // All but its flag is one inline write.
  struct alignas(128) Slot {
    u64 flag;  // 1 + the index of its latest frame
    struct Contents {
      Frame frame;
      u64 released;  // as in `RingHead`, so that traffic in both directions needs no other credit
      char short_payload[kShortBytes];
    } contents;
  };
  static_assert(sizeof(Slot::Contents) <= kInlineLimit);

  // The longer payloads follow it, and never wrap round.
  struct RingHead {
    u64 released;  // how many frames its writer has taken from its own ring
    u64 closed;
    Slot slots[kSlots];

    char* payloads() { return reinterpret_cast<char*>(this + 1); }
  };

  // A place in a stream. Both ends derive it from the frames' sizes.
  struct Position {
    u64 frames = 0, bytes = 0;
  };

  // Where a payload starts in the stream, if the previous one ended at `end`.
  u64 place(u64 end, u32 bytes) const;
  Position after(Position position, u32 bytes) const;
  void note_released(u64 frames);

  HostPath& path_;
  const int peer_;
  const u64 capacity_;  // for payloads
  RingHead *const outgoing_, *const incoming_;

  Position sent_, freed_;
  std::array<u64, kSlots> ends_{};  // `sent_.bytes` after each frame that has not been freed
  Position received_, credited_;
  Ring* queue_ = nullptr;  // which the tickets index
  u64 last_ticket_ = 0;
};

}  // namespace pyshmem::core::messages
