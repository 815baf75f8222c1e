// What dispatch and combine share.
//
// Each PE's tokens are divided among a dispatcher's channels. A block serves one channel at a time, and waits
// only for the same channel of the other members, as roster.cuh arranges. A round of a channel moves the
// rows of its next few tokens, through slots that have room for any routing of them.
#pragma once

#include "moe/rows.cuh"

namespace pyshmem::core {

// As in moe/_geometry.py.
constexpr u32 kMaxExperts = 4096, kMaxMembers = 1024, kMaxRoundTokens = 32, kMaxRoundChoices = 256;
// The members, and a round's choices, times the banks.
constexpr u32 kMaxBankedMembers = 2 * kMaxMembers, kMaxBankedChoices = 2 * kMaxRoundChoices;
constexpr u32 kMaxRowBytes = 32 << 10;  // of a combine's pass
constexpr u32 kSectorBytes = 32;

// The same for all of a dispatcher's calls.
struct Geometry {
  GpuTeam team;
  u32 n_experts, top_k;
  u32 round_tokens;
  u32 lag;               // 0 or 1, as in link.cuh
  u32 log_words;         // of each channel
  u32 slot_head_bytes;   // before a dispatch's first token
  u32 token_head_bytes;  // before each token's rows
  u32 keepers;           // as in roster.cuh

  // Experts are dealt as by numpy.array_split.
  PYSHMEM_FN u32 first_expert(u32 member) const {
    const u32 members = team.members.size;
    return member * (n_experts / members) + smaller(member, n_experts % members);
  }
  PYSHMEM_FN u32 owner_of(u32 expert) const {
    const u32 members = team.members.size, each = n_experts / members, larger_ones = n_experts % members;
    return expert < larger_ones * (each + 1) ? expert / (each + 1) : (expert - larger_ones) / each;
  }
};

// A choice of an expert, as its token's PE remembers it.
struct alignas(4) Choice {
  static constexpr u16 kNone = 0xffff;

  u16 owner;
  u16 place;  // among the round's rows from that owner
};

// What a channel did in a dispatch. For each round and sender there follow a count, and that many rows.
struct Log {
  u32 serial;  // the dispatch's number
  u32 rounds;
  u32 rows;  // of the whole batch
};

// Where a dispatch sent its rows. It is private memory, which belongs to the batch.
struct Routing {
  u32* logs;
  int* experts;
  Choice* choices;
  u32 tokens;
  u32 share;  // The channels take this many each, in turn.
};

// The same columns of a source and a target.
struct RowPart {
  const char* source;
  u64 source_pitch;
  char* target;
  u64 target_pitch;
  u32 bytes;
  u32 unit;  // the widest access that all of them allow
};

PYSHMEM_FN u32 in_sectors(u32 bytes) { return (bytes + kSectorBytes - 1) / kSectorBytes * kSectorBytes; }

__shared__ Pipeline pipeline;
__shared__ Roster roster;

// A channel, with its share of this PE's tokens.
class TokenShare {
 protected:
  PYSHMEM_FN TokenShare(const Link& link, const Geometry& geometry, const Routing& routing, u32 index)
      : link_(link), geometry_(geometry), routing_(routing), index_(index) {}

  PYSHMEM_FN const Members& members() const { return geometry_.team.members; }
  PYSHMEM_FN u32 top_k() const { return geometry_.top_k; }
  PYSHMEM_FN u32 round_choices() const { return geometry_.round_tokens * top_k(); }

  PYSHMEM_FN u32 start_of(u32 index) const { return smaller(index * routing_.share, routing_.tokens); }
  PYSHMEM_FN u32 tokens() const { return start_of(index_ + 1) - start_of(index_); }
  PYSHMEM_FN u32 first_token(u32 round) const { return start_of(index_) + round * geometry_.round_tokens; }
  PYSHMEM_FN u32 tokens_in(u32 round) const {
    return smaller(tokens() - smaller(round * geometry_.round_tokens, tokens()), geometry_.round_tokens);
  }

  PYSHMEM_FN Log& log() const { return *reinterpret_cast<Log*>(log_words()); }
  PYSHMEM_FN u32* logged_rows(u32 round, int member) const {
    const u64 list = u64{round} * members().size + member;
    return log_words() + sizeof(Log) / sizeof(u32) + list * (1 + round_choices());
  }

  // The movers' threads share a loop. Short ones that start from different threads wait for their loads at
  // the same time.
  template <class F>
  PYSHMEM_FN static void each(u32 count, F f, u32 first_thread = 0) {
    PYSHMEM_NO_UNROLL
    for (u32 i = (threadIdx.x + kMoverThreads - first_thread) % kMoverThreads; i < count; i += kMoverThreads)
      f(i);
  }

  // A warp calls `use(i, fetch(i))` for each number, with several fetches in flight.
  template <class Fetch, class Use>
  PYSHMEM_FN static void each_fetched(u32 count, Fetch fetch, Use use) {
    constexpr u32 kInFlight = 4;
    PYSHMEM_NO_UNROLL
    for (u32 first = lane_id(); first < count; first += 32 * kInFlight) {
      decltype(fetch(0)) held[kInFlight] = {};
      PYSHMEM_UNROLL
      for (u32 k = 0; k < kInFlight; ++k) {
        if (first + 32 * k < count) held[k] = fetch(first + 32 * k);
      }
      PYSHMEM_UNROLL
      for (u32 k = 0; k < kInFlight; ++k) {
        if (first + 32 * k < count) use(first + 32 * k, held[k]);
      }
    }
    __syncwarp();
  }

  // After a failure a Routing may hold anything, and a flag might pair this call with a peer's earlier one.
  PYSHMEM_FN bool healthy() const { return link_.guard()->cached_ok(); }

  PYSHMEM_FN bool fail(Cause cause, int pe, u64 detail) const {
    return link_.guard()->report(cause, pe, detail), false;
  }

  // Each member's first flag packet says which dispatch its Routing is of. Only some movers find a
  // difference.
  PYSHMEM_FN bool same_batch(u32 serial) const {
    bool same = true;
    const auto compare = [&](int member) {
      if (load(&link_.packet(0, member)->second) != serial)
        same = fail(Cause::OtherBatch, members().pe(member), 0);
    };
    each(members().size, compare, kMoverThreads - 32);
    return same;
  }

  const Link& link_;
  const Geometry& geometry_;
  const Routing& routing_;
  const u32 index_;

 private:
  PYSHMEM_FN u32* log_words() const { return routing_.logs + u64{index_} * geometry_.log_words; }
};

// Runs a TokenShare of this kind for each of the block's turns.
template <class Kind, class Launch>
PYSHMEM_FN void run_channels(const DeviceHandle& handle, const Geometry& geometry, const Launch& args) {
  if (threadIdx.x == 0) roster.start(geometry.team, smaller(geometry.keepers, gridDim.x));
  __syncthreads();
  PYSHMEM_NO_UNROLL
  for (Roster::Turn turn; (turn = roster.turn()).channel < geometry.team.channels;) {
    const u32 index = warp_uniform(turn.channel);
    const Link link(handle, geometry.team, geometry.lag, index, args.fingerprint);
    const Kind share(link, geometry, args, index);
    pipeline.reset();
    __syncthreads();
    if (__syncthreads_and(pipeline.run(share, link, geometry.lag, roster, turn.resumed))) {
      share.finish();
    } else if (!__syncthreads_and(roster.is_helper() && !pipeline.was_answered())) {
      share.spoil();
    } else if (threadIdx.x == 0) {
      Roster::leave(link);
    }
  }
}

}  // namespace pyshmem::core
