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
static_assert(sizeof(Geometry) == 80 && sizeof(DispatchLaunch) == 168, "moe/_gpu.py packs these");

namespace {

// What a round sends to a member. In the first round, the choices of each of its experts are counted next.
struct alignas(4) SlotHead {
  u16 tokens, rows;
};

// One of these for each of a token's choices precedes it in a slot.
struct alignas(16) Envelope {
  u16 expert;  // among the receiver's, or Choice::kNone if the choice is for another
  u16 place;
  u32 order;  // among the sender's choices of that expert
  u64 weight;
};

enum class Senders { Own, Others, All };

struct Route {
  Choice choice;
  u16 expert;
  u16 leads;  // It is its token's first choice for that owner.
  u32 order;
};

__shared__ u32 next_order[kMaxExperts];
// By this PE's expert and then by sender. Until the first exchange, it counts the choices of later tokens.
__shared__ u32 first_rows[kMaxExperts + kMaxMembers];
__shared__ SlotHead heads[kMaxMembers];  // what is sent to each member, and later what has come from it
__shared__ Route routes[kMaxRoundChoices];
__shared__ char* records[kMaxRoundChoices];  // where each choice's token lies in the outgoing slot
__shared__ u8 own_tokens[kMaxRoundTokens];   // those of the round that have an expert here
__shared__ u32 most_tokens, batch_rows;

class Dispatch : TokenShare {
 public:
  PYSHMEM_FN Dispatch(Channel& channel, const Geometry& geometry, const DispatchLaunch& args, u32 index)
      : TokenShare(channel, geometry, args.routing, index), args_(args) {}

  PYSHMEM_FN bool run() const {
    const u32 serial = args_.repeats ? log().serial : load(channel_.persistent_word()) + 1;
    if (!count_choices()) return false;
    u32 round = 0;
    do {
      route(round);
      send(round);
      const char* const inbox = next_inbox();
      const auto bytes = [&](int to) {
        return geometry_.slot_head_bytes + heads[to].tokens * record_bytes();
      };
      channel_.start_exchange(bytes, tokens(), serial);
      // Once the rows are laid out, this PE's own tokens move while the flags travel.
      PYSHMEM_NO_UNROLL
      for (Senders senders = round ? Senders::Own : Senders::All;; senders = Senders::Others) {
        if (senders != Senders::Own && !await_others(round, serial)) return false;
        receive(round, inbox, senders);
        if (senders != Senders::Own) break;
      }
      __syncthreads();
    } while (++round * geometry_.round_tokens < most_tokens);
    if (threadIdx.x == 0 && !args_.repeats) {
      log() = {serial, round, batch_rows};
      store(channel_.persistent_word(), serial);
    }
    if (args_.clears) clear_spare_rows();
    return true;
  }

  // The caller's kernels may run before the host learns of the failure, and must find no rows to work on.
  PYSHMEM_FN void spoil() const {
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
  PYSHMEM_FN static u32* expert_counts(char* slot) { return reinterpret_cast<u32*>(slot + sizeof(SlotHead)); }

  PYSHMEM_FN i64 expert_of(u32 choice) const {
    return args_.wide_experts ? __ldg(static_cast<const i64*>(args_.experts) + choice)
                              : __ldg(static_cast<const int*>(args_.experts) + choice);
  }

  PYSHMEM_FN bool count_choices() const {
    const bool ok = healthy();
    u32* const later = first_rows;
    each(geometry_.n_experts, [&](u32 expert) { next_order[expert] = later[expert] = 0; });
    if (threadIdx.x == 0) most_tokens = 0;
    __syncthreads();
    const u32 earlier = first_token(0) * top_k(), all = routing_.tokens * top_k();
    u32 bad = all;
    PYSHMEM_NO_UNROLL
    for (u32 first = threadIdx.x; first < all; first += kUnitsInFlight * kThreads) {
      i64 experts[kUnitsInFlight];
      PYSHMEM_UNROLL
      for (u32 i = 0, choice = first; i < kUnitsInFlight; ++i, choice += kThreads)
        experts[i] = choice < all ? expert_of(choice) : -1;
      PYSHMEM_UNROLL
      for (u32 i = 0, choice = first; i < kUnitsInFlight; ++i, choice += kThreads) {
        if (u64(experts[i]) < geometry_.n_experts) {
          atomicAdd((choice < earlier ? next_order : later) + experts[i], 1);
        } else if (experts[i] != -1) {
          bad = choice;
        }
      }
    }
    if (!__syncthreads_and(ok && (bad == all || fail(Cause::BadExpert, bad / top_k(), expert_of(bad)))))
      return false;
    each(geometry_.n_experts, [&](u32 expert) {
      const u32 owner = geometry_.owner_of(expert);
      __stcg(expert_counts(channel_.outgoing(owner)) + expert - geometry_.first_expert(owner),
             next_order[expert] + later[expert]);
    });
    return true;
  }

  PYSHMEM_FN void route(u32 round) const {
    const u32 first = first_token(round) * top_k(), count = tokens_in(round);
    each(members().size, [&](int to) { heads[to] = {}; });
    each(count * top_k(), [&](u32 i) {
      const u64 expert = expert_of(first + i);
      const bool chosen = expert < geometry_.n_experts;
      const u16 owner = chosen ? geometry_.owner_of(expert) : Choice::kNone;
      routes[i] = {{owner, 0}, u16(expert), false, 0};
      records[i] = chosen ? channel_.outgoing(owner) + geometry_.slot_head_bytes : nullptr;
      if (!args_.repeats) routing_.experts[first + i] = chosen ? int(expert) : -1;
    });
    __syncthreads();
    PYSHMEM_NO_UNROLL
    for (u32 token = 0; threadIdx.x < 32 && token < count; ++token) number_choices(token);
    __syncthreads();
  }

  // One warp, with a lane for each choice.
  PYSHMEM_FN void number_choices(u32 token) const {
    const u32 i = token * top_k() + lane_id(), lower = (1u << lane_id()) - 1;
    const bool chosen = lane_id() < top_k() && routes[i].choice.owner != Choice::kNone;
    const u32 lanes = __ballot_sync(kAllLanes, chosen);
    if (chosen) {
      Route route = routes[i];
      const u32 owner = route.choice.owner, order = next_order[route.expert];
      const u32 same_expert = __match_any_sync(lanes, u32{route.expert}),
                same_owner = __match_any_sync(lanes, owner);
      const SlotHead head = heads[owner];
      __syncwarp(lanes);
      route.order = order + __popc(same_expert & lower);
      route.choice.place = head.rows + __popc(same_owner & lower);
      route.leads = !(same_owner & lower);
      routes[i] = route;
      records[i] += head.tokens * record_bytes();
      if (!(same_expert & lower)) next_order[route.expert] = order + __popc(same_expert);
      if (route.leads) heads[owner] = {u16(head.tokens + 1), u16(head.rows + __popc(same_owner))};
      if (route.leads && owner == members().rank) own_tokens[head.tokens] = token;
    }
    __syncwarp();
  }

  struct SendRows {
    const Dispatch& self;
    u32 round, index;

    template <class T, class U>
    PYSHMEM_FN void run() const {
      const RowPart& part = self.args_.parts[index];
      const u32 strips = Strip<T, U>::count(part.bytes), tasks = self.tokens_in(round) * strips;
      PYSHMEM_NO_UNROLL
      for (u32 task = threadIdx.x / 32; task < tasks; task += kWarps) {
        const u32 token = task / strips, i = token * self.top_k() + lane_id();
        const bool sends =
            lane_id() < self.top_k() && routes[i].leads && routes[i].choice.owner != self.members().rank;
        if (!__any_sync(kAllLanes, sends)) continue;
        const char* const row = part.source + (self.first_token(round) + token) * part.source_pitch;
        Strip<T, U>(row, part.bytes, task % strips, Reuse::Soon)
            .store_to_each(sends ? records[i] + self.part_start(index) : nullptr, Reuse::Soon);
      }
    }
  };

  PYSHMEM_FN void send(u32 round) const {
    const u32 first = first_token(round) * top_k(), choices = tokens_in(round) * top_k();
    each(members().size,
         [&](int to) { __stcg(reinterpret_cast<u32*>(channel_.outgoing(to)), bit_cast<u32>(heads[to])); });
    if (!args_.repeats) each(choices, [&](u32 i) { routing_.choices[first + i] = routes[i].choice; });
    each(choices * top_k(), [&](u32 pair) {
      const u32 leader = pair / top_k(), k = pair % top_k(), i = leader / top_k() * top_k() + k;
      if (!routes[leader].leads) return;
      const Route route = routes[i];
      const u32 owner = routes[leader].choice.owner;
      const Envelope envelope{
          route.choice.owner == owner ? u16(route.expert - geometry_.first_expert(owner)) : Choice::kNone,
          route.choice.place, route.order, load_weight(args_.weights, args_.type, first + i)};
      __stcg(reinterpret_cast<Pack*>(records[leader]) + k, bit_cast<Pack>(envelope));
    });
    PYSHMEM_NO_UNROLL
    for (u32 index = 0; index < 2 && args_.parts[index].bytes; ++index)
      with_bytes(args_.parts[index].unit, SendRows{*this, round, index});
  }

  PYSHMEM_FN bool await_others(u32 round, u32 serial) const {
    if (!channel_.finish_exchange()) return false;
    each(members().size, [&](int from) {
      heads[from] = bit_cast<SlotHead>(load(reinterpret_cast<const u32*>(channel_.incoming(from))));
      if (!args_.repeats) *logged_rows(round, from) = heads[from].rows;
    });
    if (round == 0) return lay_out(serial);
    __syncthreads();
    return true;
  }

  // Turns the members' counts into rows.
  PYSHMEM_FN bool lay_out(u32 serial) const {
    const u32 size = members().size, cells = own_experts() * size;
    each(
        size, [&](int from) { atomicMax(&most_tokens, u32(load(&channel_.packets()[from].first))); },
        kThreads / 8);
    each(
        cells, [&](u32 i) { first_rows[i] = __ldcg(expert_counts(channel_.incoming(i % size)) + i / size); },
        kThreads / 4);
    if (!__syncthreads_and(!args_.repeats || same_batch(serial))) return false;
    if (threadIdx.x < 32) scan(cells);
    __syncthreads();
    if (batch_rows > args_.target_rows)
      return fail(args_.repeats ? Cause::ShortOutputs : Cause::OverCapacity, args_.target_rows, batch_rows);
    if (index_ == 0 && !args_.repeats) {
      each(own_experts() + 1, [&](u32 expert) {
        args_.offsets[expert] = expert * size < cells ? first_rows[expert * size] : batch_rows;
      });
    }
    return true;
  }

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
  PYSHMEM_FN void receive_strip(u32 round, u32 index, int from, const char* record, u32 token,
                                u32 number) const {
    const RowPart& part = args_.parts[index];
    Pack bits{Choice::kNone};
    if (lane_id() < top_k()) bits = __ldcg(reinterpret_cast<const Pack*>(record) + lane_id());
    const char* const source =
        from == members().rank ? part.source + (first_token(round) + own_tokens[token]) * part.source_pitch
                               : record + part_start(index);
    const Strip<T, U> strip(source, part.bytes, number, Reuse::Once);
    const Envelope envelope = bit_cast<Envelope>(bits);
    char* target = nullptr;
    if (envelope.expert != Choice::kNone) {
      const u32 row = first_rows[envelope.expert * members().size + from] + envelope.order;
      target = part.target + row * part.target_pitch;
      if (number == 0 && !args_.repeats) logged_rows(round, from)[1 + envelope.place] = row;
    }
    strip.store_to_each(target, Reuse::Once, envelope.weight);
  }

  struct ReceiveRows {
    const Dispatch& self;
    u32 round, index;
    const char* inbox;
    Senders senders;

    template <class T, class U>
    PYSHMEM_FN void run() const {
      const u32 strips = Strip<T, U>::count(self.args_.parts[index].bytes);
      const auto count = [&](int from) {
        const bool skipped = senders == (from == self.members().rank ? Senders::Others : Senders::Own);
        return skipped ? 0 : heads[from].tokens * strips;
      };
      deal_to_warps(self.members(), count, [&](int from) {
        const char* const first = inbox + from * self.channel_.slot_bytes + self.geometry_.slot_head_bytes;
        return [=, *this](u32 task) {
          const u32 token = task / strips;
          self.receive_strip<T, U>(round, index, from, first + token * self.record_bytes(), token,
                                   task % strips);
        };
      });
    }
  };

  PYSHMEM_FN void receive(u32 round, const char* inbox, Senders senders) const {
    if (args_.weighted)
      return with_floats(args_.type, args_.parts[0].unit, ReceiveRows{*this, round, 0, inbox, senders});
    PYSHMEM_NO_UNROLL
    for (u32 index = 0; index < 2 && args_.parts[index].bytes; ++index)
      with_bytes(args_.parts[index].unit, ReceiveRows{*this, round, index, inbox, senders});
  }

  PYSHMEM_FN void clear_spare_rows() const {
    const u32 spare = args_.target_rows - batch_rows;
    const u32 share = (spare + geometry_.team.channels - 1) / geometry_.team.channels;
    const u32 skipped = smaller(index_ * share, spare);
    for (const RowPart& part : args_.parts) {
      fill_rows(part.target + (batch_rows + skipped) * part.target_pitch, part.target_pitch,
                smaller(share, spare - skipped), part.bytes, part.unit, 0);
    }
  }

  const DispatchLaunch& args_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    moe_dispatch(DeviceHandle handle, const __grid_constant__ Geometry geometry,
                 const __grid_constant__ DispatchLaunch args) {
  run_channels<Dispatch>(handle, geometry, args);
}
