// The send queue and completion queue of one mlx5 queue pair, shared by any number of threads.
//
// A post is four steps: reserve, write, publish in order, ring. Indices count 64-byte blocks and never
// wrap; only the wire format is 16-bit. Both `ready` and `done` trail `reserved`.
//
// Lanes of a warp that post together reserve, publish and ring once. They also wait together, while the
// last acts for all: a lane that spun alone would be left behind, and post alone from then on.
#pragma once

#include "cqe.h"
#include "stopwatch.h"
#include "watch.h"
#include "wqe.h"

namespace pyshmem::core {

constexpr u32 kMinDepth = 8;      // A reservation is at most a quarter of the ring, and a WQE two blocks.
constexpr u32 kMaxDepth = 32768;  // Half the range of the 16-bit index.

enum PostFlags : u32 {
  kSignal = 1,      // ask for a CQE
  kDefer = 2,       // do not ring
  kFence = 4,       // start only after all earlier WQEs have finished
  kAwait = 8,       // return only on completion
  kFetch = 16,      // likewise, with the result of an atomic or a small read
  kOnce = 32,       // one WQE serves all the lanes
  kEager = 64,      // ask for a CQE unless one is on its way, which spares a quiet that follows its NOP
  kDelivers = 128,  // an atomic that already says where its old value is to go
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
  Reach reach;    // System for the engine, unless all that it reads is in GPU memory
  u32 by_engine;  // The engine reads the ring, and knows some opcodes that no NIC does.
};

struct Counters {
  u64 wqes, doorbells, cqes, quiets, bytes_put, bytes_got;
};

// The outcome of a post; false once the job has failed.
struct Receipt {
  bool ok;
  u64 low, high;  // the bytes fetched
};

// A reservation whose WQEs are in the ring.
struct Written {
  u64 start, end;
  u64 doorbell;  // of the last WQE
  u32 wqes;
  bool signals;       // the last WQE asks for a CQE
  bool fenced;        // the first has the fence bit
  bool next = false;  // all earlier reservations are known to be ready
};

#ifdef __CUDACC__
struct Witness;
#else
// Hears of a traced ring's WQEs, by their blocks.
struct Witness {
  virtual void written(u64 index) = 0;
  virtual void completed(u64 from, u64 to) = 0;

 protected:
  ~Witness() = default;
};
#endif

struct alignas(256) Ring {
  RingMemory memory;

  alignas(128) u64 reserved;
  u64 fence_asked;  // 1 + `ready` at the latest fence()

  // Written by whoever's turn it is to publish.
  alignas(128) u64 ready;
  u64 signaled;     // where the last WQE that asked for a CQE ends
  u64 fence_given;  // 1 + where the last fenced WQE starts
  u64 latest;       // the doorbell value of the last WQE

  alignas(128) u32 ringers;
  u64 rung;  // the doorbell value last written

  alignas(128) u64 done;
  u64 consumed;  // CQEs
  u32 poller;

  alignas(128) Counters counters;
  Times times;
  Witness* witness;  // of a host's ring, or null

  template <class Watch>
  PYSHMEM_COLD Receipt post(Watch* watch, Wqe wqe, u32 flags) {
    const RingMemory at = memory;
    const u32 blocks = blocks_for(segments_of(at, wqe));
    const Lanes lanes(reinterpret_cast<u64>(this) | blocks | u64{flags} << 56, at.depth / 4 / blocks);
    const u32 count = flags & kOnce ? 1 : lanes.size();

    const u64 asked = load(&fence_asked), given = load(&fence_given);
    const u64 last_signaled = load(&signaled), finished = load(&done), turn = load(&ready);
    const u64 start = reserve(watch, lanes, count * blocks), end = start + count * blocks;
    if (start == kRefused) return {};
    const u64 index = flags & kOnce ? start : start + lanes.rank() * blocks;
    const bool fenced = !lanes.all(!(flags & kFence) && asked <= given);
    const bool next = lanes.all(turn == start);  // The fence below makes an acquire of that load.
    // A CQE twice a lap keeps room coming, however few the callers ask for.
    const bool signals = flags & (kSignal | kAwait | kFetch) || (start ^ end) >= at.depth / 2 ||
                         (flags & kEager && last_signaled <= finished);

    const u32 slot = flags & kFetch ? index & (at.depth - 1) : at.depth;
    if (flags & kFetch && !hold(watch, lanes, &at.notes[slot].held)) return {};
    if (flags & kFetch || (wqe.is_atomic() && !(flags & kDelivers)))
      wqe.deliver_to({reinterpret_cast<u64>(at.results + slot), at.result_key});
    const u8 control = (flags & kSignal || (signals && lanes.last()) ? kControlSignaled : 0) |
                       (fenced && index == start ? kControlFence : 0);
    u64 doorbell;
    bool ringer;
    {
      const Stopwatch stopwatch(&times.building, lanes);
      doorbell = !(flags & kOnce) || lanes.last() ? write(at, index, wqe, control) : 0;
      ringer = next && !(flags & kDefer) && lanes.last() && claim(&ringers);
      fence(at.reach);  // Each producer fences for itself, because another may ring for it.
    }
#ifndef __CUDACC__
    if (!likely(!witness)) witness->written(index);
#endif

    // With nobody ahead and nobody else ringing, the record need not wait for the steps that follow. The
    // engine goes by the record alone, and so starts 1.5 us sooner on a kernel's WQE.
    lanes.sync();
    if (ringer) store(at.record, doorbell_record(doorbell));

    if (!publish(watch, lanes, {start, end, doorbell, count, signals, fenced, next})) return {};
    if (!(flags & kDefer)) ring(lanes, ringer);
    if (flags & (kAwait | kFetch) && !await(watch, lanes, end, Awaited::Completion)) return {};
    if (!(flags & kFetch)) return {true, 0, 0};

    const u64* result = reinterpret_cast<const u64*>(at.results + slot);
    const Receipt receipt{true, load(result), load(result + 1)};
    unlock(&at.notes[slot].held);
    return receipt;
  }

  // Step 1. Takes `blocks` of the ring, at most a quarter, and waits until the NIC has let go of them.
  // That is room in the CQ too, when it is as deep: blocks come free only as their CQEs are consumed.
  template <class Watch>
  PYSHMEM_FN u64 reserve(Watch* watch, Lanes lanes, u32 blocks) {
    const u64 taken = lanes.last() ? fetch_add(&reserved, blocks) : 0;
    const u64 limit = load_acquire(&done) + memory.depth;
    const u64 start = lanes.from_last(taken);
    if (lanes.all(start + blocks <= limit)) return start;
    return await(watch, lanes, start + blocks - memory.depth, Awaited::Room) ? start : kRefused;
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
  PYSHMEM_FN bool publish(Watch* watch, Lanes lanes, const Written& written) {
    typename Watch::Spin spin(watch, Awaited::Turn, memory.pe);
    u64 turn = written.next ? written.start : load_acquire(&ready);
    while (turn != written.start && spin.again(written.start - turn)) turn = load_acquire(&ready);
    if (!lanes.all(turn == written.start)) return false;
    if (lanes.last()) {
      store(&latest, written.doorbell);
      if (written.signals) store(&signaled, written.end);
      if (written.fenced) store(&fence_given, written.start + 1);
      store_release(&ready, written.end);
      tally(&counters.wqes, written.wqes);
      Stopwatch::vouch(&times, written.wqes);
    }
    return true;
  }

  // Step 4. Nobody waits here: the first to arrive rings for all who arrive meanwhile.
  PYSHMEM_FN void ring(Lanes lanes, bool claimed = false) {
    if (lanes.by_last([&] { return claimed ? 0 : fetch_add_acquire(&ringers, 1); })) return;
    const Stopwatch stopwatch(&times.ringing, lanes);
    for (u32 served = 1; served;) {
      served = lanes.by_last([&] {
        const u64 doorbell = load(&latest);
        if (doorbell != load(&rung)) {
          store(memory.record, doorbell_record(doorbell));
          fence(memory.reach);  // The NIC may read the record as soon as it sees the register.
          store(memory.doorbell, doorbell);
          if (!kInKernel) fence(memory.reach);  // or it would linger in a write-combining buffer
          store(&rung, doorbell);
          tally(&counters.doorbells, 1);
        }
        return fetch_add_acq_rel(&ringers, -served) - served;
      });
    }
  }

  PYSHMEM_FN void ring() { ring(Lanes(reinterpret_cast<u64>(this))); }

  // Whatever this thread posts next starts after all that is ready now has finished.
  PYSHMEM_FN void order() { raise_to(&fence_asked, load(&ready) + 1); }

  // Waits for all that is ready now, whether or not it was rung or asked for a CQE.
  template <class Watch>
  PYSHMEM_FN bool quiet(Watch* watch) {
    const Lanes lanes(reinterpret_cast<u64>(this));
    lanes.sync();
    // One trip to memory. If `covered` is older than `published`, the worst is a needless NOP.
    const u64 published = load(&ready), covered = load(&signaled), finished = load_acquire(&done);
    const u64 target = lanes.from_last(published);
    if (lanes.all(finished >= target)) return true;
    if (lanes.all(covered >= target)) return await(watch, lanes, target, Awaited::Completion);
    return post(watch, Wqe::nop(), kAwait | kOnce).ok;
  }

  enum Polled : u32 { kReached, kFailed, kBusy, kEmpty, kAdvanced };

  // Consumes CQEs until `done` reaches `target`, unless another thread is doing so.
  template <class Watch>
  PYSHMEM_FLAT u32 poll(Watch* watch, Lanes lanes, u64 target) {
    if (!lanes.by_last([&] { return u32{try_lock(&poller)}; })) return kBusy;
    u64 position = load(&consumed), finished = load(&done);
    u32 polled = lanes.all(finished < target) ? kAdvanced : kReached;
    for (u32 misses = 0; polled >= kEmpty && misses < kLooksPerPoll; misses += polled == kEmpty) {
      polled = lanes.by_last([&] { return consume(watch, position, finished, target); });
    }
    if (lanes.last()) unlock(&poller);
    return polled;
  }

  static constexpr u64 kRefused = ~u64{0};

 private:
  // In a kernel, taking the lock again costs as much as a look. A host thread has better things to do.
  static constexpr u32 kLooksPerPoll = kInKernel ? 16 : 1;

  PYSHMEM_FN static u32 segments_of(const RingMemory& at, const Wqe& wqe) {
    return 1 + (at.address && wqe.count() ? at.address->count : 0) + wqe.count();
  }

  template <class Watch>
  PYSHMEM_FN u32 consume(Watch* watch, u64& position, u64& finished, u64 target) {
    const Cqe* cqe = memory.cqes + (position & (memory.cq_depth - 1));
    const CqeTail tail{load_acquire(&cqe->tail)};
    if (!has_arrived(tail, position, memory.cq_depth)) return kEmpty;
    if (tail.kind() != CqeKind::Success) {
      // Left in the queue, so that every later wait meets the first cause.
      watch->report(Cause::Completion, memory.pe, tail.opcode() << 8 | static_cast<u8>(cqe->syndrome));
      return kFailed;
    }
    const u64 index = finished + u16(tail.wqe_index() - finished);
    finished = index + load(&memory.notes[index & (memory.depth - 1)].blocks);
#ifndef __CUDACC__
    if (!likely(!witness)) witness->completed(load(&done), finished);
#endif
    store(memory.cq_record, consumer_record(++position));
    store(&consumed, position);
    tally(&counters.cqes, 1);
    store_release(&done, finished);
    return finished < target ? kAdvanced : kReached;
  }

  template <class Watch>
  PYSHMEM_COLD bool await(Watch* watch, Lanes lanes, u64 target, Awaited what) {
    typename Watch::Spin spin(watch, what, memory.pe);
    for (Stopwatch stopwatch(&times.polling, lanes);;) {
      const u64 last = load(&latest), last_rung = load(&rung);
      const u32 ringing = load(&ringers), polling = load(&poller);
      const u64 finished = lanes.from_last(load_acquire(&done));
      if (finished >= target) return true;
      // On every turn: what is awaited may have been published since, by a thread that deferred.
      if (lanes.from_last(u32{last != last_rung && !ringing})) ring(lanes);
      const u32 polled = lanes.from_last(polling) ? kBusy : poll(watch, lanes, target);
      if (polled < kBusy) return lanes.from_last(polled) == kReached;
      stopwatch.wait_on();
      if (!lanes.all(spin.again(polled == kBusy ? target - finished : 0))) return false;
    }
  }

  // The WQE that had this block a lap ago is complete, but its poster may not have read the result yet.
  template <class Watch>
  PYSHMEM_FN bool hold(Watch* watch, Lanes lanes, u32* slot) {
    typename Watch::Spin spin(watch, Awaited::Buffer, memory.pe);
    for (bool held = try_lock(slot); !lanes.all(held); held = held || try_lock(slot)) {
      if (!lanes.all(spin.again())) return false;
    }
    return true;
  }
};

}  // namespace pyshmem::core
