// What WQEs and messages should do, worked out byte by byte with none of the engine's code.
#pragma once

#include <pyshmem/detail/platform/platform.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>
#include <span>

#include "memory.h"

namespace pyshmem::core::oracle {

inline u64 big(const u8* at, u64 bytes) {
  u64 value = 0;
  while (bytes--) value = value << 8 | *at++;
  return value;
}

inline void set_big(u8* at, u64 bytes, u64 value) {
  for (; bytes--; value >>= 8) at[bytes] = u8(value);
}

inline u64 little(const u8* at, u64 bytes) {
  u64 value = 0;
  std::memcpy(&value, at, bytes);
  return value;
}

// Returns the old value. An add is a ripple-carry adder that drops the carry out of each bit of `mask`.
inline u64 atomic(u8* word, u64 width, bool adds, u64 operand, u64 mask, u64 compare, u64 compare_mask) {
  const u64 old = little(word, width);
  const bool equal = (old & compare_mask) == (compare & compare_mask);
  u64 value = 0;
  for (u64 bit = 0, carry = 0; bit < 8 * width; ++bit) {
    const u64 had = old >> bit & 1, given = operand >> bit & 1, masked = mask >> bit & 1;
    const u64 sum = had + given + carry;
    carry = masked ? 0 : sum >> 1;
    value |= (adds ? sum & 1 : equal && masked ? given : had) << bit;
  }
  std::memcpy(word, &value, width);
  return old;
}

// An atomic whose operation and type are numbers, in the order of `Atomic` and `Word`.
struct Typed {
  u64 op, type, operand, compare;

  bool real() const { return type % 3 == 2; }
  u64 width() const { return type < 3 ? 4 : 8; }
  bool exists() const { return op <= 8 && type <= 5 && !(real() && op >= 4 && op <= 6); }

  // Which of two NaNs a sum keeps is up to the compiler.
  bool undefined(const u8* word) const {
    return op == 3 && std::isnan(number(operand)) && std::isnan(number(little(word, width())));
  }

  // Returns the old value.
  u64 apply(u8* word) const {
    const u64 all = ~u64{0}, old = little(word, width());
    if (op == 0) return old;
    if (op == 2) return atomic(word, width(), false, operand, all, compare, all);
    if ((op == 3 && !real()) || op == 6) return atomic(word, width(), true, operand, op == 6 ? all : 0, 0, 0);
    u64 value = op == 4 ? old & operand : op == 5 ? old | operand : operand;
    if (op == 3 && type == 2) value = bit_cast<u32>(bit_cast<float>(old) + bit_cast<float>(operand));
    if (op == 3 && type == 5) value = bit_cast<u64>(bit_cast<double>(old) + bit_cast<double>(operand));
    const long double had = number(old), given = number(operand);
    if (op >= 7 && !std::isnan(given) && !(op == 7 ? given < had : given > had)) value = old;
    std::memcpy(word, &value, width());
    return old;
  }

 private:
  // A long double holds every value of all six types.
  long double number(u64 bits) const {
    const long double values[] = {(long double)int(bits), (long double)u32(bits), bit_cast<float>(bits),
                                  (long double)i64(bits), (long double)bits,      bit_cast<double>(bits)};
    return values[type];
  }
};

// Where each packed byte lies from the remote address. Empty unless they are whole runs that ascend.
inline std::vector<u64> places(u64 bytes, u64 run, u64 rows, u64 row_pitch, u64 plane_pitch) {
  std::vector<u64> found;
  if (!run || !rows || bytes % run || (rows > 1 && row_pitch < run)) return {};
  for (u64 plane = 0; found.size() < bytes; ++plane) {
    for (u64 row = 0; row < rows && found.size() < bytes; ++row) {
      const u64 start = plane * plane_pitch + row * row_pitch;
      if (!found.empty() && start <= found.back()) return {};
      for (u64 i = 0; i < run; ++i) found.push_back(start + i);
    }
  }
  return found;
}

// The list of an indexed request. `code` has the kind of access, the operation and the type, a byte each.
struct List {
  u64 span, run, code;
  std::span<const u8> records;

  u64 kind() const { return code >> 16; }
  bool fetches() const { return kind() == 0 || kind() == 3; }
  Typed call(u64 operand = 0, u64 compare = 0) const {
    return {code >> 8 & 255, code & 255, operand, compare};
  }
  u64 record() const { return 4 + run * (kind() == 0 ? 0 : call().op == 2 ? 2 : 1); }
  u64 result_bytes() const { return fetches() ? records.size() / record() * run : 0; }

  bool well_formed() const {
    if (!run || run > 8192 || run > span || kind() > 3 || records.size() % record()) return false;
    return kind() < 2 ? code % 65536 == 0 : call().op && call().exists() && run % call().width() == 0;
  }

  bool within_span(u64 address) const {
    for (u64 at = 0; at < records.size(); at += record()) {
      const u64 offset = little(&records[at], 4), alignment = kind() < 2 ? 1 : call().width();
      if (offset + run > span || address % alignment || offset % alignment) return false;
    }
    return true;
  }

  // Returns whether the effect is defined.
  bool apply(u8* base, u8* results) const {
    for (u64 at = 0; at < records.size(); at += record()) {
      u8* there = base + little(&records[at], 4);
      const u8* values = records.data() + at + 4;
      if (fetches()) results = std::copy_n(there, run, results);
      if (kind() == 1) std::copy_n(values, run, there);
      for (u64 k = 0, width = call().width(); kind() >= 2 && k < run; k += width) {
        const Typed one =
            call(little(values + k, width), call().op == 2 ? little(values + run + k, width) : 0);
        if (one.undefined(there + k)) return false;
        one.apply(there + k);
      }
    }
    return true;
  }
};

// Plays a NIC of PE 0 whose peer is PE 1.
class Nic {
 public:
  enum Verdict { kDone, kRefused, kUndefined };

  // Over a network, only a fence makes a write wait for the data of an earlier read.
  Nic(Memory& memory, bool dci, bool late_reads) : memory_(memory), dci_(dci), late_reads_(late_reads) {}

  // `wqe` has as many 16-byte segments as it claims. The engine takes kProcessKey's addresses on trust, so
  // this points them at real memory.
  Verdict execute(std::span<u8> wqe) {
    const u8 opmod = wqe[0], opcode = wqe[3];
    ++executed_;
    std::span rest = wqe.subspan(16);
    if (wqe[11] & 0xe0) reads_.clear();  // a fence
    if (opcode == 0x00) return kDone;
    if (opcode == 0x23) return opmod ? kRefused : dump(rest);
    const bool masked = opcode == 0x14 || opcode == 0x15;
    if (masked ? opmod != 8 && opmod != 9 : opmod != 0 && opcode != 0xe2) return kRefused;

    const u64 vector = !dci_ ? 0 : !rest.empty() && rest[8] & 0x80 ? 48 : 16;
    if (rest.size() < vector + 16) return kRefused;
    const KeyedAddress remote{big(&rest[vector], 8), u32(big(&rest[vector + 8], 4))};
    rest = rest.subspan(vector + 16);
    if (opcode == 0x08 || opcode == 0xe3 || opcode == 0x10) return transfer(opcode != 0x10, remote, rest);
    if (opcode == 0xe0 || opcode == 0xe1) return strided(opcode == 0xe0, remote, rest);
    if (opcode == 0xe2) return typed(opmod, remote, rest);
    if (opcode == 0xe4) return indexed(remote, rest);
    if (!masked && opcode != 0x11 && opcode != 0x12) return kRefused;

    const bool adds = opcode == 0x12 || opcode == 0x15;
    const u64 width = opmod == 8 ? 4 : 8, operands = opcode == 0x14 && width == 8 ? 32 : 16;
    if (rest.size() != operands + 16 || big(&rest[operands], 4) != width) return kRefused;
    u8 *result = local(rest.subspan(operands)), *word = memory_.open(1, remote.key, remote.address, width);
    if (!result || !word || remote.address % width) return kRefused;
    const auto field = [&](u64 i, u64 plain) { return masked ? big(&rest[i * width], width) : plain; };
    const u64 first = big(&rest[0], width), second = big(&rest[width], width);
    const u64 old = adds ? atomic(word, width, true, first, field(1, 0), 0, 0)
                         : atomic(word, width, false, first, field(2, ~u64{0}), second, field(3, ~u64{0}));
    width == 4 ? set_big(result, 4, old) : void(std::memcpy(result, &old, 8));  // as mlx5 delivers them
    results_.emplace_back(result, width);
    return kDone;
  }

 private:
  Verdict dump(std::span<u8> data) {
    if (local(data)) return kDone;
    return data.size() == 16 && big(&data[4], 4) == kProcessKey ? kUndefined : kRefused;
  }

  Verdict transfer(bool writes, KeyedAddress remote, std::span<u8> rest) {
    if (rest.empty()) return kDone;
    const bool is_inline = writes && rest[0] & 0x80;
    const u64 bytes = big(&rest[0], 4) & 0x7fffffff;
    if (is_inline && (4 + bytes > rest.size() || 4 + bytes + 16 <= rest.size())) return kRefused;
    if (is_inline && !bytes) return kDone;
    u8 *here = is_inline ? &rest[4] : local(rest),
       *there = memory_.open(1, remote.key, remote.address, bytes);
    if (!here || !there) return kRefused;
    if (!claim(writes, here, bytes)) return kUndefined;
    writes ? std::copy_n(here, bytes, there) : std::copy_n(there, bytes, here);
    return kDone;
  }

  Verdict strided(bool writes, KeyedAddress remote, std::span<u8> rest) {
    u8* here = rest.size() == 32 ? local(rest.subspan(16)) : nullptr;
    if (!here) return kRefused;
    const auto field = [&](u64 i) { return big(&rest[4 * i], 4); };
    const std::vector<u64> at = places(field(4), field(0), field(1), field(2), field(3));
    u8* there = at.empty() ? nullptr : memory_.open(1, remote.key, remote.address, at.back() + 1);
    if (!there) return kRefused;
    if (!claim(writes, here, at.size())) return kUndefined;
    for (u64 k = 0; k < at.size(); ++k) writes ? there[at[k]] = here[k] : here[k] = there[at[k]];
    return kDone;
  }

  Verdict typed(u64 opmod, KeyedAddress remote, std::span<u8> rest) {
    if (rest.size() != 32) return kRefused;
    const Typed call{opmod >> 4, opmod & 15, big(&rest[0], 8), big(&rest[8], 8)};
    const u64 width = call.width();
    if (!call.exists() || big(&rest[16], 4) != width) return kRefused;
    u8 *result = local(rest.subspan(16)), *word = memory_.open(1, remote.key, remote.address, width);
    if (!result || !word || remote.address % width) return kRefused;
    if (call.undefined(word)) return kUndefined;
    const u64 old = call.apply(word);
    std::memcpy(result, &old, width);
    results_.emplace_back(result, width);
    return kDone;
  }

  // All private memory ends at one address here, so a list would be overwritten by its own results.
  Verdict indexed(KeyedAddress remote, std::span<u8> rest) {
    if (rest.size() < 32 || big(&rest[20], 4) != kProcessKey) return kRefused;
    const u8* records = local(rest.subspan(16, 16));
    if (!records) return kUndefined;
    const List list{big(&rest[0], 4), big(&rest[4], 4), big(&rest[8], 4), {records, big(&rest[16], 4)}};
    if (!list.well_formed() || rest.size() != (list.fetches() ? 48 : 32)) return kRefused;
    if (list.fetches())
      return big(&rest[32], 4) == list.result_bytes() && big(&rest[36], 4) == kProcessKey ? kUndefined
                                                                                          : kRefused;
    u8* base = memory_.open(1, remote.key, remote.address, list.span);
    if (!base) return kRefused;
    // The engine checks a whole batch before it starts, and over a network only the peer sees the offsets.
    if (executed_ > 1 || (late_reads_ && !list.within_span(remote.address))) return kUndefined;
    if (!list.within_span(remote.address)) return kRefused;
    const bool sums_floats = list.kind() == 2 && list.call().op == 3 && list.call().real();
    return !sums_floats && list.apply(base, nullptr) ? kDone : kUndefined;
  }

  // Notes a transfer's local bytes, and returns whether their contents are defined.
  bool claim(bool writes, u8* here, u64 bytes) {
    const auto overlaps = [&](std::span<u8> other) {
      return std::less()(here, other.data() + other.size()) && std::less()(other.data(), here + bytes);
    };
    // An atomic's result is not there to be used, or overwritten, before its completion.
    if (std::ranges::any_of(results_, overlaps) || (writes && std::ranges::any_of(reads_, overlaps)))
      return false;
    if (!writes && late_reads_) reads_.emplace_back(here, bytes);
    return true;
  }

  u8* local(std::span<u8> data) {
    if (data.size() != 16) return nullptr;
    const u64 bytes = big(&data[0], 4), key = big(&data[4], 4);
    if (key == kProcessKey) set_big(&data[8], 8, memory_.private_address(bytes));
    return bytes ? memory_.open(0, key, big(&data[8], 8), bytes) : nullptr;
  }

  Memory& memory_;
  const bool dci_, late_reads_;
  u64 executed_ = 0;
  std::vector<std::span<u8>> results_, reads_;
};

// Carries out a message to PE 1, and returns whether all of it was sound, or nothing if its effect is
// undefined. A malformed one does nothing, and any other stops at its first refused entry.
inline std::optional<bool> answer(Memory& memory, std::span<const u8> message, std::vector<u8>& reply) {
  enum Kind { kWrite = 1, kRead, kAtomic, kIndexed };
  const auto padded = [](u64 bytes) { return (bytes + 7) & ~u64{7}; };
  const auto typed = [](const u8* entry) {
    return Typed{entry[26], entry[27], little(entry + 32, 8), little(entry + 48, 8)};
  };
  const auto list = [](const u8* entry) {
    return List{little(entry + 24, 4),
                little(entry + 28, 4),
                little(entry + 32, 4),
                {entry + 40, little(entry + 12, 4)}};
  };
  std::vector<std::pair<const u8*, std::vector<u64>>> entries;
  for (u64 at = 0, reply_bytes = 0; at < message.size();) {
    if (message.size() - at < 24) return false;
    const u8* entry = &message[at];
    const u64 bytes = little(entry + 12, 4), kind = entry[16];
    const bool strided = entry[18];
    if (kind < kWrite || kind > kIndexed || !bytes) return false;
    if (kind == kIndexed) {
      if (strided || (at += 40 + padded(bytes)) > message.size() || !list(entry).well_formed()) return false;
      if ((reply_bytes += padded(list(entry).result_bytes())) > 65536) return false;
      entries.emplace_back(entry, std::vector<u64>());
      continue;
    }
    if (kind == kAtomic && (strided || (bytes != 4 && bytes != 8))) return false;
    at += 24 + 16 * strided + (kind == kWrite ? padded(bytes) : kind == kAtomic ? 40 : 0);
    reply_bytes += kind == kWrite ? 0 : padded(bytes);
    if (at > message.size() || reply_bytes > 65536) return false;
    if (kind == kAtomic && entry[25] && (!typed(entry).exists() || typed(entry).width() != bytes))
      return false;
    const auto field = [&](u64 i) { return little(entry + 24 + 4 * i, 4); };
    entries.emplace_back(entry, strided ? places(bytes, field(0), field(1), field(2), field(3))
                                        : places(bytes, bytes, 1, 0, 0));
    if (entries.back().second.empty()) return false;
  }
  for (const auto& [entry, places] : entries) {
    const u64 address = little(entry, 8), bytes = places.size(), kind = entry[16], at = reply.size();
    if (kind == kIndexed) {
      u8* base = memory.open(1, little(entry + 8, 4), address, list(entry).span);
      if (!base || !list(entry).within_span(address)) return false;
      reply.resize(at + padded(list(entry).result_bytes()));
      if (!list(entry).apply(base, reply.data() + at)) return {};
      continue;
    }
    u8* there = memory.open(1, little(entry + 8, 4), address, places.back() + 1);
    if (!there || (kind == kAtomic && address % bytes)) return false;
    if (kind != kWrite) reply.resize(at + padded(bytes));
    const u8* rest = entry + (entry[18] ? 40 : 24);
    for (u64 k = 0; k < bytes; ++k) {
      if (kind == kWrite) there[places[k]] = rest[k];
      if (kind == kRead) reply[at + k] = there[places[k]];
    }
    if (kind != kAtomic) continue;
    if (entry[25] && typed(entry).undefined(there)) return {};
    const u8* operands = rest + 8;
    const auto field = [&](u64 i) { return little(operands + 8 * i, 8); };
    const u64 old = entry[25] ? typed(entry).apply(there)
                              : atomic(there, bytes, entry[24], field(0), field(1), field(2), field(3));
    std::memcpy(&reply[at], &old, 8);
  }
  return true;
}

}  // namespace pyshmem::core::oracle
