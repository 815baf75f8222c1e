// What the library keeps at the start of the GPU heap: barrier flags, each team's channels, and off the
// direct path, the bounce buffer.
#pragma once

#include <pyshmem/detail/rma/launches.h>

#include <algorithm>
#include <optional>
#include <vector>

namespace pyshmem::core {

// The SMs that every PE may hold.
struct SmBudget {
  u32 share;    // for a short time
  u32 waiting;  // while it waits for a peer without limit; fewer if other jobs share the GPU
};

// How a team's memory is divided.
struct TeamLayout {
  u16* list;    // room for `Members::list`
  i64* counts;  // room for an alltoallv's sent and expected counts, if they come from the host
  GpuTeam all;
  GpuTeam bulk;  // more channels, for Stage::Bulk; the same as `all` if there are none
  std::optional<GpuHierarchy> hierarchy;
  u32 sm_share;
};

struct GpuLayout {
  static constexpr u64 kControl = 4096;
  // Every copy of the engine's has a fixed cost, so its messages are larger. The odd MiB is for the channels'
  // headers, or a message of a power of two would need one more round.
  static constexpr u64 kDirectWorld = 21 << 20, kQueuedWorld = 65 << 20;
  // The first teams that a program makes, such as those of a device mesh, carry most of its traffic.
  static constexpr int kFirstMediumSlot = 10;
  static constexpr u64 kLargeTeam = 8 << 20, kMediumTeam = 1 << 20, kSmallTeam = 64 << 10;
  static_assert(sizeof(DeviceControl) <= kControl);

  static constexpr u64 team_offset(int slot, bool direct) {
    const auto among = [&](int first, int end) -> u64 { return std::clamp(slot, first, end) - first; };
    return kControl + among(0, 1) * (direct ? kDirectWorld : kQueuedWorld) +
           among(1, kFirstMediumSlot) * kLargeTeam + among(kFirstMediumSlot, kFirstSmallSlot) * kMediumTeam +
           among(kFirstSmallSlot, kMaxTeams) * kSmallTeam;
  }
  static constexpr u64 team_bytes(int slot, bool direct) {
    return team_offset(slot + 1, direct) - team_offset(slot, direct);
  }
  static constexpr u64 bounce_offset() { return team_offset(kMaxTeams, false); }
  static constexpr u64 bytes(bool direct) {
    return team_offset(kMaxTeams, direct) + (direct ? 0 : sizeof(Bounce));
  }

  // `direct` is whether the whole job is. PEs with the same number in `cliques` reach each other by stores.
  static TeamLayout team(char* heap, Members members, int slot, bool direct, SmBudget sms,
                         const std::vector<int>& cliques);
};

}  // namespace pyshmem::core
