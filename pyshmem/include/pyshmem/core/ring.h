// The send queue and completion queue of one mlx5 queue pair, shared by any number of threads.
//
// A post is four steps: reserve, write, publish in order, ring. Indices count 64-byte blocks and never
// wrap; only the wire format is 16-bit. At all times  done <= ready <= reserved.
#pragma once

#include "cqe.h"
#include "watch.h"
#include "wqe.h"

namespace pyshmem::core {

constexpr u32 kMinDepth = 8;      // A reservation is at most a quarter of the ring, and a WQE two blocks.
constexpr u32 kMaxDepth = 32768;  // Half the range of the 16-bit index.

enum PostFlags : u32 {
  kSignal = 1,  // ask for a CQE
  kDefer = 2,   // do not ring
  kFence = 4,   // start only after all earlier WQEs have finished
  kAwait = 8,   // return only on completion
  kFetch = 16,  // likewise, with the result of an atomic or a small read
};

// What the ring remembers of the WQE that starts at a block.
struct BlockNote {
  u32 blocks;  // its length, which a CQE does not give
  u32 held;    // a lock on the block's result slot
};

struct RingMemory {
  Segment* wqes;                 // `depth` blocks
  Cqe* cqes;                     // `cq_depth` entries
  u32* record;                   // the send word of the doorbell record
  u32* cq_record;                // the CQ's consumer count
  u64* doorbell;                 // the register
  Segment* results;              // a slot for each block, and one more for results that nobody reads
  BlockNote* notes;              // one for each block
  const AddressVector* address;  // null on an RC queue pair
  u32 depth, cq_depth, qpn, result_key;
  int pe;
  Reach reach;  // System, unless all that the NIC reads is in GPU memory
};

struct Counters {
  u64 wqes, doorbells, cqes, quiets, bytes_put, bytes_got;
};

// The outcome of a post; false once the job has failed.
struct Receipt {
  bool ok;
  u64 low, high;  // the bytes fetched
};

struct alignas(256) Ring {
  RingMemory memory;

  alignas(64) u64 reserved;
  u64 fence_asked;  // 1 + `ready` at the latest fence()

  // Written by whoever's turn it is to publish.
  alignas(64) u64 ready;
  u64 signaled;     // where the last WQE that asked for a CQE ends
  u64 fence_given;  // 1 + where the last fenced WQE starts
  u64 latest;       // the doorbell value of the last WQE

  u32 ringers;
  u64 rung;  // the doorbell value last written

  alignas(64) u64 done;
  u64 consumed;  // CQEs
  u32 poller;

  Counters counters;

  // Lanes of a warp that post together reserve, publish and ring once.
  template <class Watch>
  PYSHMEM_COLD Receipt post(Watch* watch, Wqe wqe, u32 flags) {
    const RingMemory at = memory;
    const u32 blocks = blocks_for(segments_of(at, wqe));
    const Lanes lanes(reinterpret_cast<u64>(this) | blocks << 5 | flags, at.depth / 4 / blocks);
    const u32 total = lanes.size() * blocks;

    bool fenced = lanes.last() && (flags & kFence || load(&fence_asked) > load(&fence_given));
    const u64 start = lanes.from_last(lanes.last() ? reserve(watch, total) : 0);
    if (start == kRefused) return {};
    fenced = lanes.from_last(fenced);
    const u64 index = start + lanes.rank() * blocks, end = start + total;

    // A CQE twice a lap keeps room coming, however few the callers ask for.
    const bool signal_last = flags & (kSignal | kAwait | kFetch) || (start ^ end) >= at.depth / 2;
    const bool signal = flags & kSignal || (signal_last && lanes.last());
    const u32 slot = flags & kFetch ? index & (at.depth - 1) : at.depth;
    if (flags & kFetch || wqe.is_atomic())
      wqe.deliver_to({reinterpret_cast<u64>(at.results + slot), at.result_key});
    const bool held = !(flags & kFetch) || hold(watch, &at.notes[slot].held);
    if (!lanes.all(held)) return {};
    const u8 control = (signal ? kControlSignaled : 0) | (fenced && index == start ? kControlFence : 0);
    const u64 doorbell = write(at, index, wqe, control);

    fence(at.reach);  // Each producer fences for itself, because another may ring for it.
    lanes.sync();
    bool ok = true;
    if (lanes.last()) {
      ok = publish(watch, start, end, doorbell, signal_last, fenced);
      if (ok) tally(&counters.wqes, lanes.size());
      if (ok && !(flags & kDefer)) ring();
      if (ok && flags & (kAwait | kFetch)) ok = await(watch, end, Awaited::Completion);
    }
    if (!lanes.from_last(ok)) return {};
    if (!(flags & kFetch)) return {true, 0, 0};

    const u64* result = reinterpret_cast<const u64*>(at.results + slot);
    const Receipt receipt{true, load(result), load(result + 1)};
    unlock(&at.notes[slot].held);
    return receipt;
  }

  // Step 1. Takes `blocks` of the ring, at most a quarter, and waits until the NIC has let go of them.
  // That is room in the CQ too, when it is as deep: blocks come free only as their CQEs are consumed.
  template <class Watch>
  PYSHMEM_FN u64 reserve(Watch* watch, u32 blocks) {
    const u64 start = fetch_add(&reserved, blocks);
    if (start + blocks <= load_acquire(&done) + memory.depth) return start;
    return await(watch, start + blocks - memory.depth, Awaited::Room) ? start : kRefused;
  }

  // Step 2. Returns the WQE's doorbell value. A WQE that passes the ring's end goes on at its start.
  PYSHMEM_FN static u64 write(const RingMemory& at, u64 index, const Wqe& wqe, u8 flags) {
    const u32 mask = at.depth * kSegmentsPerBlock - 1, segments = segments_of(at, wqe);
    const Segment control = wqe.control(index, at.qpn, segments, flags);
    u32 position = u32(index) * kSegmentsPerBlock;
    at.wqes[position++ & mask] = control;
    for (u32 i = 0; i < segments - 1 - wqe.count(); ++i) at.wqes[position++ & mask] = at.address->segments[i];
    PYSHMEM_UNROLL
    for (u32 i = 0; i < kMaxBodySegments && i < wqe.count(); ++i) at.wqes[position++ & mask] = wqe.body(i);
    if (flags & kControlSignaled) store(&at.notes[index & (at.depth - 1)].blocks, blocks_for(segments));
    return doorbell_value(control);
  }

  // Step 3. The NIC reads all that precedes the doorbell record, so reservations become ready in order.
  template <class Watch>
  PYSHMEM_FN bool publish(Watch* watch, u64 start, u64 end, u64 doorbell, bool signals, bool fenced) {
    typename Watch::Spin spin(watch, Awaited::Turn, memory.pe);
    while (load_acquire(&ready) != start) {
      if (!spin.again()) return false;
    }
    store(&latest, doorbell);
    if (signals) store(&signaled, end);
    if (fenced) store(&fence_given, start + 1);
    store_release(&ready, end);
    return true;
  }

  // Step 4. Nobody waits here: the first to arrive rings for all who arrive meanwhile.
  PYSHMEM_FN void ring() {
    if (fetch_add_acquire(&ringers, 1)) return;
    for (u32 served = 1; served; served = fetch_add_acq_rel(&ringers, -served) - served) {
      const u64 doorbell = load(&latest);
      if (doorbell == load(&rung)) continue;
      store(memory.record, doorbell_record(doorbell));
      fence(memory.reach);  // The NIC may read the record as soon as it sees the register.
      store(memory.doorbell, doorbell);
      store(&rung, doorbell);
      tally(&counters.doorbells, 1);
    }
  }

  // Whatever this thread posts next starts after all that is ready now has finished.
  PYSHMEM_FN void order() { raise_to(&fence_asked, load(&ready) + 1); }

  PYSHMEM_FN bool idle() const {
    const u64 target = load_acquire(&ready);
    return load_acquire(&done) >= target;
  }

  // Waits for all that is ready now, whether or not it was rung or asked for a CQE.
  template <class Watch>
  PYSHMEM_FN bool quiet(Watch* watch) {
    const u64 target = load_acquire(&ready);
    if (load_acquire(&done) >= target) return true;
    if (load(&signaled) < target) return post(watch, Wqe::nop(), kAwait).ok;
    return await(watch, target, Awaited::Completion);
  }

  enum class Polled { Reached, NotYet, Failed };

  // Consumes CQEs until `done` reaches `target`, unless another thread is doing so.
  template <class Watch>
  PYSHMEM_FN Polled poll(Watch* watch, u64 target) {
    if (!try_lock(&poller)) return Polled::NotYet;
    u64 position = load(&consumed), finished = load(&done);
    bool failed = false;
    for (u32 misses = 0; finished < target && misses < kLooksPerPoll && !failed;) {
      const Cqe* cqe = memory.cqes + (position & (memory.cq_depth - 1));
      const CqeTail tail{load_acquire(&cqe->tail)};
      if (!has_arrived(tail, position, memory.cq_depth)) {
        ++misses;
      } else if (tail.kind() != CqeKind::Success) {
        // Left in the queue, so that every later wait meets the first cause.
        watch->report(Cause::Completion, memory.pe, tail.opcode() << 8 | static_cast<u8>(cqe->syndrome));
        failed = true;
      } else {
        const u64 index = finished + u16(tail.wqe_index() - finished);
        finished = index + load(&memory.notes[index & (memory.depth - 1)].blocks);
        store(memory.cq_record, consumer_record(++position));
        store(&consumed, position);
        tally(&counters.cqes, 1);
        store_release(&done, finished);
      }
    }
    unlock(&poller);
    return failed ? Polled::Failed : finished < target ? Polled::NotYet : Polled::Reached;
  }

  static constexpr u64 kRefused = ~u64{0};

 private:
  // In a kernel, taking the lock again costs as much as a look. A host thread has better things to do.
  static constexpr u32 kLooksPerPoll = kInKernel ? 16 : 1;

  PYSHMEM_FN static u32 segments_of(const RingMemory& at, const Wqe& wqe) {
    return 1 + (at.address && wqe.count() ? at.address->count : 0) + wqe.count();
  }

  template <class Watch>
  PYSHMEM_COLD bool await(Watch* watch, u64 target, Awaited what) {
    typename Watch::Spin spin(watch, what, memory.pe);
    do {
      // Rings on every turn: what is awaited may have been published since, by a thread that deferred.
      const bool unrung = load(&latest) != load(&rung);
      if (load_acquire(&done) >= target) return true;
      if (unrung && !load(&ringers)) ring();
      const Polled polled = poll(watch, target);
      if (polled != Polled::NotYet) return polled == Polled::Reached;
    } while (spin.again());
    return false;
  }

  // The WQE that had this block a lap ago is complete, but its poster may not have read the result yet.
  template <class Watch>
  PYSHMEM_FN bool hold(Watch* watch, u32* slot) {
    typename Watch::Spin spin(watch, Awaited::Buffer, memory.pe);
    while (!try_lock(slot)) {
      if (!spin.again()) return false;
    }
    return true;
  }
};

}  // namespace pyshmem::core
