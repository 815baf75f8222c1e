#include "moves.h"

#include <bit>
#include <numeric>

#include "private_operands.h"
#include "round.h"

namespace pyshmem::core {
namespace {

// The source, unless writing the target would change it. It may be `own`, the part that it is copied to.
const char* lasting_source(const Operands& operands, u64 source_bytes, u64 target_bytes, const char* own) {
  const char *source = operands.source, *target = operands.target;
  return source == own || source + source_bytes <= target || target + target_bytes <= source ? source
                                                                                             : nullptr;
}

// Part of a collective that writes `total` bytes to each target.
void copy_part(char* to, const char* from, u64 bytes, u64 total) {
  if (to == from || total < kStreamingBytes) return copy_unless_same(to, from, bytes);
  stream_bytes(to, from, bytes);
  end_streaming();
}

// Each member reads the root's source. A root that has no copy of its own to make writes a share for them.
void broadcast_in_place(Group& group, const PeerOperands& peers, const Operands& operands, int root) {
  constexpr u64 kMinSharedBytes = 256 << 10;
  const u64 bytes = operands.bytes;
  const bool shares =
      bytes >= kMinSharedBytes && peers.all_targets() && peers.source(root) == peers.target(root);
  const u64 read = shares ? bytes - bytes / group.size() : bytes;
  copy_part(operands.target, peers.source(root), read, bytes);
  for (int to = 0; shares && group.rank() == root && to < group.size(); ++to) {
    copy_part(peers.target(to) + read, operands.source + read, bytes - read, bytes);
  }
}

// A binomial tree, a bank at a time: no PE sends more than log n copies.
void broadcast_by_tree(Group& group, WaitContext& waiter, const Signature& signature,
                       const Operands& operands, int root) {
  const int size = group.size(), place = (group.rank() - root + size) % size;
  const int parent = place - std::bit_floor(u32(place));
  for (u64 done = 0; done < operands.bytes; done += group.bank_bytes()) {
    const u64 bytes = std::min(group.bank_bytes(), operands.bytes - done);
    char* bank = group.next_bank();
    group.agree(waiter, signature);
    if (place) group.await_step(waiter, 0, (parent + root) % size);
    const char* data = place ? bank : operands.source + done;
    for (int hop = std::bit_ceil(u32(place + 1)); place + hop < size; hop *= 2) {
      group.send_step(waiter, bank, data, bytes, (place + hop + root) % size, 0);
    }
    copy_unless_same(operands.target + done, data, bytes);
  }
}

// Member m's piece has `length(m)` bytes, and goes `place(m)` into every target.
template <class Length, class Place>
void gather_in_rounds(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands,
                      u64 longest, Length length, Place place) {
  const u64 slot = Round::slot_bytes(group);
  for (u64 done = 0; done < longest; done += slot) {
    const auto now = [&](int member) { return in_round(length(member), done, slot); };
    Round round(group, waiter);
    round.send_to_all(operands.source + done, now(group.rank()));
    round.barrier(signature);
    copy_unless_same(operands.target + place(group.rank()) + done, operands.source + done, now(group.rank()));
    group.for_others([&](int from) {
      copy_bytes(operands.target + place(from) + done, round.received(from, true), now(from));
    });
  }
}

// Reads each member's piece, `skip` into its source, where it is.
bool gather_in_place(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands,
                     u64 skip) {
  const PeerOperands peers(group, waiter, signature, operands);
  if (!peers.all_sources()) return false;
  for (int i = 0; i < group.size(); ++i) {
    const int from = (group.rank() + i) % group.size();
    copy_part(operands.target + from * operands.bytes, peers.source(from) + skip, operands.bytes,
              operands.bytes * group.size());
  }
  group.agree(waiter, signature);
  return true;
}

// The same, for sources that are not all symmetric.
bool gather_private(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands,
                    const char* source, u64 skip) {
  PrivateOperands sources(group, waiter, signature, source, operands.target, operands.bytes);
  if (!sources.open()) return false;
  for (int i = 0; i < group.size(); ++i) {
    const int from = (group.rank() + i) % group.size();
    sources.read(operands.target + from * operands.bytes, from, skip, operands.bytes);
  }
  return sources.finish();
}

bool broadcast_private(Group& group, WaitContext& waiter, const Signature& signature,
                       const Operands& operands, int root) {
  const u64 bytes = operands.bytes;
  const char* const source =
      group.rank() == root ? lasting_source(operands, bytes, bytes, operands.target) : operands.target;
  PrivateOperands sources(group, waiter, signature, source, operands.target, bytes);
  if (!sources.open()) return false;
  sources.read(operands.target, root, 0, bytes);
  return sources.finish();
}

}  // namespace

void broadcast(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands,
               int root) {
  const u64 bytes = operands.bytes;
  if (fits_in_payload(group, bytes)) {
    group.agree(waiter, signature, 0, operands.source, bytes);
    return copy_bytes(operands.target, group.payload_of(root, bytes), bytes);
  }
  if (!group.direct()) return broadcast_by_tree(group, waiter, signature, operands, root);

  Operands offered = operands;
  offered.source_accessible |= group.rank() != root;
  if (const PeerOperands peers(group, waiter, signature, offered); peers.all_sources()) {
    broadcast_in_place(group, peers, operands, root);
    group.agree(waiter, signature);
    return;
  }
  if (group.size() <= kMaxPrivateReaders && broadcast_private(group, waiter, signature, operands, root))
    return;
  gather_in_rounds(
      group, waiter, signature, operands, bytes, [&](int member) { return member == root ? bytes : 0; },
      [](int) { return 0; });
}

void fcollect(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands) {
  const u64 bytes = operands.bytes;
  if (fits_in_payload(group, bytes)) {
    group.agree(waiter, signature, 0, operands.source, bytes);
    for (int from = 0; from < group.size(); ++from)
      copy_bytes(operands.target + from * bytes, group.payload_of(from, bytes), bytes);
    return;
  }
  if (gather_in_place(group, waiter, signature, operands, 0)) return;
  const char* const source =
      lasting_source(operands, bytes, bytes * group.size(), operands.target + bytes * group.rank());
  if (group.size() <= kMaxPrivateReaders && gather_private(group, waiter, signature, operands, source, 0))
    return;
  gather_in_rounds(
      group, waiter, signature, operands, bytes, [&](int) { return bytes; },
      [&](int member) { return member * bytes; });
}

void alltoall(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands) {
  const u64 bytes = operands.bytes, all = bytes * group.size(), own = bytes * group.rank();
  if (fits_in_payload(group, all)) {
    group.agree(waiter, signature, 0, operands.source, all);
    for (int from = 0; from < group.size(); ++from)
      copy_bytes(operands.target + from * bytes, group.payload_of(from, all) + own, bytes);
    return;
  }
  if (gather_in_place(group, waiter, signature, operands, own)) return;
  if (gather_private(group, waiter, signature, operands, lasting_source(operands, all, all, nullptr), own))
    return;

  const u64 slot = Round::slot_bytes(group);
  for (u64 done = 0; done < bytes; done += slot) {
    const u64 now = std::min(slot, bytes - done);
    Round round(group, waiter);
    group.for_others([&](int to) { round.send(to, operands.source + to * bytes + done, now); });
    round.barrier(signature);
    copy_unless_same(operands.target + own + done, operands.source + own + done, now);
    group.for_others([&](int from) {
      copy_bytes(operands.target + from * bytes + done, round.received(from, false), now);
    });
  }
}

void gather_slices(Group& group, WaitContext& waiter, const Signature& signature, char* whole, u64 bytes) {
  const auto slice = [&](int member) { return Slice(bytes, member, group.size()); };
  gather_in_rounds(
      group, waiter, signature, {whole, whole + slice(group.rank()).begin, 0, 0, false, false},
      slice(0).bytes, [&](int member) { return slice(member).bytes; },
      [&](int member) { return slice(member).begin; });
}

void collect(Group& group, WaitContext& waiter, const Signature& signature, const Operands& operands) {
  struct Sizes {
    u64 bytes, capacity;
  };
  const Sizes mine{operands.bytes, operands.capacity};
  std::vector<Sizes> sizes(group.size());
  fcollect(group, waiter, signature,
           {reinterpret_cast<char*>(sizes.data()), reinterpret_cast<const char*>(&mine), sizeof mine, 0,
            false, false});

  std::vector<u64> places{0};
  for (const Sizes& theirs : sizes) places.push_back(places.back() + theirs.bytes);
  const auto smallest = std::ranges::min_element(sizes, {}, &Sizes::capacity);
  if (const u64 itemsize = signature.details.itemsize; smallest->capacity < places.back()) {
    throw_error(ErrorKind::Value, "collect gathers ", places.back() / itemsize,
                " elements, but the target of rank ", smallest - sizes.begin(), " has ",
                smallest->capacity / itemsize);
  }
  gather_in_rounds(
      group, waiter, signature, operands, std::ranges::max(sizes, {}, &Sizes::bytes).bytes,
      [&](int member) { return sizes[member].bytes; }, [&](int member) { return places[member]; });
}

}  // namespace pyshmem::core
