// How a block runs a channel's rounds. Three warps plan them, announce them and await them, and the rest move
// rows. A mover waits for no other, so memory stays busy even with rounds small enough to stay in L2.
#pragma once

#include "moe/roster.cuh"

namespace pyshmem::core {

constexpr u32 kThreads = 1024, kWarps = kThreads / 32, kMovers = kWarps - 3, kMoverThreads = 32 * kMovers;
constexpr u32 kMaxBanks = 4;

// Tells the compiler that all lanes have this value, which spares them a register.
PYSHMEM_FN u32 warp_uniform(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  return value;
#endif
}

// A count of rounds, which one warp raises and others wait for.
class Progress {
 public:
  PYSHMEM_FN void reset() { word_ = 0; }
  PYSHMEM_FN void reach(u32 rounds) {
    __syncwarp();
    if (lane_id() == 0)
      asm volatile("st.release.cta.shared.u32 [%0], %1;" : : "r"(address()), "r"(rounds) : "memory");
  }
  PYSHMEM_FN void end_at(u32 rounds) { reach(rounds | kEnded); }

  // False if the count ends without that round. Only the poller waits for another PE, and its wait is
  // bounded.
  PYSHMEM_FN bool includes(u32 round) const {
    for (u32 seen;; back_off(kSleepNs)) {
      asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(seen) : "r"(address()) : "memory");
      if (seen > round) return (seen & ~kEnded) > round;
    }
  }

 private:
  static constexpr u32 kEnded = 1u << 31, kSleepNs = 32;

  PYSHMEM_FN u32 address() const { return __cvta_generic_to_shared(&word_); }

  u32 word_;
};

// Deals tasks to the movers in turn. The turn carries over, so that they all get as many.
class Dealer {
 public:
  template <class Work>
  PYSHMEM_FN void deal(u32 tasks, Work work) {
    PYSHMEM_NO_UNROLL
    for (; next_ < tasks; next_ += kMovers) work(next_);
    next_ -= tasks;
  }

 private:
  u32 next_ = threadIdx.x / 32;
};

// A barrier of the movers, which returns whether all their threads passed true.
PYSHMEM_FN bool all_movers(bool condition) {
  u32 all;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.and.pred p, 1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(all)
      : "r"(u32{condition}), "n"(kMoverThreads)
      : "memory");
  return all;
}

// Runs the steps of a `Call`:
//
//   prepare(allowed)                  The movers. If any thread passes or returns false, nothing is sent.
//   fetch(round)                      The planner, ahead of time. The round's bank may be in use.
//   plan(round), finish_plan(round)   The planner. The bank is free. The movers send after the first, and the
//                                     second follows `prepare`.
//   with_mover(f)                     The movers. It passes `f` an object for the rows' type, which has:
//     send(round, dealer)
//     receive(round, dealer)
//   signal(round)                     The signaller, once the round is planned and sent.
//   take_note(round, member, note)    The poller, for each flag.
//   open()                            The movers, once round 0 has come. Returns the rounds, or 0 on failure.
class Pipeline {
 public:
  // A barrier of the block must come between this and `run`.
  PYSHMEM_FN void reset() {
    if (threadIdx.x == 0)
      prepared_.reset(), agreed_.reset(), planned_.reset(), finished_.reset(), refilled_.reset(),
          arrived_.reset();
  }

  // Whether the first round came, once `run` has ended.
  PYSHMEM_FN bool was_answered() const { return arrived_.includes(0); }

  // It has failed if any thread says so. The poller finds the block's next turn while the movers finish.
  template <class Call>
  PYSHMEM_FN bool run(const Call& call, const Link& link, u32 lag, Roster& roster, bool resumed) {
    const u32 warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);  // The compiler now knows it to be uniform.
    if (warp < kMovers)
      return move(call, lag, threadIdx.x != 0 || !roster.is_helper() || Roster::claim(link));
    if (warp == kMovers) {
      const bool ok = poll(call, link, roster.is_helper(), resumed);
      roster.advance(link.team());
      return ok;
    }
    warp == kMovers + 1 ? plan(call, lag) : signal(call, resumed);
    return true;
  }

 private:
  // Round r + 2 is planned only after this PE's own flag for r has come, so two barriers will do.
  PYSHMEM_FN static u32 barrier_of(u32 round) { return 2 + round % 2; }
  PYSHMEM_FN static void report_sent(u32 round) {
    __syncwarp();
    asm volatile("barrier.arrive %0, %1;" : : "r"(barrier_of(round)), "n"(kMoverThreads + 32) : "memory");
  }
  PYSHMEM_FN static void await_sent(u32 round) {
    __syncwarp();
    asm volatile("barrier.sync %0, %1;" : : "r"(barrier_of(round)), "n"(kMoverThreads + 32) : "memory");
  }

  template <class Call>
  PYSHMEM_FN void plan(const Call& call, u32 lag) {
    u32 round = 0;
    do {
      call.fetch(round);
      if (round > lag && !arrived_.includes(round - lag - 1)) break;
      call.plan(round);
      planned_.reach(round + 1);
      if (!prepared_.includes(0)) break;
      call.finish_plan(round);
      finished_.reach(++round);
    } while (agreed_.includes(round));
    planned_.end_at(round), finished_.end_at(round);
  }

  // A resumed channel fills its first slots again, with the same bytes. It must not post them again, since no
  // flag would then tell when they have left. For the poller, `refilled_` takes the place of this PE's own
  // flag.
  template <class Call>
  PYSHMEM_FN void signal(const Call& call, bool resumed) {
    for (u32 round = 0; finished_.includes(round); ++round) {
      await_sent(round);
      round == 0 && resumed ? refilled_.reach(1) : call.signal(round);
    }
  }

  template <class Call>
  PYSHMEM_FN bool poll(const Call& call, const Link& link, bool helps, bool resumed) {
    u32 round = 0;
    Roster::Patience patience(link.team());
    const auto take = [&](int member, u16 note) { call.take_note(round, member, note); };
    const auto gives_up = [&] { return helps && round == 0 && patience.has_run_out(); };
    bool ok = prepared_.includes(0) && (!resumed || refilled_.includes(0));
    while (ok && (ok = link.await(round, take, gives_up))) {
      arrived_.reach(++round);
      if (helps && round == 1 && lane_id() == 0) Roster::stay(link);
      if (!agreed_.includes(round)) break;
    }
    arrived_.end_at(round);
    return ok;
  }

  template <class Call>
  PYSHMEM_FN bool move(const Call& call, u32 lag, bool allowed) {
    bool ok = all_movers(call.prepare(allowed));
    if (threadIdx.x < 32) prepared_.end_at(ok);
    if (ok) call.with_mover([&](const auto& mover) { ok = move_rounds(call, mover, lag); });
    return ok;
  }

  // Even after a failure, every round that has been planned is sent, since the signaller waits for that.
  template <class Call, class Mover>
  PYSHMEM_FN bool move_rounds(const Call& call, const Mover& mover, u32 lag) {
    Dealer dealer;
    bool ok;
    PYSHMEM_NO_UNROLL
    for (u32 step = 0;; ++step) {
      const bool sends = planned_.includes(step);
      if (sends) mover.send(step, dealer), report_sent(step);
      if (step == 0) {
        const u32 rounds = arrived_.includes(0) ? call.open() : 0;
        if (threadIdx.x < 32) agreed_.end_at(rounds);
        ok = rounds > 0;
      }
      if (step < lag) continue;
      if (arrived_.includes(step - lag)) {
        if (ok) mover.receive(step - lag, dealer);
      } else if (!sends) {
        return ok;
      }
    }
  }

  Progress prepared_, agreed_, planned_, finished_, refilled_, arrived_;
};

}  // namespace pyshmem::core
