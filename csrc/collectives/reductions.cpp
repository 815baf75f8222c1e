#include "reductions.h"

#include "round.h"

namespace pyshmem::core {
namespace {

// Up to this much of the others' data, one round in which everybody folds everything beats two.
constexpr u64 kOneRoundBytes = 16 << 10;
// A block is copied to the other targets while it is still in the first-level cache.
constexpr u64 kCachedBytes = 8 << 10;

// A member's part of `total` bytes, on cache-line bounds, which every element size divides.
struct Slice {
  Slice(u64 total, int member, int members) {
    const u64 each = ((total + members - 1) / members + 63) / 64 * 64;
    begin = std::min(total, member * each);
    bytes = std::min(each, total - begin);
  }

  u64 begin, bytes;
};

class Reduction {
 public:
  Reduction(Circle& circle, Call& call, const Signature& signature, const Operands& operands, Folder folder)
      : circle_(circle),
        call_(call),
        signature_(signature),
        operands_(operands),
        folder_(folder),
        rank_(circle.rank()),
        size_(circle.size()) {}

  void with_flags() {
    circle_.agree(call_, signature_, 0, operands_.source, operands_.bytes);
    fold(operands_.target, operands_.bytes,
         [&](int member) { return circle_.brought(member, operands_.bytes); });
  }

  // Every member gets all that it needs of every source: all of it, or with `scatter`, its own piece.
  void in_rounds(bool scatter) {
    const u64 slot = Round::slot_bytes(circle_), apart = scatter ? operands_.bytes : 0;
    u64 done = 0;
    do {
      const u64 bytes = std::min(slot, operands_.bytes - done);
      const char* source = operands_.source + done;
      Round round(circle_, call_);
      if (scatter) round.for_others([&](int to) { round.send(to, source + to * apart, bytes); });
      if (!scatter) round.send_to_all(source, bytes);
      round.meet(signature_);
      fold(operands_.target + done, bytes,
           [&](int from) { return from == rank_ ? source + from * apart : round.received(from, !scatter); });
      done += bytes;
    } while (done < operands_.bytes);
  }

  // Each member folds its slice straight from all the sources, into all the targets.
  void in_place(const Offers& offers) {
    const Slice mine(operands_.bytes, rank_, size_);
    // Streaming saves reading the targets first, which in place has happened anyway.
    const bool streams = operands_.bytes >= kStreamingBytes && operands_.target != operands_.source;
    alignas(64) char block[kCachedBytes];
    for (u64 at = mine.begin, end = at + mine.bytes; at < end; at += kCachedBytes) {
      const u64 bytes = std::min(kCachedBytes, end - at);
      char* result = streams ? block : operands_.target + at;
      fold(result, bytes, [&](int from) { return offers.source(from) + at; });
      for (int to = 0; to < size_; ++to)
        (streams ? stream_bytes : copy_unless_same)(offers.target(to) + at, result, bytes);
    }
    if (streams) end_streaming();
    circle_.agree(call_, signature_);
  }

  void scatter_in_place(const Offers& offers) {
    fold(operands_.target, operands_.bytes,
         [&](int from) { return offers.source(from) + rank_ * operands_.bytes; });
    circle_.agree(call_, signature_);
  }

  // A reduce-scatter, then an all-gather, of as much at a time as the slots hold.
  void in_two_phases() {
    for_chunks(size_ * Round::slot_bytes(circle_), [&](char* target, const char* source, auto slice) {
      const Slice mine = slice(rank_);
      Round scatter(circle_, call_);
      scatter.for_others([&](int to) { scatter.send(to, source + slice(to).begin, slice(to).bytes); });
      scatter.meet(signature_);
      fold(target + mine.begin, mine.bytes,
           [&](int from) { return from == rank_ ? source + mine.begin : scatter.received(from, false); });

      Round gather(circle_, call_);
      gather.send_to_all(target + mine.begin, mine.bytes);
      gather.meet(signature_);
      gather.for_others([&](int from) {
        copy_bytes(target + slice(from).begin, gather.received(from, true), slice(from).bytes);
      });
    });
  }

  // The same two phases round a ring, so that each link of a network carries one stream.
  void round_the_ring() {
    const u64 slot = kBankBytes / (2 * size_) / 64 * 64;
    const int right = (rank_ + 1) % size_, left = (rank_ + size_ - 1) % size_;
    circle_.agree(call_, signature_);
    for_chunks(size_ * slot, [&](char* target, const char* source, auto slice) {
      char* inbox = circle_.next_bank();
      Slice piece = slice(rank_);
      const char* held = source + piece.begin;
      for (int step = 0; step < 2 * (size_ - 1); ++step, inbox += slot) {
        circle_.pass(call_, inbox, held, piece.bytes, right, step);
        circle_.await_pass(call_, step, left);
        piece = slice((left + 2 * size_ - step) % size_);
        const char* inputs[] = {inbox, source + piece.begin};
        if (step < size_ - 1) folder_.fold(inbox, inputs, 2, piece.bytes);
        if (step >= size_ - 2) copy_bytes(target + piece.begin, inbox, piece.bytes);
        held = inbox;
      }
    });
  }

 private:
  template <class Input>
  void fold(char* out, u64 bytes, Input input) {
    const char* inputs[kMaxPes];
    for (int member = 0; member < size_; ++member) inputs[member] = input(member);
    folder_.fold(out, inputs, size_, bytes);
  }

  template <class F>
  void for_chunks(u64 most, F f) {
    for (u64 done = 0; done < operands_.bytes; done += most) {
      const u64 bytes = std::min(most, operands_.bytes - done);
      f(operands_.target + done, operands_.source + done,
        [&](int member) { return Slice(bytes, member, size_); });
    }
  }

  Circle& circle_;
  Call& call_;
  const Signature& signature_;
  const Operands& operands_;
  const Folder folder_;
  const int rank_, size_;
};

}  // namespace

void reduce(Circle& circle, Call& call, const Signature& signature, const Operands& operands, Folder folder) {
  Reduction reduction(circle, call, signature, operands, folder);
  if (travels_with_flags(circle, operands.bytes)) return reduction.with_flags();
  if (const Offers offers(circle, call, signature, operands); offers.all_sources() && offers.all_targets())
    return reduction.in_place(offers);
  // Between two PEs, two phases would move just as much.
  if (circle.size() == 2 || operands.bytes * (circle.size() - 1) <= kOneRoundBytes)
    return reduction.in_rounds(false);
  if (!circle.direct() && !folder.widens) return reduction.round_the_ring();
  reduction.in_two_phases();
}

void reduce_scatter(Circle& circle, Call& call, const Signature& signature, const Operands& operands,
                    Folder folder) {
  Reduction reduction(circle, call, signature, operands, folder);
  if (const Offers offers(circle, call, signature, operands); offers.all_sources())
    return reduction.scatter_in_place(offers);
  reduction.in_rounds(true);
}

}  // namespace pyshmem::core
