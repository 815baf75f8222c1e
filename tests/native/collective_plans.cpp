// Every team that a job can make has a layout and plans that stay within its memory and cover the message.
#include <random>

#include "csrc/rma/stream/collective_plan.h"
#include "expect.h"

using namespace pyshmem;
using namespace pyshmem::core;

namespace {

char* const kHeap = reinterpret_cast<char*>(u64{1} << 40);

char* end_of(const GpuTeam& team) {
  const u64 banks =
      2 * team.members.size * (team.tagged_slot_bytes + team.slot_bytes * (team.direct ? 1 : 2));
  EXPECT(channel_header_bytes(team.members.size) + banks <= team.channel_bytes);
  EXPECT(team.slot_bytes >= 2 * kPackBytes && reinterpret_cast<u64>(team.memory) % 256 == 0);
  return team.memory + u64{team.channels} * team.channel_bytes;
}

void check_layout(const TeamLayout& layout, int slot, bool direct, u32 waiting_sms) {
  EXPECT(reinterpret_cast<char*>(layout.counts) == kHeap + GpuLayout::team_offset(slot, direct));
  char* used = reinterpret_cast<char*>(layout.list + (layout.all.members.size + 3) / 4 * 4);
  if (layout.hierarchy) {
    const auto& [host, rail] = *layout.hierarchy;
    EXPECT(used <= host.memory && host.channels == rail.channels && host.channels <= waiting_sms);
    EXPECT(host.members.pe(host.members.rank) == layout.all.members.pe(layout.all.members.rank));
    EXPECT(rail.members.pe(rail.members.rank) == layout.all.members.pe(layout.all.members.rank));
    EXPECT(end_of(host) <= rail.memory);
    used = end_of(rail);
  }
  EXPECT(used <= layout.all.memory && layout.all.channels <= waiting_sms);
  EXPECT(layout.bulk.memory == layout.all.memory || end_of(layout.all) <= layout.bulk.memory);
  EXPECT(end_of(layout.bulk) <= kHeap + GpuLayout::team_offset(slot + 1, direct));
}

void check_plan(const TeamLayout& layout, Collective kind, DataType type, u64 bytes) {
  CollectiveLaunch args{};
  args.kind = kind, args.data_type = type, args.operands.bytes = bytes;
  const CollectivePlan plan = plan_collective(layout, args);
  const GpuTeam& team = layout.all;
  EXPECT(plan.blocks && plan.threads <= kCollectiveThreads && plan.shared_bytes <= 48 << 10);
  if (plan.kernel == CollectiveKernel::Hierarchical) {
    const auto& [host, rail] = args.hierarchy;
    EXPECT(plan.blocks <= host.channels && args.step && args.step % kPackBytes == 0);
    EXPECT(args.step * (kind == Collective::Broadcast ? 1 : rail.members.size) <= host.slot_bytes);
    EXPECT(args.step * (is_reduction(kind) ? widening(type) : 1) <= rail.slot_bytes);
    return;
  }
  EXPECT(plan.blocks <= team.channels);
  const bool staged = plan.kernel == CollectiveKernel::Staged;
  if (staged)
    EXPECT(args.bulk.direct && args.bulk.channels <= std::min(layout.bulk.channels, plan.bulk_blocks));
  if (staged || plan.kernel == CollectiveKernel::Streamed) {
    const u32 slot_bytes = (staged ? args.bulk : team).slot_bytes,
              channels = staged ? args.bulk.channels : plan.blocks;
    EXPECT(args.step && args.step % kPackBytes == 0 && args.step * (1 + args.two_phases) <= slot_bytes);
    const u64 tile = u64{args.step} * (args.two_phases ? team.members.size : 1);
    EXPECT((channels - 1) * tile < std::max<u64>(bytes, 1));
  } else if (plan.kernel != CollectiveKernel::Uneven) {
    const u64 each = plan.threads * kPackBytes;
    EXPECT(team.direct && plan.threads * kTaggedPackBytes <= team.tagged_slot_bytes);
    EXPECT((plan.blocks - 1) * each < bytes && bytes <= plan.blocks * each);
  }
}

}  // namespace

int main() {
  std::mt19937_64 random(0);
  const auto pick = [&](std::initializer_list<int> choices) {
    return choices.begin()[random() % choices.size()];
  };
  for (int turn = 0; turn < 20'000; ++turn) {
    const int slot = pick({0, 1, 9, 10, 63, 64, kMaxTeams - 1});
    const int most = slot < kFirstSmallSlot ? kMaxPes : kMaxSmallSlotMembers;
    const int size = std::min(most, pick({1, 2, 3, 4, 6, 8, 9, 64, 72, 1023, kMaxPes}));
    const int per_host = pick({1, 2, 3, 8, 32, 512, kMaxPes});
    std::vector<int> cliques(size);
    for (int pe = 0; pe < size; ++pe) cliques[pe] = pe / per_host;
    const bool direct = per_host >= size && random() % 2;
    const Members members{size - 1, -1, size, int(random() % size)};
    const u32 share = pick({1, 8, 33, 66, 132}), waiting = std::min<u32>(share, pick({1, 3, 16, 132}));
    const TeamLayout layout = GpuLayout::team(kHeap, members, slot, direct, {share, waiting}, cliques);
    check_layout(layout, slot, direct, waiting);
    for (u32 kind = u32(Collective::Broadcast); kind <= u32(Collective::ExclusiveScan); ++kind)
      check_plan(layout, Collective(kind), DataType(random() % 14), random() >> (27 + random() % 37) >> 1);
  }
}
