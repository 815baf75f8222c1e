#include "reductions.h"

#include <memory>

#include "moves.h"
#include "private_operands.h"
#include "round.h"

namespace pyshmem::core {
namespace {

// A block is copied to the other targets while it is still in the first-level cache.
constexpr u64 kCachedBytes = 8 << 10;
// What one step reads of all the private sources stays in the second-level cache.
constexpr u64 kPrivateStepBytes = 512 << 10;

class Reduction {
 public:
  Reduction(Group& group, WaitContext& waiter, const Signature& signature, Collective kind,
            const Operands& operands, const Reducer& reducer)
      : group_(group),
        waiter_(waiter),
        signature_(signature),
        kind_(kind),
        operands_(operands),
        reducer_(reducer),
        rank_(group.rank()),
        size_(group.size()) {}

  void in_payload() {
    group_.agree(waiter_, signature_, 0, operands_.source, operands_.bytes);
    fold(operands_.target, operands_.bytes,
         [&](int member) { return group_.payload_of(member, operands_.bytes); });
  }

  // Every member gets all that it needs of every source, and folds that itself.
  void in_rounds() {
    const bool scatter = kind_ == Collective::ReduceScatter;
    const u64 slot = Round::slot_bytes(group_), apart = scatter ? operands_.bytes : 0;
    u64 done = 0;
    do {
      const u64 bytes = std::min(slot, operands_.bytes - done);
      const char* source = operands_.source + done;
      Round round(group_, waiter_);
      if (scatter) group_.for_others([&](int to) { round.send(to, source + to * apart, bytes); });
      if (!scatter) round.send_to_all(source, bytes);
      round.barrier(signature_);
      fold(operands_.target + done, bytes,
           [&](int from) { return from == rank_ ? source + from * apart : round.received(from, !scatter); });
      done += bytes;
    } while (done < operands_.bytes);
  }

  // Each member folds its slice straight from all the sources, into all the targets.
  void in_place(const PeerOperands& peers) {
    const Slice mine(operands_.bytes, rank_, size_);
    // Streaming saves reading the targets first, which in place has happened anyway.
    const bool streams = operands_.bytes >= kStreamingBytes && operands_.target != operands_.source;
    alignas(64) char block[kCachedBytes];
    for (u64 at = mine.begin, end = at + mine.bytes; at < end; at += kCachedBytes) {
      const u64 bytes = std::min(kCachedBytes, end - at);
      char* result = streams ? block : operands_.target + at;
      fold(result, bytes, [&](int from) { return peers.source(from) + at; });
      for (int to = 0; to < size_; ++to)
        (streams ? stream_bytes : copy_unless_same)(peers.target(to) + at, result, bytes);
    }
    if (streams) end_streaming();
    group_.agree(waiter_, signature_);
  }

  void scatter_in_place(const PeerOperands& peers) {
    fold(operands_.target, operands_.bytes,
         [&](int from) { return peers.source(from) + rank_ * operands_.bytes; });
    group_.agree(waiter_, signature_);
  }

  // As `in_place`. Writing a result while it is in the cache takes half as long as having the others read it.
  // Returns false if the members cannot read each other's private memory, with nothing written.
  bool in_private_operands() {
    const u64 bytes = operands_.bytes;
    const Slice mine(bytes, rank_, size_);
    PrivateOperands peers(group_, waiter_, signature_, operands_.source, operands_.target,
                          Slice(bytes, 0, size_).bytes);
    if (!fold_private(peers, operands_.target + mine.begin, mine.begin, mine.bytes)) return false;
    if (group_.refuses_private_access) gather_slices(group_, waiter_, signature_, operands_.target, bytes);
    return true;
  }

  bool scatter_from_private_sources() {
    const u64 bytes = operands_.bytes;
    PrivateOperands peers(group_, waiter_, signature_, operands_.source, operands_.target, bytes);
    return fold_private(peers, operands_.target, rank_ * bytes, bytes);
  }

  // A reduce-scatter, then an all-gather, of as much at a time as the slots hold.
  void in_two_phases() {
    for_chunks(size_ * Round::slot_bytes(group_), [&](char* target, const char* source, u64 bytes) {
      const auto slice = [&](int member) { return Slice(bytes, member, size_); };
      const Slice mine = slice(rank_);
      Round round(group_, waiter_);
      group_.for_others([&](int to) { round.send(to, source + slice(to).begin, slice(to).bytes); });
      round.barrier(signature_);
      fold(target + mine.begin, mine.bytes,
           [&](int from) { return from == rank_ ? source + mine.begin : round.received(from, false); });
      gather_slices(group_, waiter_, signature_, target, bytes);
    });
  }

  // The same two phases round a ring, so that each PE needs few connections. The ring is not the order of
  // tree.h, so this is for integers alone.
  void by_ring() {
    const u64 slot = group_.bank_bytes() / (2 * size_) / 64 * 64;
    const int right = (rank_ + 1) % size_, left = (rank_ + size_ - 1) % size_;
    group_.agree(waiter_, signature_);
    for_chunks(size_ * slot, [&](char* target, const char* source, u64 bytes) {
      char* inbox = group_.next_bank();
      Slice piece(bytes, rank_, size_);
      const char* held = source + piece.begin;
      for (int step = 0; step < 2 * (size_ - 1); ++step, inbox += slot) {
        group_.send_step(waiter_, inbox, held, piece.bytes, right, step);
        group_.await_step(waiter_, step, left);
        piece = Slice(bytes, (left + 2 * size_ - step) % size_, size_);
        const FoldInput inputs[] = {{inbox, 0}, {source + piece.begin, 1}};
        if (step < size_ - 1) reducer_.fold(inbox, inputs, piece.bytes);
        if (step >= size_ - 2) copy_bytes(target + piece.begin, inbox, piece.bytes);
        held = inbox;
      }
    });
  }

 private:
  template <class DataOf>
  void fold(char* out, u64 bytes, DataOf data_of) {
    reducer_.fold(out, RankInputs(contributors(kind_, rank_, size_), data_of), bytes);
  }

  // Folds `bytes` from `offset` on of every member's source. A reduce also writes them to the others'
  // targets.
  bool fold_private(PrivateOperands& peers, char* out, u64 offset, u64 bytes) {
    if (!peers.open() || !peers.probe()) return false;
    const u64 step = kPrivateStepBytes / size_ / 64 * 64;
    const auto copies = std::make_unique_for_overwrite<char[]>(size_ * step);
    for (u64 done = 0; done < bytes; done += step) {
      const u64 at = offset + done, now = std::min(step, bytes - done);
      group_.for_others([&](int from) { peers.read(&copies[from * step], from, at, now); });
      fold(out + done, now,
           [&](int from) { return from == rank_ ? operands_.source + at : &copies[from * step]; });
      if (kind_ == Collective::Reduce)
        group_.for_others([&](int to) { peers.write(to, at, out + done, now); });
    }
    if (peers.finish()) return true;
    waiter_.health.fail(ErrorKind::Transport,
                        text("Linux let the PEs read only part of each other's operands in ", waiter_.name));
    waiter_.health.raise();
  }

  template <class F>
  void for_chunks(u64 at_most, F f) {
    for (u64 done = 0; done < operands_.bytes; done += at_most)
      f(operands_.target + done, operands_.source + done, std::min(at_most, operands_.bytes - done));
  }

  Group& group_;
  WaitContext& waiter_;
  const Signature& signature_;
  const Collective kind_;
  const Operands& operands_;
  const Reducer& reducer_;
  const int rank_, size_;
};

}  // namespace

void reduce(Group& group, WaitContext& waiter, const Signature& signature, Collective kind,
            const Operands& operands, const Reducer& reducer) {
  Reduction reduction(group, waiter, signature, kind, operands, reducer);
  const bool may_read_private = group.size() <= kMaxPrivateReaders;
  if (kind == Collective::ReduceScatter) {
    const PeerOperands peers(group, waiter, signature, operands);
    if (peers.all_sources()) return reduction.scatter_in_place(peers);
    if (may_read_private && reduction.scatter_from_private_sources()) return;
    return reduction.in_rounds();
  }
  if (fits_in_payload(group, operands.bytes)) return reduction.in_payload();
  if (kind != Collective::Reduce)
    return reduction.in_rounds();  // Each rank of a scan has a result of its own.
  if (const PeerOperands peers(group, waiter, signature, operands);
      peers.all_sources() && peers.all_targets())
    return reduction.in_place(peers);
  if (may_read_private && reduction.in_private_operands()) return;
  // Between two PEs, two phases would move just as much.
  if (group.size() == 2 || operands.bytes * (group.size() - 1) <= kOneRoundBytes)
    return reduction.in_rounds();
  if (!group.direct() && is_integer(reducer.data_type)) return reduction.by_ring();
  reduction.in_two_phases();
}

}  // namespace pyshmem::core
