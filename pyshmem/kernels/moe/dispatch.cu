// Sends each token once to every member that has one of its experts, and there copies it to their rows.
//
// Every block counts all of this PE's choices itself, so no block waits for another of its grid. The counts
// travel with the first round, and give each member the first row of every expert and sender.
#include "moe/share.cuh"

using namespace pyshmem;
using namespace pyshmem::core;

struct DispatchLaunch {
  Routing routing;
  RowPart parts[2];  // The second may have no bytes.
  const void* experts;
  const void* weights;
  int* offsets;
  u32 fingerprint;
  u32 target_rows;
  DataType type;     // of rows that have weights
  u32 wide_experts;  // They are int64, in place of int32.
  u32 repeats;       // The Routing is an earlier dispatch's, and is only read.
  u32 clears;        // Spare rows become zeros.
  u32 weighted;      // Each row is multiplied by its choice's weight.
};
static_assert(sizeof(Geometry) == 88 && sizeof(DispatchLaunch) == 168, "moe/_gpu.py packs these");

namespace {

// What a round sends to a member. It is the flag's note.
struct Cargo {
  u16 tokens : 6, rows : 10;
};

// One of these for each of a token's choices precedes it in a slot.
struct alignas(16) Envelope {
  u16 cell;  // of the receiver's `first_rows`, or Choice::kNone if the choice is for another member
  u16 place;
  u32 order;  // among the sender's choices of that expert
  u64 weight;
};

struct Route {
  static constexpr u8 kFollows = 0xff;

  u16 expert, owner;
  u8 place;
  u8 record;  // in the owner's slot, or kFollows unless this is the token's first choice for that owner
};

__shared__ u32 next_order[kMaxExperts];
// By this PE's expert and then by sender. Until the first round has come, it counts later tokens' choices.
__shared__ u32 first_rows[kMaxExperts + kMaxMembers];
__shared__ u32 most_tokens, batch_rows;

__shared__ Route routes[kMaxRoundChoices];  // the planner's own, for the choices of its round

// These have a part for each bank.
__shared__ Cargo all_cargoes[kMaxBankedMembers];
__shared__ u8 all_arrivals[kMaxBankedMembers];    // the tokens that have come from each member
__shared__ char* all_records[kMaxBankedChoices];  // where a choice has the movers write its token, or null
__shared__ u8 own_tokens[kMaxBanks][kMaxRoundTokens];  // those of the round that have an expert here

class Dispatch : TokenShare {
 public:
  PYSHMEM_FN Dispatch(const Link& link, const Geometry& geometry, const DispatchLaunch& args, u32 index)
      : TokenShare(link, geometry, args.routing, index),
        args_(args),
        serial_(args.repeats ? log().serial : load(&link.head().dispatches) + 1) {}

  // Counts the choices of each expert, into the head of its owner's first slot.
  PYSHMEM_FN bool prepare(bool allowed) const {
    const bool ok = healthy() & allowed;
    u32* const later = first_rows;
    each(geometry_.n_experts, [&](u32 expert) { next_order[expert] = later[expert] = 0; });
    if (threadIdx.x == 0) most_tokens = 0;
    all_movers(true);
    const u32 earlier = first_token(0) * top_k(), all = routing_.tokens * top_k();
    u32 bad = all;
    PYSHMEM_NO_UNROLL
    for (u32 first = threadIdx.x; first < all; first += kUnitsInFlight * kMoverThreads) {
      i64 experts[kUnitsInFlight];
      PYSHMEM_UNROLL
      for (u32 i = 0, choice = first; i < kUnitsInFlight; ++i, choice += kMoverThreads)
        experts[i] = choice < all ? expert_of(choice) : -1;
      PYSHMEM_UNROLL
      for (u32 i = 0, choice = first; i < kUnitsInFlight; ++i, choice += kMoverThreads) {
        if (u64(experts[i]) < geometry_.n_experts) {
          atomicAdd((choice < earlier ? next_order : later) + experts[i], 1);
        } else if (experts[i] != -1) {
          bad = choice;
        }
      }
    }
    if (!all_movers(ok && (bad == all || fail(Cause::BadExpert, bad / top_k(), expert_of(bad)))))
      return false;
    each(geometry_.n_experts, [&](u32 expert) {
      const u32 owner = geometry_.owner_of(expert);
      __stcg(expert_counts(link_.outgoing(0, owner)) + expert - geometry_.first_expert(owner),
             next_order[expert] + later[expert]);
    });
    return true;
  }

  PYSHMEM_FN void fetch(u32 round) const {
    const u32 first = first_token(round) * top_k();
    each_fetched(
        tokens_in(round) * top_k(), [&](u32 i) { return expert_of(first + i); },
        [&](u32 i, u64 expert) {
          routes[i] = {u16(expert),
                       expert < geometry_.n_experts ? u16(geometry_.owner_of(expert)) : Choice::kNone};
        });
  }

  PYSHMEM_FN void plan(u32 round) const {
    for (int to = lane_id(); to < members().size; to += 32) cargoes(round)[to] = {};
    __syncwarp();
    PYSHMEM_NO_UNROLL
    for (u32 token = 0; token < tokens_in(round); ++token) place_token(round, token);
  }

  PYSHMEM_FN void finish_plan(u32 round) const {
    PYSHMEM_NO_UNROLL
    for (u32 token = 0; token < tokens_in(round); ++token) write_envelopes(round, token);
  }

  template <class F>
  PYSHMEM_FN void with_mover(F f) const {
    f(*this);
  }

  PYSHMEM_FN void send(u32 round, Dealer& dealer) const {
    PYSHMEM_NO_UNROLL
    for (u32 index = 0; index < 2 && args_.parts[index].bytes; ++index)
      with_bytes(args_.parts[index].unit, SendRows{*this, round, index, dealer});
  }

  PYSHMEM_FN void signal(u32 round) const {
    const auto contents = [&](int to) {
      const Cargo cargo = cargoes(round)[to];
      return Link::Contents{record_start(cargo.tokens), bit_cast<u16>(cargo)};
    };
    link_.signal(round, contents, tokens(), serial_);
  }

  PYSHMEM_FN void take_note(u32 round, int from, u16 note) const {
    const Cargo cargo = bit_cast<Cargo>(note);
    arrivals(round)[from] = cargo.tokens;
    if (!args_.repeats) *logged_rows(round, from) = cargo.rows;
  }

  // Turns the members' counts into rows.
  PYSHMEM_FN u32 open() const {
    const u32 size = members().size, cells = own_experts() * size;
    each(size, [&](int from) { atomicMax(&most_tokens, u32(load(&link_.packet(0, from)->first))); });
    each(
        cells, [&](u32 i) { first_rows[i] = __ldcg(expert_counts(link_.incoming(0, i % size)) + i / size); },
        kThreads / 8);
    if (!all_movers(!args_.repeats || same_batch(serial_))) return 0;
    if (threadIdx.x < 32) scan(cells);
    all_movers(true);
    if (batch_rows > args_.target_rows)
      return fail(args_.repeats ? Cause::ShortOutputs : Cause::OverCapacity, args_.target_rows, batch_rows);
    const u32 rounds = larger((most_tokens + geometry_.round_tokens - 1) / geometry_.round_tokens, 1u);
    if (args_.repeats) return rounds;
    if (threadIdx.x == 0) log() = {serial_, rounds, batch_rows}, store(&link_.head().dispatches, serial_);
    each(index_ == 0 ? own_experts() + 1 : 0, [&](u32 expert) {
      args_.offsets[expert] = expert * size < cells ? first_rows[expert * size] : batch_rows;
    });
    return rounds;
  }

  PYSHMEM_FN void receive(u32 round, Dealer& dealer) const {
    if (args_.weighted)
      return with_floats(args_.type, args_.parts[0].unit, ReceiveRows{*this, round, 0, dealer});
    PYSHMEM_NO_UNROLL
    for (u32 index = 0; index < 2 && args_.parts[index].bytes; ++index)
      with_bytes(args_.parts[index].unit, ReceiveRows{*this, round, index, dealer});
  }

  PYSHMEM_FN void finish() const {
    if (args_.clears) fill_share(batch_rows, 0);
  }

  // The caller's kernels may run before the host learns of the failure. They must find no rows to work on,
  // and no gradient but NaN.
  PYSHMEM_FN void spoil() const {
    if (args_.weighted) fill_share(0, 0xff);
    if (index_ == 0 && !args_.repeats)
      each(own_experts() + 1, [&](u32 expert) { args_.offsets[expert] = 0; });
  }

 private:
  PYSHMEM_FN u32 own_experts() const {
    return geometry_.first_expert(members().rank + 1) - geometry_.first_expert(members().rank);
  }
  PYSHMEM_FN u32 part_start(u32 part) const {
    return geometry_.token_head_bytes + (part ? in_sectors(args_.parts[0].bytes) : 0);
  }
  PYSHMEM_FN u32 record_bytes() const { return part_start(1) + in_sectors(args_.parts[1].bytes); }
  PYSHMEM_FN u32 record_start(u32 number) const {
    return geometry_.slot_head_bytes + number * record_bytes();
  }
  PYSHMEM_FN static u32* expert_counts(char* slot) { return reinterpret_cast<u32*>(slot); }

  PYSHMEM_FN Cargo* cargoes(u32 round) const { return all_cargoes + link_.bank(round) * members().size; }
  PYSHMEM_FN u8* arrivals(u32 round) const { return all_arrivals + link_.bank(round) * members().size; }
  PYSHMEM_FN char** records(u32 round) const { return all_records + link_.bank(round) * round_choices(); }

  PYSHMEM_FN i64 expert_of(u32 choice) const {
    return args_.wide_experts ? __ldg(static_cast<const i64*>(args_.experts) + choice)
                              : __ldg(static_cast<const int*>(args_.experts) + choice);
  }

  // These have a lane for each of the token's choices.
  PYSHMEM_FN void place_token(u32 round, u32 token) const {
    const u32 i = token * top_k() + lane_id(), lower = (1u << lane_id()) - 1;
    const u32 owner = lane_id() < top_k() ? routes[i].owner : Choice::kNone;
    const u32 same_owner = __match_any_sync(kAllLanes, owner);
    const Cargo cargo = owner == Choice::kNone ? Cargo{} : cargoes(round)[owner];
    const bool leads = owner != Choice::kNone && !(same_owner & lower), own = owner == members().rank;
    __syncwarp();
    if (leads) cargoes(round)[owner] = {u16(cargo.tokens + 1), u16(cargo.rows + __popc(same_owner))};
    if (leads && own) own_tokens[round % kMaxBanks][cargo.tokens] = token;
    if (lane_id() < top_k()) {
      routes[i].place = cargo.rows + __popc(same_owner & lower);
      routes[i].record = leads ? cargo.tokens : Route::kFollows;
      records(round)[i] = leads && !own ? link_.outgoing(round, owner) + record_start(cargo.tokens) : nullptr;
    }
    __syncwarp();
  }

  PYSHMEM_FN void write_envelopes(u32 round, u32 token) const {
    const u32 i = token * top_k() + lane_id(), choice = first_token(round) * top_k() + i;
    const bool exists = lane_id() < top_k();
    const Route route = exists ? routes[i] : Route{0, Choice::kNone, 0, Route::kFollows};
    const bool chosen = route.owner != Choice::kNone;
    const int expert = chosen ? route.expert : -1;
    const u64 weight = exists ? load_weight(args_.weights, args_.type, choice) : 0;
    const u32 same_expert = __match_any_sync(kAllLanes, expert);
    const u32 earlier = __popc(same_expert & ((1u << lane_id()) - 1)),
              order = chosen ? next_order[expert] : 0;
    __syncwarp();
    if (chosen && !earlier) next_order[expert] = order + __popc(same_expert);
    if (exists && !args_.repeats)
      routing_.experts[choice] = expert, routing_.choices[choice] = {route.owner, route.place};
    const u16 cell = (expert - geometry_.first_expert(route.owner)) * members().size + members().rank;
    char* record = nullptr;
    if (route.record != Route::kFollows && !(record = records(round)[i]))
      record = link_.incoming(round, members().rank) + record_start(route.record);
    PYSHMEM_NO_UNROLL
    for (u32 leaders = __ballot_sync(kAllLanes, record != nullptr); leaders; leaders &= leaders - 1) {
      const int leader = __ffs(leaders) - 1;
      Pack* const to = reinterpret_cast<Pack*>(__shfl_sync(kAllLanes, reinterpret_cast<u64>(record), leader));
      const bool theirs = __shfl_sync(kAllLanes, u32{route.owner}, leader) == route.owner;
      const Envelope envelope{theirs ? cell : Choice::kNone, route.place, order + earlier, weight};
      if (exists) __stcg(to + lane_id(), bit_cast<Pack>(envelope));
    }
    __syncwarp();
  }

  struct SendRows {
    const Dispatch& self;
    u32 round, index;
    Dealer& dealer;

    template <class T, class U>
    PYSHMEM_FN void run() const {
      const RowPart& part = self.args_.parts[index];
      const u32 strips = Strip<T, U>::count(part.bytes);
      dealer.deal(self.tokens_in(round) * strips, [&](u32 task) {
        const u32 token = task / strips;
        char* const record =
            lane_id() < self.top_k() ? self.records(round)[token * self.top_k() + lane_id()] : nullptr;
        if (!__any_sync(kAllLanes, record != nullptr)) return;
        const char* const row = part.source + (self.first_token(round) + token) * part.source_pitch;
        Strip<T, U>(row, part.bytes, task % strips, Reuse::Soon)
            .store_to_each(record ? record + self.part_start(index) : nullptr, Reuse::Soon);
      });
    }
  };

  // One warp replaces each count by the sum of those before it.
  PYSHMEM_FN static void scan(u32 cells) {
    const u32 length = (cells + 31) / 32, begin = lane_id() * length, end = smaller(begin + length, cells);
    u32 own = 0;
    for (u32 i = begin; i < end; ++i) own += first_rows[i];
    u32 total = own;
    for (u32 hop = 1; hop < 32; hop *= 2) {
      const u32 below = __shfl_up_sync(kAllLanes, total, hop);
      if (lane_id() >= hop) total += below;
    }
    if (lane_id() == 31) batch_rows = total;
    for (u32 i = begin, row = total - own; i < end; ++i) {
      const u32 count = first_rows[i];
      first_rows[i] = row;
      row += count;
    }
  }

  template <class T, class U>
  PYSHMEM_FN void receive_strip(u32 round, u32 index, int from, u32 token, u32 number) const {
    const RowPart& part = args_.parts[index];
    const char* const record = link_.incoming(round, from) + record_start(token);
    Pack bits{Choice::kNone};
    if (lane_id() < top_k()) bits = __ldcg(reinterpret_cast<const Pack*>(record) + lane_id());
    const bool own = from == members().rank;
    const char* const source =
        own ? part.source + (first_token(round) + own_tokens[round % kMaxBanks][token]) * part.source_pitch
            : record + part_start(index);
    const Strip<T, U> strip(source, part.bytes, number, Reuse::Once);
    const Envelope envelope = bit_cast<Envelope>(bits);
    char* target = nullptr;
    if (envelope.cell != Choice::kNone) {
      const u32 row = first_rows[envelope.cell] + envelope.order;
      target = part.target + row * part.target_pitch;
      if (number == 0 && !args_.repeats) logged_rows(round, from)[1 + envelope.place] = row;
    }
    strip.store_to_each(target, Reuse::Once, envelope.weight);
    if (geometry_.lag && !own) strip.discard(source);
  }

  struct ReceiveRows {
    const Dispatch& self;
    u32 round, index;
    Dealer& dealer;

    template <class T, class U>
    PYSHMEM_FN void run() const {
      const u32 strips = Strip<T, U>::count(self.args_.parts[index].bytes);
      PYSHMEM_NO_UNROLL
      for (int from = 0; from < self.members().size; ++from) {
        dealer.deal(self.arrivals(round)[from] * strips, [&](u32 task) {
          self.receive_strip<T, U>(round, index, from, task / strips, task % strips);
        });
      }
    }
  };

  // Sets every byte of the channel's share of the target's rows from `first` on.
  PYSHMEM_FN void fill_share(u32 first, u8 value) const {
    const u32 rows = args_.target_rows - first;
    const u32 share = (rows + geometry_.team.channels - 1) / geometry_.team.channels;
    const u32 skipped = smaller(index_ * share, rows);
    for (const RowPart& part : args_.parts) {
      fill_rows(part.target + (first + skipped) * part.target_pitch, part.target_pitch,
                smaller(share, rows - skipped), part.bytes, part.unit, value);
    }
  }

  const DispatchLaunch& args_;
  const u32 serial_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    moe_dispatch(const __grid_constant__ DeviceHandle handle, const __grid_constant__ Geometry geometry,
                 const __grid_constant__ DispatchLaunch args) {
  run_channels<Dispatch>(handle, geometry, args);
}
