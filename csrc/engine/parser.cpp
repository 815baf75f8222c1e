#include "parser.h"

#include <algorithm>
#include <cstring>

namespace pyshmem::core {
namespace {

constexpr size_t kSegment = sizeof(Segment);
constexpr size_t kPrefetchBytes = 16 * kBlockBytes;
constexpr u64 kAllBits = ~u64{0};

u32 be32(const u8* p) {
  u32 value;
  std::memcpy(&value, p, sizeof value);
  return big_endian(value);
}

u64 be64(const u8* p) { return u64{be32(p)} << 32 | be32(p + 4); }

class Segments {
 public:
  Segments(const u8* next, size_t count) : next_(next), count_(count) {}

  size_t left() const { return count_; }
  const u8* peek() const { return next_; }

  const u8* take(size_t count = 1) {
    const u8* taken = next_;
    next_ += count * kSegment;
    count_ -= count;
    return taken;
  }

 private:
  const u8* next_;
  size_t count_;
};

const char* parse_address_vector(Segments& rest, ParsedWqe& wqe) {
  const size_t count = rest.left() && be32(rest.peek() + 8) & kLongAddressFlag ? 3 : 1;
  if (rest.left() < count) return "the address vector is cut short";
  const u8* vector = rest.take(count);
  wqe.dc_target = {be64(vector), be32(vector + 8) & 0xffffff, u16(be32(vector + 12)), u8(vector[12] & 0xf)};
  return nullptr;
}

const char* parse_data(Segments& rest, ParsedWqe& wqe) {
  if (rest.left() != 1) return "there must be exactly one data segment";
  const u8* data = rest.take();
  wqe.length = be32(data);
  wqe.local = {be64(data + 8), be32(data + 4)};
  if (wqe.length & kInlineFlag) return "only a write can carry inline data";
  if (!wqe.length) return "a data segment has length 0, which a NIC takes for 2 GiB";
  return nullptr;
}

const char* parse_transfer(Segments& rest, ParsedWqe& wqe) {
  if (!rest.left()) return nullptr;
  if (wqe.opcode == Opcode::Read || !(be32(rest.peek()) & kInlineFlag)) return parse_data(rest, wqe);
  wqe.length = be32(rest.peek()) & ~kInlineFlag;
  if ((4 + size_t{wqe.length} + kSegment - 1) / kSegment != rest.left()) {
    return "the inline data's length disagrees with the segment count";
  }
  wqe.inline_data = rest.peek() + 4;
  return nullptr;
}

const char* parse_strided(Segments& rest, ParsedWqe& wqe) {
  if (!rest.left()) return "the strides are missing";
  const u8* fields = rest.take();
  wqe.strides = {be32(fields), be32(fields + 4), be32(fields + 8), be32(fields + 12)};
  if (const char* problem = parse_data(rest, wqe)) return problem;
  return wqe.strides.valid_for(wqe.length) ? nullptr
                                           : "the strides do not give whole runs in ascending order";
}

const char* parse_indexed(Segments& rest, ParsedWqe& wqe) {
  if (rest.left() < 2) return "the list is missing";
  const u8* fields = rest.take();
  wqe.list.span = be32(fields), wqe.list.run = be32(fields + 4), wqe.list.code = be32(fields + 8);
  Segments list(rest.take(), 1);
  if (const char* problem = parse_data(list, wqe)) return problem;
  if (!wqe.list.valid_for(wqe.length)) return "the list is not whole records of a known access";
  if (rest.left() != wqe.list.access().fetches()) return "a list has one segment of results if it fetches";
  if (!rest.left()) return nullptr;
  const u8* results = rest.take();
  wqe.results = {be64(results + 8), be32(results + 4)};
  return be32(results) == wqe.list.result_bytes(wqe.length) ? nullptr : "the results do not fit the list";
}

const char* parse_typed_atomic(Segments& rest, u8 opmod, ParsedWqe& wqe) {
  if (!rest.left()) return "the atomic segment is missing";
  const u8* fields = rest.take();
  wqe.update = Update({Atomic(opmod >> 4), Word(opmod & 0xf), be64(fields), be64(fields + 8)});
  if (const char* problem = parse_data(rest, wqe)) return problem;
  return wqe.update.valid_for(wqe.length) ? nullptr : "no typed atomic has that modifier and width";
}

const char* parse_atomic(Segments& rest, u8 opmod, ParsedWqe& wqe) {
  const bool masked = wqe.opcode == Opcode::MaskedAdd || wqe.opcode == Opcode::MaskedSwap;
  if (masked && opmod != kOpmodAtomic4 && opmod != kOpmodAtomic8) return "a masked atomic has 4 or 8 bytes";
  const u32 width = masked && opmod == kOpmodAtomic4 ? 4 : 8;
  const size_t count = wqe.opcode == Opcode::MaskedSwap && width == 8 ? 2 : 1;
  if (rest.left() < count) return "the atomic segment is missing";
  const u8* fields = rest.take(count);
  const auto field = [&](int i) { return width == 4 ? be32(fields + 4 * i) : be64(fields + 8 * i); };
  switch (wqe.opcode) {
    case Opcode::FetchAdd:
      wqe.update = {true, field(0), 0, 0, 0};
      break;
    case Opcode::MaskedAdd:
      wqe.update = {true, field(0), field(1), 0, 0};
      break;
    case Opcode::CompareSwap:
      wqe.update = {false, field(0), kAllBits, field(1), kAllBits};
      break;
    default:
      wqe.update = {false, field(0), field(2), field(1), field(3)};
  }
  if (const char* problem = parse_data(rest, wqe)) return problem;
  return wqe.length == width ? nullptr : "the data segment's length is not the atomic's width";
}

}  // namespace

const char* parse(std::span<const u8> bytes, QpType qp_type, ParsedWqe& wqe) {
  wqe.length = 0;
  wqe.inline_data = nullptr;
  wqe.strides = {};
  if (bytes.size() < kSegment) return "the control segment is cut short";
  const u8* control = bytes.data();
  const u8 opmod = control[0], segments = control[7] & 0x3f;
  wqe.index = u16(be32(control) >> 8);
  wqe.opcode = Opcode(control[3]);
  wqe.qpn = be32(control + 4) >> 8;
  wqe.blocks = claimed_blocks(control);
  wqe.signaled = control[11] & kControlSignaled;
  wqe.fence = control[11] & kControlFenceModes;
  if (!segments) return "the segment count is 0";
  if (segments * kSegment > bytes.size()) return "the segment count runs past the end";
  if (wqe.opcode == Opcode::Nop) return nullptr;
  Segments rest(control + kSegment, segments - 1);
  if (wqe.opcode == Opcode::Dump) return opmod ? "the opcode takes no modifier" : parse_data(rest, wqe);

  const bool transfers = wqe.opcode == Opcode::Write || wqe.opcode == Opcode::WriteImmediate ||
                         wqe.opcode == Opcode::Read || wqe.opcode == Opcode::PostedWrite;
  const bool plain = wqe.opcode == Opcode::FetchAdd || wqe.opcode == Opcode::CompareSwap;
  const bool masked = wqe.opcode == Opcode::MaskedAdd || wqe.opcode == Opcode::MaskedSwap;
  const bool strided = wqe.opcode == Opcode::StridedWrite || wqe.opcode == Opcode::StridedRead;
  const bool typed = wqe.opcode == Opcode::TypedAtomic, indexed = wqe.opcode == Opcode::Indexed;
  if (!transfers && !plain && !masked && !strided && !typed && !indexed) return "the opcode is unknown";
  if (opmod && !masked && !typed) return "the opcode takes no modifier";
  if (wqe.opcode == Opcode::WriteImmediate) wqe.immediate = be32(control + 12);

  if (qp_type == QpType::Dci) {
    if (const char* problem = parse_address_vector(rest, wqe)) return problem;
  }
  if (!rest.left()) return "the remote address is missing";
  const u8* remote = rest.take();
  wqe.remote = {be64(remote), be32(remote + 8)};
  if (transfers) return parse_transfer(rest, wqe);
  if (indexed) return parse_indexed(rest, wqe);
  if (strided) return parse_strided(rest, wqe);
  return typed ? parse_typed_atomic(rest, opmod, wqe) : parse_atomic(rest, opmod, wqe);
}

std::span<const u8> unwrap(const Segment* ring, u32 depth, u64 index, WqeBuffer& spare, u64 at_most) {
  const u8* bytes = reinterpret_cast<const u8*>(ring);
  const size_t size = size_t{depth} * kBlockBytes, offset = (index & (depth - 1)) * kBlockBytes;
  __builtin_prefetch(bytes + ((offset + kPrefetchBytes) & (size - 1)));  // Another core wrote the ring.
  const size_t length = std::min<u64>({claimed_blocks(bytes + offset), depth, at_most}) * kBlockBytes;
  if (offset + length <= size) return {bytes + offset, length};
  std::memcpy(spare.data(), bytes + offset, size - offset);
  std::memcpy(spare.data() + (size - offset), bytes, length - (size - offset));
  return {spare.data(), length};
}

}  // namespace pyshmem::core
