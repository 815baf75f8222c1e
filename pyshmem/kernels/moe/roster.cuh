// Which block serves which channel, such that a call needs only a few SMs to finish.
//
// A block that waits for a member holds an SM, which that member, or a kernel that it awaits, may need. So
// only the grid's first few blocks, the keepers, wait for as long as it takes. The others, the helpers, leave
// a channel whose first round gets no answer. Each keeper goes through its part of the channels, the lowest
// first, and serves those that a helper has left or has not come to.
//
// A GPU starts a grid's blocks in order. So once a helper has the answer, all members' keepers are running,
// and it can wait for the later rounds.
#pragma once

#include "moe/link.cuh"

namespace pyshmem::core {

// It lies in shared memory. Its slow paths are out of line, since the kernels have no registers to spare.
class Roster {
 public:
  struct Turn {
    u32 channel;   // past the last, if the block is done
    bool resumed;  // A helper has announced the first round.
  };

  // One thread calls this. The grid has a block for each channel, or a multiple of `keepers`, of which each
  // has at most 32 channels.
  PYSHMEM_FN void start(const GpuTeam& team, u32 keepers) {
    turn_ = {blockIdx.x}, keepers_ = keepers, hurried_ = false;
    if (!is_helper()) unsettled_ = (kAllLanes >> (31 - (team.channels - 1 - blockIdx.x) / keepers)) - 1;
  }

  // One warp finds the next turn.
  PYSHMEM_FN void advance(const GpuTeam& team) {
    if (!is_helper()) return find_unserved(team);
    if (lane_id() == 0) turn_.channel += gridDim.x;
  }

  PYSHMEM_FN Turn turn() const { return turn_; }
  PYSHMEM_FN bool is_helper() const { return blockIdx.x >= keepers_; }

  // A helper starts each turn with this, and must write nothing if a keeper has taken the channel over.
  PYSHMEM_FN static bool claim(const Link& link) { return atomicMax(&link.head().claim, kTaken) == kFree; }

  // It then does one of these.
  PYSHMEM_FN static void stay(const Link& link) { store(&link.head().claim, u32{kServed}); }
  PYSHMEM_FN static void leave(const Link& link) {
    fence(FenceScope::Gpu);
    store(&link.head().claim, u32{load(&link.head().claim) == kTaken ? kLeft : kFree});
  }

  // A helper's wait for the first round. Those that start just after one has run out share its fate, or they
  // would hold the free SMs for as long again.
  class Patience {
   public:
    PYSHMEM_FN explicit Patience(const GpuTeam& team) : team_(team) {}

    PYSHMEM_FN bool has_run_out() { return ++polls_ % kPollsPerCheck == 0 && is_late(); }

   private:
    static constexpr u32 kPollsPerCheck = 64;
    static constexpr u64 kSharedNs = 2'000'000;

    PYSHMEM_COLD bool is_late() {
      u64* const ran_out_at = &Link::head(team_, 0).ran_out_at;
      const u64 now = clock_ns();
      if (!start_) start_ = now;
      if (now - start_ < kPatienceNs) return now - load(ran_out_at) < kSharedNs;
      store(ran_out_at, now);
      return true;
    }

    const GpuTeam& team_;
    u32 polls_ = 0;
    u64 start_ = 0;
  };

 private:
  // A helper and a keeper both visit a channel's claim. Whichever is last makes it free for the next launch.
  enum Claim : u32 { kFree, kTaken, kServed, kLeft, kTakenOver };
  static constexpr u64 kPatienceNs = 20'000'000;

  // A lane watches each of the keeper's channels. The wait is bounded, as a helper's is.
  PYSHMEM_COLD void find_unserved(const GpuTeam& team) {
    const u32 channel = blockIdx.x + lane_id() * keepers_;
    const bool own = channel % gridDim.x == blockIdx.x;
    u32* const claim = &Link::head(team, channel).claim;
    const u64 start = clock_ns();
    u32 unsettled = unsettled_;
    PYSHMEM_NO_UNROLL
    for (bool found = false; unsettled && !found;) {
      const u32 seen = unsettled >> lane_id() & 1 && !own ? load_acquire(claim) : kFree;
      unsettled &= ~__ballot_sync(kAllLanes, seen == kServed);
      if (lane_id() + 1 == __ffs(unsettled)) {
        found = own || seen == kLeft ||
                (seen == kFree && (hurried_ |= clock_ns() - start > kPatienceNs) &&
                 atomicCAS(claim, kFree, kTakenOver) == kFree);
        if (found) turn_ = {channel, seen == kLeft}, unsettled_ = unsettled & (unsettled - 1);
      }
      if (seen == kServed || (found && seen == kLeft)) store(claim, u32{kFree});
      found = __any_sync(kAllLanes, found);
    }
    if (!unsettled && lane_id() == 0) turn_ = {team.channels};
  }

  Turn turn_;
  u32 keepers_;
  u32 unsettled_;  // a bit for each of a keeper's channels that it may yet have to serve
  bool hurried_;   // It has waited in vain for a helper to start.
};

}  // namespace pyshmem::core
