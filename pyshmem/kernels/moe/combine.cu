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

// A round's part of the log is copied if it fits, which spares the movers a trip to memory. That is done
// before its bank is free.
constexpr u32 kMaxCopiedWords = 256, kCopies = 2 * kMaxBanks;
__shared__ u32 copied_lists[kCopies][kMaxCopiedWords];

// These have a part for each bank. The planner works out the addresses, since the movers are short of
// instructions.
__shared__ Term all_terms[2 * kMaxBankedChoices];
__shared__ char* all_slots[kMaxBankedMembers];

class Combine : TokenShare {
 public:
  PYSHMEM_FN Combine(const Link& link, const Geometry& geometry, const CombineLaunch& args, u32 index)
      : TokenShare(link, geometry, args.routing, index), args_(args), part_(args.part), dispatch_(log()) {}

  PYSHMEM_FN bool prepare(bool allowed) const {
    return (healthy() & allowed) && (dispatch_.rows <= args_.source_rows ||
                                     fail(Cause::ShortOutputs, args_.source_rows, dispatch_.rows));
  }

  PYSHMEM_FN void fetch(u32 round) const {
    if (!copies_lists()) return;
    const u32* const lists = logged_rows(round, 0);
    each_fetched(
        list_words(), [&](u32 i) { return __ldg(lists + i); },
        [&](u32 i, u32 word) { copied_lists[round % kCopies][i] = word; });
  }

  PYSHMEM_FN void plan(u32 round) const {
    PYSHMEM_NO_UNROLL
    for (int to = lane_id(); to < members().size; to += 32) slots(round)[to] = link_.outgoing(round, to);
  }

  // Finds the terms of the round's sums.
  PYSHMEM_FN void finish_plan(u32 round) const {
    struct Chosen {
      u32 choice;  // Its bits are taken apart later, since that waits for the load.
      u64 weight;
    };
    const auto fetch = [&](u32 i) {
      const u32 k = i % terms_per_token(),
                choice = (first_token(round) + i / terms_per_token()) * top_k() + k;
      if (k >= top_k()) return Chosen{bit_cast<u32>(Choice{Choice::kNone})};
      return Chosen{__ldg(reinterpret_cast<const u32*>(routing_.choices) + choice),
                    load_weight(args_.weights, args_.type, choice)};
    };
    each_fetched(tokens_in(round) * terms_per_token(), fetch, [&](u32 i, Chosen chosen) {
      const auto [owner, place] = bit_cast<Choice>(chosen.choice);
      Term term{reinterpret_cast<const char*>(zeros), 0};
      if (owner == members().rank) {
        term = {part_.source + list(round, owner)[1 + place] * part_.source_pitch, chosen.weight};
      } else if (owner != Choice::kNone) {
        term = {link_.incoming(round, owner) + place * pitch(), chosen.weight};
      }
      terms(round)[i] = term;
    });
  }

  template <class F>
  PYSHMEM_FN void with_mover(F f) const {
    with_floats(args_.type, part_.unit, ChooseMover<F>{*this, f});
  }

  PYSHMEM_FN void signal(u32 round) const {
    link_.signal(
        round, [&](int to) { return Link::Contents{*list(round, to) * pitch()}; }, 0, dispatch_.serial);
  }

  PYSHMEM_FN void take_note(u32, int, u16) const {}

  // Another batch's rows make a wrong sum, but are within bounds, so the other movers need not wait for this.
  PYSHMEM_FN u32 open() const {
    return __all_sync(kAllLanes, same_batch(dispatch_.serial)) ? dispatch_.rounds : 0;
  }

  PYSHMEM_FN void finish() const {}

  // The host may read the result before it learns of the failure, and then finds NaN.
  PYSHMEM_FN void spoil() const {
    fill_rows(part_.target + first_token(0) * part_.target_pitch, part_.target_pitch, tokens(), part_.bytes,
              part_.unit, 0xff);
  }

 private:
  PYSHMEM_FN u32 pitch() const { return in_sectors(part_.bytes); }

  PYSHMEM_FN u32 list_words() const { return members().size * (1 + round_choices()); }
  PYSHMEM_FN bool copies_lists() const { return list_words() <= kMaxCopiedWords; }

  // The count of the round's rows from a member, and those rows.
  PYSHMEM_FN const u32* list(u32 round, int member) const {
    return (copies_lists() ? copied_lists[round % kCopies] : logged_rows(round, 0)) +
           member * (1 + round_choices());
  }

  PYSHMEM_FN char** slots(u32 round) const { return all_slots + link_.bank(round) * members().size; }

  template <class U>
  PYSHMEM_FN void send_rows(u32 round, Dealer& dealer) const {
    using Bits = Strip<Bytes, U>;
    const u32 strips = Bits::count(part_.bytes);
    PYSHMEM_NO_UNROLL
    for (int i = 0; i < members().size - 1; ++i) {
      const int to = nth_peer(members(), i);
      const u32* const rows = list(round, to);
      dealer.deal(*rows * strips, [&](u32 task) {
        const u32 place = task / strips;
        Bits(part_.source + rows[1 + place] * part_.source_pitch, part_.bytes, task % strips, Reuse::Once)
            .store(slots(round)[to] + place * pitch(), Reuse::Soon);
      });
    }
  }

  PYSHMEM_FN u32 group() const { return top_k() <= 2 ? 2 : top_k() <= 4 ? 4 : kMaxGroup; }
  PYSHMEM_FN u32 terms_per_token() const { return (top_k() + group() - 1) & -group(); }
  PYSHMEM_FN Term* terms(u32 round) const { return all_terms + link_.bank(round) * 2 * round_choices(); }

  template <class T, class U, u32 Group>
  PYSHMEM_FN void sum_unit(const Term* term, u32 token, u32 at) const {
    const Cached once(Reuse::Once);
    Sums<T, U> sums;
    PYSHMEM_NO_UNROLL
    for (u32 done = 0; done < top_k(); done += Group, term += Group) {
      U held[Group];
      PYSHMEM_UNROLL
      for (u32 k = 0; k < Group; ++k) held[k] = load_unit<U>(once, term[k].row + at);
      if (args_.kept) {
        char* kept = args_.kept + (token * top_k() + done) * args_.kept_pitch + at;
        PYSHMEM_UNROLL
        for (u32 k = 0; k < Group; ++k, kept += args_.kept_pitch) {
          if (done + k < top_k()) store_unit(once, kept, held[k]);
        }
      }
      PYSHMEM_UNROLL
      for (u32 k = 0; k < Group; ++k) sums.add(held[k], term[k].weight);
    }
    store_unit(once, part_.target + token * part_.target_pitch + at, sums.rounded());
  }

  // The lanes that have summed a line of each of a token's terms discard those that came through slots.
  PYSHMEM_FN void discard_terms(const Term* term, u32 at) const {
    constexpr u32 kLanes = kLineBytes / kPackBytes;
    PYSHMEM_NO_UNROLL
    for (u32 k = lane_id() % kLanes; k < top_k(); k += kLanes) {
      if (link_.holds(term[k].row)) discard_line(term[k].row + (at & -kLineBytes));
    }
  }

  template <class T, class U, u32 Group>
  PYSHMEM_FN void sum_rows(u32 round, Dealer& dealer) const {
    const u32 units = part_.bytes / sizeof(U), all = tokens_in(round) * units;
    const bool discards = sizeof(U) == kPackBytes && geometry_.lag && part_.bytes % kLineBytes == 0;
    dealer.deal((all + 31) / 32, [&](u32 task) {
      const u32 i = task * 32 + lane_id(), token = i / units, at = i % units * sizeof(U);
      const Term* const term = terms(round) + token * terms_per_token();
      if (i < all) sum_unit<T, U, Group>(term, first_token(round) + token, at);
      __syncwarp();
      if (i < all && discards) discard_terms(term, at);
    });
  }

  template <class T, class U, u32 Group>
  struct Mover {
    const Combine& self;

    PYSHMEM_FN void send(u32 round, Dealer& dealer) const { self.send_rows<U>(round, dealer); }
    PYSHMEM_FN void receive(u32 round, Dealer& dealer) const { self.sum_rows<T, U, Group>(round, dealer); }
  };

  template <class F>
  struct ChooseMover {
    const Combine& self;
    F f;

    template <class T, class U>
    PYSHMEM_FN void run() const {
      // Rows that are not in packs are slow anyway, and each case takes time to compile.
      if constexpr (sizeof(U) == kPackBytes) {
        // There are too few registers for a full group's float64 weights.
        if constexpr (sizeof(T) < 8) {
          if (self.group() == kMaxGroup) return f(Mover<T, U, kMaxGroup>{self});
        }
        if (self.group() >= 4) return f(Mover<T, U, 4>{self});
      }
      f(Mover<T, U, 2>{self});
    }
  };

  const CombineLaunch& args_;
  const RowPart& part_;
  const Log dispatch_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    moe_combine(const __grid_constant__ DeviceHandle handle, const __grid_constant__ Geometry geometry,
                const __grid_constant__ CombineLaunch args) {
  run_channels<Combine>(handle, geometry, args);
}
