#include "gpu_layout.h"

#include <bit>

namespace pyshmem::core {
namespace {

// Through queue pairs, few large WQEs beat many small. A hierarchy needs more blocks for its work on the
// host.
constexpr u32 kDirectChannels = 64, kQueuedChannels = 4, kHierarchyChannels = 16;
constexpr u64 kMinChannelBytesPerMember = 4096;
constexpr u32 kWarpTaggedBytes = 32 * kTaggedPackBytes;

constexpr u64 round_down(u64 bytes, u64 unit) { return bytes / unit * unit; }

u32 channels_in(u64 bytes, int members, u32 at_most) {
  return std::bit_floor(
      std::clamp<u64>(bytes / (kMinChannelBytesPerMember * members), 1, std::max(at_most, 1u)));
}

// A block that waits for its twin holds an SM, however small it is, and a PE that is late needs whole SMs for
// its other kernels. So the world keeps to a PE's share. Other teams take so few that two of them fit beside
// it: the more PEs share a GPU, the less the late one's share can spare for each.
u32 most_blocks(int slot, u32 sms) {
  if (!slot) return sms;
  return sms / (slot < GpuLayout::kFirstMediumSlot && sms >= 32 ? 8 : 16);
}

GpuTeam divide(Members members, char* memory, u64 bytes, u32 channels, bool direct, bool tagged) {
  const u32 channel_bytes = round_down(bytes / channels, 256);
  const u32 room = (channel_bytes - channel_header_bytes(members.size)) / (2 * members.size);  // in each bank
  const u32 tagged_slot_bytes =
      tagged && members.size <= kMaxTaggedMembers
          ? std::min<u32>(round_down(room / 5, kWarpTaggedBytes), kCollectiveThreads * kTaggedPackBytes)
          : 0;
  const u32 slot_bytes = (room - tagged_slot_bytes) / (direct ? 1 : 2);
  // Two phases halve a slot, and each half must hold whole packs, or better, whole cache lines.
  const u32 unit = slot_bytes >= 8192 ? 1024 : 2 * kPackBytes;
  return {members, memory, channels, channel_bytes, tagged_slot_bytes, u32(round_down(slot_bytes, unit)),
          direct};
}

// How many ranks in a row share a clique, if the whole team is made of such runs, and otherwise 1.
int ranks_per_clique(Members members, const std::vector<int>& cliques) {
  const auto clique = [&](int rank) { return cliques[members.pe(rank)]; };
  int run = 1;
  while (run < members.size && clique(run) == clique(0)) ++run;
  for (int rank = 0; rank < members.size; ++rank) {
    if (clique(rank) != clique(rank - rank % run)) return 1;
  }
  return members.size % run ? 1 : run;
}

}  // namespace

TeamLayout GpuLayout::team(char* heap, Members members, int slot, bool direct, SmBudget sms,
                           const std::vector<int>& cliques) {
  char* memory = heap + team_offset(slot, direct);
  const int size = members.size, per_host = ranks_per_clique(members, cliques);
  TeamLayout layout{reinterpret_cast<u16*>(memory + 2 * size * sizeof(i64)),
                    reinterpret_cast<i64*>(memory),
                    {},
                    {},
                    {},
                    sms.share};
  if (members.list) members.list = layout.list;
  const u64 tables = round_down(size * (2 * sizeof(i64) + sizeof(u16)) + 255, 256);
  u64 bytes = team_bytes(slot, direct) - tables;
  memory += tables;

  const u32 blocks = most_blocks(slot, sms.waiting);
  if (per_host > 1 && per_host < size) {
    const u64 quarter = round_down(bytes / 4, 256);
    const u32 channels = channels_in(quarter, size, std::min(blocks, kHierarchyChannels));
    const int host = members.rank / per_host, place = members.rank % per_host;
    const Members on_host{members.start + host * per_host * members.stride, members.stride, per_host, place,
                          members.list};
    const Members on_rail{members.start + place * members.stride, members.stride * per_host, size / per_host,
                          host, members.list};
    layout.hierarchy = {divide(on_host, memory, quarter, channels, true, false),
                        divide(on_rail, memory + quarter, quarter, channels, false, false)};
    memory += 2 * quarter, bytes -= 2 * quarter;
  }
  const bool all_reach = per_host == size;
  const u32 bulk_blocks = std::bit_floor(std::min(sms.share, kDirectChannels));
  const bool has_bulk = all_reach && slot < kFirstMediumSlot && blocks < bulk_blocks;
  if (has_bulk) bytes = round_down(bytes / 2, 256);
  const u32 channels =
      channels_in(bytes, size, std::min(blocks, all_reach ? kDirectChannels : kQueuedChannels));
  layout.bulk = layout.all = divide(members, memory, bytes, channels, all_reach, all_reach);
  if (has_bulk) {
    const u32 bulk_channels = channels_in(bytes, size, bulk_blocks);
    layout.bulk = divide(members, memory + bytes, bytes, bulk_channels, true, false);
  }
  return layout;
}

}  // namespace pyshmem::core
