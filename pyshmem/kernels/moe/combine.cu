// Returns the experts' rows to their tokens' PEs, which sum them in the order of the choices.
#include "moe/share.cuh"

using namespace pyshmem;
using namespace pyshmem::core;

struct CombineLaunch {
  Routing routing;
  RowPart part;
  const void* weights;  // or null, for ones
  char* kept;           // if not null, gets the row of each choice
  u64 kept_pitch;
  u32 fingerprint;
  u32 source_rows;
  DataType type;
};
static_assert(sizeof(CombineLaunch) == 112, "moe/_gpu.py packs it");

namespace {

struct alignas(16) Term {
  const char* row;
  u64 weight;
};

// A thread loads a group of a token's terms at once. Groups are filled up with rows of zeros, which also
// stand for the choices of no expert, since a test for each term would leave too few instructions for the
// sums.
constexpr u32 kMaxGroup = 8;
__device__ Pack zeros[kMaxRowBytes / kPackBytes];

__shared__ u32 row_counts[kMaxMembers];  // what the round sends to each member
__shared__ Term terms[2 * kMaxRoundChoices];

class Combine : TokenShare {
 public:
  PYSHMEM_FN Combine(Channel& channel, const Geometry& geometry, const CombineLaunch& args, u32 index)
      : TokenShare(channel, geometry, args.routing, index), args_(args), part_(args.part) {}

  PYSHMEM_FN bool run() const {
    const Log dispatch = log();
    bool fine = healthy();  // Another batch's rows make a wrong sum, but are within bounds.
    u32 round = 0;
    do {
      each(members().size,
           [&](int to) { row_counts[to] = to == members().rank ? 0 : *logged_rows(round, to); });
      if (!__syncthreads_and(fine)) return false;
      if (dispatch.rows > args_.source_rows)
        return fail(Cause::ShortOutputs, args_.source_rows, dispatch.rows);
      with_bytes(part_.unit, SendRows{*this, round});
      channel_.start_exchange([&](int to) { return row_counts[to] * pitch(); }, 0, dispatch.serial);
      find_terms(round);
      if (!channel_.finish_exchange()) return false;
      if (round == 0) fine = same_batch(dispatch.serial);
      with_floats(args_.type, part_.unit, SumRows{*this, round});
    } while (++round < dispatch.rounds);
    return fine;
  }

  // The host may read the result before it learns of the failure, and then finds NaN.
  PYSHMEM_FN void spoil() const {
    fill_rows(part_.target + first_token(0) * part_.target_pitch, part_.target_pitch, tokens(), part_.bytes,
              part_.unit, 0xff);
  }

 private:
  PYSHMEM_FN u32 pitch() const { return in_sectors(part_.bytes); }

  struct SendRows {
    const Combine& self;
    u32 round;

    template <class T, class U>
    PYSHMEM_FN void run() const {
      const RowPart& part = self.part_;
      const u32 strips = Strip<T, U>::count(part.bytes);
      const auto count = [&](int to) { return row_counts[to] * strips; };
      deal_to_warps(self.members(), count, [&](int to) {
        const u32* rows = self.logged_rows(round, to) + 1;
        char* slot = self.channel_.outgoing(to);
        stop_hoisting(rows, slot);
        return [=, &part](u32 task) {
          const u32 place = task / strips;
          Strip<T, U>(part.source + __ldg(rows + place) * part.source_pitch, part.bytes, task % strips,
                      Reuse::Once)
              .store(slot + place * in_sectors(part.bytes), Reuse::Soon);
        };
      });
    }
  };

  PYSHMEM_FN u32 group() const { return top_k() <= 2 ? 2 : top_k() <= 4 ? 4 : kMaxGroup; }
  PYSHMEM_FN u32 terms_per_token() const { return (top_k() + group() - 1) & -group(); }

  // The last threads do this, while the first ones wait for the flags.
  PYSHMEM_FN void find_terms(u32 round) const {
    const u32 i = kThreads - 1 - threadIdx.x;
    if (i >= tokens_in(round) * terms_per_token()) return;
    terms[i] = {reinterpret_cast<const char*>(zeros), 0};
    const u32 k = i % terms_per_token(), choice = (first_token(round) + i / terms_per_token()) * top_k() + k;
    if (k >= top_k()) return;
    const auto [owner, place] = routing_.choices[choice];
    const u64 weight = load_weight(args_.weights, args_.type, choice);
    if (owner == members().rank) {
      terms[i] = {part_.source + logged_rows(round, owner)[1 + place] * part_.source_pitch, weight};
    } else if (owner != Choice::kNone) {
      terms[i] = {next_inbox() + owner * channel_.slot_bytes + place * pitch(), weight};
    }
  }

  template <class T, class U, u32 Group>
  PYSHMEM_FN void sum_rows(u32 round) const {
    const u32 units = part_.bytes / sizeof(U), count = terms_per_token(), first = first_token(round);
    const Cached once(Reuse::Once);
    each(tokens_in(round) * units, [&](u32 i) {
      const u32 token = i / units, at = i % units * sizeof(U);
      Sums<T, U> sums;
      PYSHMEM_NO_UNROLL
      for (u32 done = 0; done < count; done += Group) {
        const Term* const term = terms + token * count + done;
        U held[Group];
        PYSHMEM_UNROLL
        for (u32 k = 0; k < Group; ++k) held[k] = load_unit<U>(once, term[k].row + at);
        if (args_.kept) {
          char* kept = args_.kept + ((first + token) * top_k() + done) * args_.kept_pitch + at;
          PYSHMEM_UNROLL
          for (u32 k = 0; k < Group; ++k, kept += args_.kept_pitch) {
            if (done + k < top_k()) store_unit(once, kept, held[k]);
          }
        }
        PYSHMEM_UNROLL
        for (u32 k = 0; k < Group; ++k) sums.add(held[k], term[k].weight);
      }
      store_unit(once, part_.target + (first + token) * part_.target_pitch + at, sums.rounded());
    });
  }

  struct SumRows {
    const Combine& self;
    u32 round;

    template <class T, class U>
    PYSHMEM_FN void run() const {
      if (self.group() == 2) return self.sum_rows<T, U, 2>(round);
      self.group() == 4 ? self.sum_rows<T, U, 4>(round) : self.sum_rows<T, U, kMaxGroup>(round);
    }
  };

  const CombineLaunch& args_;
  const RowPart& part_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    moe_combine(DeviceHandle handle, const __grid_constant__ Geometry geometry,
                const __grid_constant__ CombineLaunch args) {
  run_channels<Combine>(handle, geometry, args);
}
