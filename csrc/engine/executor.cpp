#include "executor.h"

#include <cstring>

namespace pyshmem::core {

Executor::Executor(const RingMemory& memory, u64 first, int me, const Regions& regions, Backend& backend,
                   Tracker* tracker)
    : memory_(memory),
      me_(me),
      regions_(regions),
      backend_(backend),
      tracker_(tracker),
      completed_(first),
      produced_(first) {}

u64 Executor::rung() const {
  // The record has 16 bits, so it is read against an index that held both before and after.
  for (;;) {
    const u64 base = completed();
    const u16 record = big_endian(load(memory_.record));
    if (base == completed()) return base + u16(record - base);
  }
}

size_t Executor::room_in_cq() const {
  return memory_.cq_depth - ((produced_ - big_endian(load(memory_.cq_record))) & 0xffffff);
}

bool Executor::serve(Call& call) {
  if (rung() == completed()) return false;
  const std::unique_lock lock(busy_, std::try_to_lock);
  if (!lock || call.health.stopped()) return false;
  const bool started = !flight_ && start(call);
  if (!flight_) return started;
  const std::optional<Outcome> outcome = flight_->advance(call);
  if (!outcome) return started;
  flight_.reset();
  finish(*outcome);
  return true;
}

bool Executor::start(Call& call) {
  requests_.resize(kBatch);
  pending_.resize(kBatch);

  // Any WQE of a batch may ask for a CQE, and the first to fail gets one unasked.
  const u64 limit = rung();
  size_t room = room_in_cq();
  Syndrome syndrome = Syndrome::None;
  u64 bytes = 0;
  size_t count = 0;
  for (u64 index = completed(); index < limit && room && count < kBatch && syndrome == Syndrome::None;
       ++count) {
    syndrome = decode(index, limit, requests_[count], pending_[count]);
    if (error()) syndrome = Syndrome::Flushed;
    index += pending_[count].blocks;
    room -= pending_[count].signaled;
    bytes += requests_[count].bytes;
  }
  if (!count) return false;

  unsound_ = syndrome;
  sound_ = count - (syndrome != Syndrome::None);
  if (bytes >= Call::kLongCopyBytes) call.block();
  const std::span batch(requests_.data(), sound_);
  flight_ = backend_.launch(memory_.pe, batch);
  if (!flight_) finish(backend_.execute(call, memory_.pe, batch));
  return true;
}

void Executor::track(size_t count) {
  u64 index = completed();
  for (size_t i = 0; i < count; index += pending_[i++].blocks) {
    Request& request = requests_[i];
    if (request.kind == Request::Kind::Nothing) continue;  // A put that waits may post a NOP.
    tracker_->note(index, std::exchange(request.landing, {}), request.fence);
  }
  tracker_->flush();
}

void Executor::finish(Outcome outcome) {
  if (tracker_) [[unlikely]]
    track(outcome.completed);
  if (outcome.completed == sound_) outcome.syndrome = unsound_;
  u64 index = completed();
  for (size_t i = 0; i < outcome.completed + (outcome.syndrome != Syndrome::None); ++i) {
    complete(index, requests_[i], pending_[i], i < outcome.completed ? Syndrome::None : outcome.syndrome);
    index += pending_[i].blocks;
  }
  completed_.store(index, std::memory_order_release);
}

Syndrome Executor::decode(u64 index, u64 limit, Request& request, Pending& pending) {
  ParsedWqe wqe;
  const Transport transport = memory_.address ? Transport::Dci : Transport::Rc;
  // A WQE that claims more than was rung could wrap too, over an earlier one's data in `spare_`.
  const auto bytes = unwrap(memory_.wqes, memory_.depth, index, spare_, limit - index);
  const char* problem = parse(bytes, transport, wqe);
  pending = {nullptr, u8(std::min<u64>(wqe.blocks, limit - index)), wqe.opcode, wqe.signaled};
  request.kind = Request::Kind::Nothing;
  request.bytes = 0;
  request.strides = {};
  request.posted = wqe.opcode == Opcode::PostedWrite;
  if (problem || wqe.index != u16(index) || wqe.qpn != memory_.qpn) return Syndrome::LocalOperation;
  // The peer has no receive queue to take an immediate.
  if (wqe.opcode == Opcode::WriteImmediate) return Syndrome::RemoteInvalidRequest;
  if (wqe.length > kMaxMessage) return Syndrome::LocalLength;

  request.fence = wqe.fence;
  if (!wqe.length) return Syndrome::None;
  request.bytes = wqe.length;
  request.local = find_local(wqe);
  if (!request.local.address) return Syndrome::LocalProtection;
  if (wqe.opcode == Opcode::Dump) return Syndrome::None;
  request.remote.address = wqe.remote.address;
  request.remote.key = wqe.remote.key;
  const bool writes = wqe.opcode == Opcode::Write || wqe.opcode == Opcode::StridedWrite || request.posted;
  if (writes || wqe.opcode == Opcode::Read || wqe.opcode == Opcode::StridedRead) {
    request.kind = writes ? Request::Kind::Write : Request::Kind::Read;
    request.strides = wqe.strides;
    return Syndrome::None;
  }
  request.kind = Request::Kind::Atomic;
  request.update = wqe.update;
  pending.result = request.local.address;
  return request.local.on_gpu() ? Syndrome::LocalProtection : Syndrome::None;
}

Place Executor::find_local(const ParsedWqe& wqe) const {
  if (wqe.inline_data) return {const_cast<char*>(reinterpret_cast<const char*>(wqe.inline_data)), nullptr};
  if (wqe.local.key == kProcessKey) return {reinterpret_cast<char*>(wqe.local.address), nullptr};
  return regions_.find(me_, wqe.local, wqe.length);
}

void Executor::complete(u64 index, const Request& request, const Pending& pending, Syndrome syndrome) {
  const bool failed = syndrome != Syndrome::None;
  if (pending.result && !failed) {
    const u64 wire = request.bytes == 4 && !request.update.typed ? big_endian(u32(request.old)) : request.old;
    std::memcpy(pending.result, &wire, request.bytes);
  }
  if (!pending.signaled && !failed) return;

  const u8 opcode = u8(pending.opcode);
  if (failed && !error()) error_.store(opcode << 8 | u8(syndrome), std::memory_order_release);
  Cqe& cqe = memory_.cqes[produced_ & (memory_.cq_depth - 1)];
  cqe.byte_count = big_endian(request.kind == Request::Kind::Write ? 0 : request.bytes);
  cqe.syndrome = syndrome;
  const CqeKind kind = failed ? CqeKind::RequesterError : CqeKind::Success;
  store(&cqe.tail,
        CqeTail::make(kind, owner_of(produced_, memory_.cq_depth), opcode, memory_.qpn, index).bytes);
  ++produced_;
}

}  // namespace pyshmem::core
