// The real encoder and poller behind a C interface, on a ring that nothing serves. shim.py loads it.
#include <pyshmem/core/ring.h>

#include "csrc/engine/backend.h"
#include "lone_pe.h"

using namespace pyshmem::core;

struct Bench {
  Bench(u32 depth, u32 cq_depth, u32 qpn, u64 first) : queue(depth, cq_depth, qpn, first) {}

  LonePe pe{1'000'000'000};
  Call call{"a test", pe.health};
  OwnedRing queue;
};

struct Operation {
  u64 opcode, signaled, fence, raddr, rkey, laddr, lkey, length, immediate, operand, compare, mask,
      compare_mask;
  const char* data;  // null unless inline
};

namespace {

Wqe encode(const Operation& op) {
  const Keyed remote{op.raddr, u32(op.rkey)}, local{op.laddr, u32(op.lkey)};
  switch (Opcode(op.opcode)) {
    case Opcode::Write:
      return op.data ? Wqe::write_inline(remote, op.data, op.length) : Wqe::write(remote, local, op.length);
    case Opcode::WriteImmediate:
      return Wqe::write_immediate(remote, local, op.length, op.immediate);
    case Opcode::Read:
      return Wqe::read(remote, local, op.length);
    case Opcode::CompareSwap:
      return Wqe::compare_swap(remote, op.operand, op.compare);
    case Opcode::FetchAdd:
      return Wqe::fetch_add(remote, op.operand);
    case Opcode::MaskedSwap:
      return Wqe::masked_swap(remote, op.length, op.operand, op.mask, op.compare, op.compare_mask);
    case Opcode::MaskedAdd:
      return Wqe::masked_add(remote, op.length, op.operand, op.mask);
    default:
      return Wqe::nop();
  }
}

}  // namespace

extern "C" {

Bench* bench_open(u32 depth, u32 cq_depth, u32 qpn, u64 first) {
  return new Bench(depth, cq_depth, qpn, first);
}

void bench_close(Bench* bench) { delete bench; }

void bench_connect(Bench* bench, u64 dc_key, u32 dct, u32 lid, u32 service_level, bool compact) {
  bench->queue.connect(AddressVector::infiniband(dc_key, dct, lid, service_level, compact));
}

// In the order of PARTS in shim.py.
void* bench_part(Bench* bench, u32 part) {
  Ring& ring = bench->queue.ring;
  const RingMemory& at = ring.memory;
  void* const parts[] = {at.wqes,     at.cqes,     at.record,  at.cq_record,
                         at.doorbell, &ring.ready, &ring.done, bench->pe.control.failure.text};
  return parts[part];
}

// Steps 1 to 3 of a post, since Ring::post would choose flags of its own.
bool bench_write(Bench* bench, const Operation* op) {
  Ring& ring = bench->queue.ring;
  Wqe wqe = encode(*op);
  if (wqe.is_atomic()) wqe.deliver_to({op->laddr, u32(op->lkey)});
  const u32 vector = ring.memory.address && wqe.count() ? ring.memory.address->count : 0;
  const u32 blocks = blocks_for(1 + vector + wqe.count());
  const u64 start = ring.reserve(&bench->call, Lanes(0), blocks);
  if (start == Ring::kRefused) return false;
  const u8 flags = (op->signaled ? kControlSignaled : 0) | (op->fence ? kControlFence : 0);
  const u64 doorbell = Ring::write(ring.memory, start, wqe, flags);
  return ring.publish(&bench->call, Lanes(0),
                      {start, start + blocks, doorbell, 1, op->signaled != 0, op->fence != 0});
}

void bench_ring(Bench* bench) { bench->queue.ring.ring(); }

// Stands the CQ's consumer at `position`, wherever the send queue stands.
void bench_seek(Bench* bench, u64 position) {
  bench->queue.ring.consumed = position;
  *bench->queue.ring.memory.cq_record = consumer_record(position);
}

const char* bench_poll(Bench* bench, u64 target) {
  switch (bench->queue.ring.poll(&bench->call, Lanes(0), target)) {
    case Ring::kReached:
      return "reached";
    case Ring::kFailed:
      return "failed";
    case Ring::kEmpty:
      return "empty";
    case Ring::kAdvanced:
      return "advanced";
    default:
      return "busy";
  }
}

u64 apply_update(bool adds, u64 operand, u64 mask, u64 compare, u64 compare_mask, u64 old) {
  return Update{adds, operand, mask, compare, compare_mask}.applied_to(old);
}
}
