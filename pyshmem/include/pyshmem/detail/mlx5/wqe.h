// mlx5 work-queue entries, byte for byte. All numbers on the wire are big-endian.
#pragma once

#include <pyshmem/detail/mlx5/strides.h>
#include <pyshmem/detail/platform/word.h>

namespace pyshmem::core {

// A WQE is a run of 16-byte segments that starts on a 64-byte block of the ring.
struct alignas(16) Segment {
  u32 word[4];
};
constexpr u32 kSegmentsPerBlock = 4;
constexpr u32 kBlockBytes = kSegmentsPerBlock * sizeof(Segment);

PYSHMEM_FN constexpr u32 blocks_for(u32 segments) {
  return (segments + kSegmentsPerBlock - 1) / kSegmentsPerBlock;
}

enum class Opcode : u8 {
  Nop = 0x00,
  Write = 0x08,
  WriteImmediate = 0x09,
  Read = 0x10,
  CompareSwap = 0x11,
  FetchAdd = 0x12,
  MaskedSwap = 0x14,
  MaskedAdd = 0x15,
  Dump = 0x23,
  // No NIC has these. They are for rings that the engine reads.
  StridedWrite = 0xe0,
  StridedRead = 0xe1,
  TypedAtomic = 0xe2,
  PostedWrite = 0xe3,
  Indexed = 0xe4,
};

// The opcode modifier gives a masked atomic's width.
constexpr u8 kOpmodAtomic4 = 0x08;
constexpr u8 kOpmodAtomic8 = 0x09;

// Byte 11 of the control segment.
constexpr u8 kControlSignaled = 0x08;
// IBV_SEND_FENCE is only sure to wait for reads and atomics. Strong ordering waits for writes too, which a
// later WQE may otherwise pass under adaptive routing.
constexpr u8 kControlFence = 0x80;
constexpr u8 kControlStrongOrder = 0x60;
constexpr u8 kControlFenceModes = 0xe0;

constexpr u32 kInlineFlag = 0x80000000;
constexpr u32 kLongAddressFlag = 0x80000000;
constexpr u32 kMaxMessage = 1u << 30;

// A kernel holds a WQE in registers, so there it has room for one block of inline data and no more.
constexpr u32 kMaxBodySegments = kInKernel ? 4 : 14;
constexpr u32 kMaxInline = kInKernel ? 28 : (kMaxBodySegments - 1) * sizeof(Segment) - 4;

// Registered memory, here or at the peer.
struct KeyedAddress {
  u64 address;
  u32 key;
  int pe = 0;  // Only a remote address needs it, and only on a ring that leads to several PEs.
};

PYSHMEM_FN Segment segment(u32 a, u32 b, u32 c, u32 d) {
  return {{big_endian(a), big_endian(b), big_endian(c), big_endian(d)}};
}

PYSHMEM_FN Segment segment(u64 a, u64 b) { return segment(u32(a >> 32), u32(a), u32(b >> 32), u32(b)); }

PYSHMEM_FN Segment address_segment(KeyedAddress remote) {
  return segment(remote.address, u64{remote.key} << 32);
}

PYSHMEM_FN Segment data_segment(KeyedAddress local, u32 bytes) {
  return segment(u64{bytes} << 32 | local.key, local.address);
}

// What a dynamically connected (DC) queue pair puts between the control segment and the rest.
struct AddressVector {
  Segment segments[3];
  u32 count;  // 1 in the short form, which lacks the routing header

  PYSHMEM_FN static AddressVector infiniband(u64 dc_key, u32 dct, u16 lid, u8 service_level, bool compact) {
    const u32 target = compact ? dct : dct | kLongAddressFlag;
    return {{segment(dc_key, u64{target} << 32 | u32{service_level} << 24 | lid)}, compact ? 1u : 3u};
  }
};

// A WQE without what the ring adds: index, queue-pair number, flags and address vector.
class Wqe {
 public:
  PYSHMEM_FN static Wqe nop() { return Wqe(Opcode::Nop); }

  PYSHMEM_FN static Wqe write(KeyedAddress remote, KeyedAddress local, u32 bytes) {
    return transfer(Opcode::Write, remote, local, bytes);
  }

  PYSHMEM_FN static Wqe read(KeyedAddress remote, KeyedAddress local, u32 bytes) {
    return transfer(Opcode::Read, remote, local, bytes);
  }

  PYSHMEM_FN static Wqe write_immediate(KeyedAddress remote, KeyedAddress local, u32 bytes, u32 immediate) {
    Wqe wqe = transfer(Opcode::WriteImmediate, remote, local, bytes);
    wqe.immediate_ = immediate;
    return wqe;
  }

  PYSHMEM_FN static Wqe write_inline(KeyedAddress remote, const void* data, u32 bytes) {
    Wqe wqe(Opcode::Write);
    wqe.set_remote(remote);
    wqe.words_[4] = big_endian(kInlineFlag | bytes);
    pack_bytes<kMaxInline>(wqe.words_ + 5, data, bytes);
    wqe.count_ = inline_count(bytes);
    return wqe;
  }

  PYSHMEM_FN static constexpr u32 inline_count(u32 bytes) { return bytes ? 1 + (4 + bytes + 15) / 16 : 1; }

  // A write or a read of at least one byte.
  static constexpr u32 kDataSegmentWqeCount = 2;
  PYSHMEM_FN static Wqe with_data_segment(Opcode opcode, KeyedAddress remote, KeyedAddress local, u32 bytes) {
    Wqe wqe(opcode);
    wqe.set_remote(remote);
    wqe.set(1, data_segment(local, bytes));
    return wqe;
  }

  // An inline write that may complete as soon as it has left, and so promises nothing to what follows it.
  PYSHMEM_FN static Wqe posted_write(KeyedAddress remote, const void* data, u32 bytes) {
    Wqe wqe = write_inline(remote, data, bytes);
    wqe.opcode_ = Opcode::PostedWrite;
    return wqe;
  }

  // `bytes` is the packed size.
  PYSHMEM_FN static Wqe strided(bool writes, KeyedAddress remote, Strides strides, KeyedAddress local,
                                u32 bytes) {
    Wqe wqe(writes ? Opcode::StridedWrite : Opcode::StridedRead);
    wqe.set_remote(remote);
    wqe.set(1, segment(strides.run, strides.rows, strides.row_pitch, strides.plane_pitch));
    wqe.set(2, data_segment(local, bytes));
    return wqe;
  }

  // A list of runs, each of `run` bytes, that lie within `span` bytes of `remote`. `code` says what is done
  // to them. Only an access that fetches has results.
  PYSHMEM_FN static Wqe indexed(KeyedAddress remote, u32 span, u32 run, u32 code, KeyedAddress list,
                                u32 list_bytes, KeyedAddress results, u32 result_bytes) {
    Wqe wqe(Opcode::Indexed);
    wqe.set_remote(remote);
    wqe.set(1, segment(span, run, code, 0));
    wqe.set(2, data_segment(list, list_bytes));
    if (result_bytes) wqe.set(3, data_segment(results, result_bytes));
    return wqe;
  }

  // Makes the NIC read a byte here and send it nowhere. That pushes its earlier writes into that memory.
  PYSHMEM_FN static Wqe dump(KeyedAddress local) {
    Wqe wqe(Opcode::Dump);
    wqe.set(0, data_segment(local, 1));
    return wqe;
  }

  // The atomics end in a data segment for the old value, which `set_result_address` fills in.

  PYSHMEM_FN static Wqe fetch_add(KeyedAddress remote, u64 addend) {
    return atomic(Opcode::FetchAdd, 0, remote, segment(addend, u64{0}));
  }

  PYSHMEM_FN static Wqe compare_swap(KeyedAddress remote, u64 value, u64 compare) {
    return atomic(Opcode::CompareSwap, 0, remote, segment(value, compare));
  }

  // No carry leaves a bit that is set in `boundary`.
  PYSHMEM_FN static Wqe masked_add(KeyedAddress remote, u32 width, u64 addend, u64 boundary) {
    if (width == 8) return atomic(Opcode::MaskedAdd, kOpmodAtomic8, remote, segment(addend, boundary));
    return atomic(Opcode::MaskedAdd, kOpmodAtomic4, remote, segment(u32(addend), u32(boundary), 0, 0));
  }

  // If the bits in `compare_mask` equal those of `compare`, the bits in `mask` take those of `value`.
  PYSHMEM_FN static Wqe masked_swap(KeyedAddress remote, u32 width, u64 value, u64 mask, u64 compare,
                                    u64 compare_mask) {
    if (width == 4) {
      return atomic(Opcode::MaskedSwap, kOpmodAtomic4, remote,
                    segment(u32(value), u32(compare), u32(mask), u32(compare_mask)));
    }
    Wqe wqe = atomic(Opcode::MaskedSwap, kOpmodAtomic8, remote, segment(value, compare));
    wqe.set(2, segment(mask, compare_mask));
    wqe.set(3, data_segment({}, 8));
    return wqe;
  }

  // The modifier is the operation << 4 | the word's type. The old value comes back in host order.
  PYSHMEM_FN static Wqe typed_atomic(KeyedAddress remote, const AtomicCall& call) {
    Wqe wqe(Opcode::TypedAtomic, u8(u32(call.op) << 4 | u32(call.word)));
    wqe.set_remote(remote);
    wqe.set(1, segment(call.value, call.compare));
    wqe.set(2, data_segment({}, width_of(call.word)));
    return wqe;
  }

  PYSHMEM_FN bool is_atomic() const {
    return (opcode_ >= Opcode::CompareSwap && opcode_ <= Opcode::MaskedAdd) || opcode_ == Opcode::TypedAtomic;
  }

  // Such a WQE goes to no PE, and has no address vector.
  PYSHMEM_FN bool is_local() const { return opcode_ == Opcode::Nop || opcode_ == Opcode::Dump; }
  PYSHMEM_FN u32 pe() const { return pe_; }

  // Says where an atomic's old value, or a read's data, is to go.
  PYSHMEM_FN void set_result_address(KeyedAddress local) {
    const Segment place = data_segment(local, 0);
    PYSHMEM_UNROLL
    for (u32 i = 1; i < 4; ++i) {
      PYSHMEM_UNROLL
      for (u32 w = 1; w < 4; ++w) {
        if (i + 1 == count_) words_[4 * i + w] = place.word[w];
      }
    }
  }

  // Segments after the control segment and address vector.
  PYSHMEM_FN u32 count() const { return count_; }

  PYSHMEM_FN Segment body(u32 i) const {
    return {{words_[4 * i], words_[4 * i + 1], words_[4 * i + 2], words_[4 * i + 3]}};
  }

  PYSHMEM_FN Segment control(u64 index, u32 qpn, u32 segments, u8 flags) const {
    const u32 head = u32{opmod_} << 24 | u32(index & 0xffff) << 8 | static_cast<u32>(opcode_);
    return segment(head, qpn << 8 | segments, flags, immediate_);
  }

 private:
  PYSHMEM_FN explicit Wqe(Opcode opcode, u8 opmod = 0) : opcode_(opcode), opmod_(opmod) {
    // A word that some path leaves unset would hold a register from the kernel's very start.
    PYSHMEM_UNROLL
    for (u32 i = 0; kInKernel && i < 4 * kMaxBodySegments; ++i) words_[i] = 0;
  }

  PYSHMEM_FN void set(u32 i, Segment value) {
    PYSHMEM_UNROLL
    for (u32 w = 0; w < 4; ++w) words_[4 * i + w] = value.word[w];
    count_ = i + 1;
  }

  PYSHMEM_FN void set_remote(KeyedAddress remote) {
    set(0, address_segment(remote));
    pe_ = remote.pe;
  }

  PYSHMEM_FN static Wqe transfer(Opcode opcode, KeyedAddress remote, KeyedAddress local, u32 bytes) {
    Wqe wqe = with_data_segment(opcode, remote, local, bytes);
    if (!bytes) wqe.count_ = 1;  // A NIC reads a length of 0 as 2 GiB.
    return wqe;
  }

  PYSHMEM_FN static Wqe atomic(Opcode opcode, u8 opmod, KeyedAddress remote, Segment operands) {
    Wqe wqe(opcode, opmod);
    wqe.set_remote(remote);
    wqe.set(1, operands);
    wqe.set(2, data_segment({}, opmod == kOpmodAtomic4 ? 4 : 8));
    return wqe;
  }

  u32 words_[4 * kMaxBodySegments];  // set as far as count_
  u32 immediate_ = 0;
  Opcode opcode_;
  u8 opmod_;
  u8 count_ = 0;
  u32 pe_ = 0;
};

// The first 8 bytes of a WQE are what the doorbell register takes, and they determine the doorbell record.
PYSHMEM_FN u64 doorbell_value(Segment control) { return u64{control.word[1]} << 32 | control.word[0]; }

PYSHMEM_FN u32 doorbell_record(u64 doorbell) {
  const u32 index = big_endian(u32(doorbell)) >> 8;
  const u32 segments = big_endian(u32(doorbell >> 32)) & 0x3f;
  return big_endian((index + blocks_for(segments)) & 0xffff);
}

}  // namespace pyshmem::core
