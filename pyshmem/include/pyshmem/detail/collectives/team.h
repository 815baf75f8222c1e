// What the host and kernels both need to know of a team and its collectives.
#pragma once

#include <pyshmem/detail/collectives/tree.h>

namespace pyshmem::core {

// A team's scratch memory lies at the same place on all its members, which its slot gives. Only all PEs
// together can allocate, so every slot's is set aside at the start, and the later slots are small.
constexpr int kMaxTeams = 512, kFirstSmallSlot = 64;
constexpr int kMaxSmallSlotMembers = 64;

// A team's PEs: evenly spaced ones of the job or, if there is a `list`, evenly spaced entries of that.
struct Members {
  int start, stride, size;
  int rank;  // this PE's
  const u16* list = nullptr;

  PYSHMEM_FN int pe(int member) const {
    const int at = start + member * stride;
    return list ? list[at] : at;
  }
};

// clang-format off
enum class Collective : u32 {
  Nothing, Broadcast, Collect, FCollect, AllToAll, AllToAllV,
  Reduce, ReduceScatter, InclusiveScan, ExclusiveScan,
};
// clang-format on

PYSHMEM_FN constexpr bool is_reduction(Collective kind) { return kind >= Collective::Reduce; }

// Whether members learn the sizes of each other's pieces only during the call.
PYSHMEM_FN constexpr bool is_uneven(Collective kind) {
  return kind == Collective::Collect || kind == Collective::AllToAllV;
}

// How many members, from rank 0 on, contribute to a rank's result of a reduction.
PYSHMEM_FN constexpr int contributors(Collective kind, int rank, int members) {
  return kind == Collective::InclusiveScan ? rank + 1 : kind == Collective::ExclusiveScan ? rank : members;
}

// How a collective's operands divide into blocks, each of which is what one PE has for another.
struct CollectiveShape {
  bool block_per_receiver;  // The source has one for each member.
  bool block_per_sender;    // The target has one for each member, all of one size.
  bool rooted;              // Only one member sends.
};

PYSHMEM_FN constexpr CollectiveShape shape_of(Collective kind) {
  return {kind == Collective::AllToAll || kind == Collective::ReduceScatter,
          kind == Collective::AllToAll || kind == Collective::FCollect, kind == Collective::Broadcast};
}

// The contiguous operands of a collective.
struct Operands {
  char* target;
  const char* source;
  u64 bytes;     // the size of what one PE has for another
  u64 capacity;  // the size of the target
  // Whether peers may access an operand in place: it is symmetric, and the other operand does not overlap it.
  bool target_accessible, source_accessible;
};

// The rows that an alltoallv sends to each member, and receives from each.
struct RowCounts {
  u64 row_bytes;
  u64 source_rows, target_rows;
  const i64* sent;
  i64* received;        // may be null
  const i64* expected;  // If not null, any other `received` fails the job.
};

// A team's memory in the GPU heap: a channel for each block that can take part in a collective.
//
// A channel holds its epoch, and two banks each of flag packets, tagged slots and slots, with one of each to
// receive from every member. Unless the team is direct, two more banks of slots are for sending.
struct GpuTeam {
  Members members;
  char* memory;
  u32 channels;
  u32 channel_bytes, tagged_slot_bytes, slot_bytes;
  bool direct;  // Loads and stores reach between all members.
};

// Through queue pairs, a reduction's second phase must save a block about this much to be worth its round
// trip.
constexpr u64 kMinSavedBytes = 512 << 10;

// A flag, and the two words that travel with it.
struct alignas(32) FlagPacket {
  u64 first, second;
  u64 flag;  // epoch << 32 | fingerprint; stored last
};

// The size of a channel's epoch and flag packets.
PYSHMEM_FN u32 channel_header_bytes(int members) {
  return (128 + 2 * members * u32(sizeof(FlagPacket)) + 127) / 128 * 128;
}

PYSHMEM_FN constexpr u64 mix(u64 hash, u64 value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

}  // namespace pyshmem::core
