#include "moves.h"

#include <bit>
#include <numeric>

#include "round.h"

namespace pyshmem::core {
namespace {

// Part of a collective that writes `total` bytes to each target.
void copy_part(char* to, const char* from, u64 bytes, u64 total) {
  if (to == from || total < kStreamingBytes) return copy_unless_same(to, from, bytes);
  stream_bytes(to, from, bytes);
  end_streaming();
}

// Each member reads the root's source. A root that has no copy of its own to make writes a share for them.
void broadcast_in_place(Circle& circle, const Offers& offers, const Operands& operands, int root) {
  constexpr u64 kWorthSharing = 256 << 10;
  const u64 bytes = operands.bytes;
  const bool shares =
      bytes >= kWorthSharing && offers.all_targets() && offers.source(root) == offers.target(root);
  const u64 read = shares ? bytes - bytes / circle.size() : bytes;
  copy_part(operands.target, offers.source(root), read, bytes);
  for (int to = 0; shares && circle.rank() == root && to < circle.size(); ++to) {
    copy_part(offers.target(to) + read, operands.source + read, bytes - read, bytes);
  }
}

// A binomial tree, a bank at a time: no PE sends more than log n copies.
void broadcast_by_tree(Circle& circle, Call& call, const Signature& signature, const Operands& operands,
                       int root) {
  const int size = circle.size(), place = (circle.rank() - root + size) % size;
  const int parent = place - std::bit_floor(u32(place));
  for (u64 done = 0; done < operands.bytes; done += kBankBytes) {
    const u64 bytes = std::min(kBankBytes, operands.bytes - done);
    char* bank = circle.next_bank();
    circle.agree(call, signature);
    if (place) circle.await_pass(call, 0, (parent + root) % size);
    const char* data = place ? bank : operands.source + done;
    for (int hop = std::bit_ceil(u32(place + 1)); place + hop < size; hop *= 2) {
      circle.pass(call, bank, data, bytes, (place + hop + root) % size, 0);
    }
    copy_unless_same(operands.target + done, data, bytes);
  }
}

// Member m's piece has `length(m)` bytes, and goes `place(m)` into every target.
template <class Length, class Place>
void gather_in_rounds(Circle& circle, Call& call, const Signature& signature, const Operands& operands,
                      u64 longest, Length length, Place place) {
  const u64 slot = Round::slot_bytes(circle);
  for (u64 done = 0; done < longest; done += slot) {
    const auto now = [&](int member) {
      return std::min(slot, length(member) - std::min(done, length(member)));
    };
    Round round(circle, call);
    round.send_to_all(operands.source + done, now(circle.rank()));
    round.meet(signature);
    copy_unless_same(operands.target + place(circle.rank()) + done, operands.source + done,
                     now(circle.rank()));
    round.for_others([&](int from) {
      copy_bytes(operands.target + place(from) + done, round.received(from, true), now(from));
    });
  }
}

// Reads each member's piece, `skip` into its source, where it is.
bool gather_in_place(Circle& circle, Call& call, const Signature& signature, const Operands& operands,
                     u64 skip) {
  const Offers offers(circle, call, signature, operands);
  if (!offers.all_sources()) return false;
  for (int i = 0; i < circle.size(); ++i) {
    const int from = (circle.rank() + i) % circle.size();
    copy_part(operands.target + from * operands.bytes, offers.source(from) + skip, operands.bytes,
              operands.bytes * circle.size());
  }
  circle.agree(call, signature);
  return true;
}

}  // namespace

void broadcast(Circle& circle, Call& call, const Signature& signature, const Operands& operands, int root) {
  const u64 bytes = operands.bytes;
  if (travels_with_flags(circle, bytes)) {
    circle.agree(call, signature, 0, operands.source, bytes);
    return copy_bytes(operands.target, circle.brought(root, bytes), bytes);
  }
  if (!circle.direct()) return broadcast_by_tree(circle, call, signature, operands, root);

  Operands offered = operands;
  offered.source_open |= circle.rank() != root;
  if (const Offers offers(circle, call, signature, offered); offers.all_sources()) {
    broadcast_in_place(circle, offers, operands, root);
    circle.agree(call, signature);
    return;
  }
  gather_in_rounds(
      circle, call, signature, operands, bytes, [&](int member) { return member == root ? bytes : 0; },
      [](int) { return 0; });
}

void fcollect(Circle& circle, Call& call, const Signature& signature, const Operands& operands) {
  const u64 bytes = operands.bytes;
  if (travels_with_flags(circle, bytes)) {
    circle.agree(call, signature, 0, operands.source, bytes);
    for (int from = 0; from < circle.size(); ++from)
      copy_bytes(operands.target + from * bytes, circle.brought(from, bytes), bytes);
  } else if (!gather_in_place(circle, call, signature, operands, 0)) {
    gather_in_rounds(
        circle, call, signature, operands, bytes, [&](int) { return bytes; },
        [&](int member) { return member * bytes; });
  }
}

void alltoall(Circle& circle, Call& call, const Signature& signature, const Operands& operands) {
  const u64 bytes = operands.bytes, all = bytes * circle.size(), own = bytes * circle.rank();
  if (travels_with_flags(circle, all)) {
    circle.agree(call, signature, 0, operands.source, all);
    for (int from = 0; from < circle.size(); ++from)
      copy_bytes(operands.target + from * bytes, circle.brought(from, all) + own, bytes);
    return;
  }
  if (gather_in_place(circle, call, signature, operands, own)) return;

  const u64 slot = Round::slot_bytes(circle);
  for (u64 done = 0; done < bytes; done += slot) {
    const u64 now = std::min(slot, bytes - done);
    Round round(circle, call);
    round.for_others([&](int to) { round.send(to, operands.source + to * bytes + done, now); });
    round.meet(signature);
    copy_unless_same(operands.target + own + done, operands.source + own + done, now);
    round.for_others([&](int from) {
      copy_bytes(operands.target + from * bytes + done, round.received(from, false), now);
    });
  }
}

void collect(Circle& circle, Call& call, const Signature& signature, const Operands& operands) {
  struct Sizes {
    u64 bytes, capacity;
  };
  const Sizes mine{operands.bytes, operands.capacity};
  std::vector<Sizes> sizes(circle.size());
  fcollect(circle, call, signature,
           {reinterpret_cast<char*>(sizes.data()), reinterpret_cast<const char*>(&mine), sizeof mine, 0,
            false, false});

  std::vector<u64> places{0};
  for (const Sizes& theirs : sizes) places.push_back(places.back() + theirs.bytes);
  const auto smallest = std::ranges::min_element(sizes, {}, &Sizes::capacity);
  if (const u64 itemsize = signature.details.itemsize; smallest->capacity < places.back()) {
    refuse(ErrorKind::Value, "collect gathers ", places.back() / itemsize,
           " elements, but the target of rank ", smallest - sizes.begin(), " has ",
           smallest->capacity / itemsize);
  }
  gather_in_rounds(
      circle, call, signature, operands, std::ranges::max(sizes, {}, &Sizes::bytes).bytes,
      [&](int member) { return sizes[member].bytes; }, [&](int member) { return places[member]; });
}

}  // namespace pyshmem::core
