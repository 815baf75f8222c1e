#include "executor.h"

#include <algorithm>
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
      decoded_(first),
      produced_(first),
      reserved_cqes_(first) {}

u64 Executor::doorbell_index() const {
  // The record has 16 bits, so it is read against an index that held both before and after.
  for (;;) {
    const u64 base = completed();
    const u16 record = big_endian(load(memory_.record));
    if (base == completed()) return base + u16(record - base);
  }
}

size_t Executor::room_in_cq() const {
  return memory_.cq_depth - ((reserved_cqes_ - big_endian(load(memory_.cq_record))) & 0xffffff);
}

bool Executor::serve(WaitContext& waiter) {
  if (doorbell_index() == completed()) return false;
  const std::unique_lock lock(busy_, std::try_to_lock);
  if (!lock || waiter.health.stopped()) return false;
  bool worked = false;
  while (start(waiter)) worked = true;  // A back end can join only the copies that it has been given.
  while (active_ && finish_oldest(waiter)) worked = true;
  return worked;
}

bool Executor::start(WaitContext& waiter) {
  const u64 limit = doorbell_index();
  if (decoded_ >= limit || (active_ && !batches_[active_ - 1]->may_be_followed(active_))) return false;
  // Any WQE of a batch may ask for a CQE, and the first to fail gets one without asking.
  size_t room = room_in_cq();
  if (!room) return false;
  if (active_ == batches_.size()) batches_.push_back(std::make_unique<Batch>());
  Batch& batch = *batches_[active_++];

  Syndrome syndrome = Syndrome::None;
  u64 index = decoded_, bytes = 0, signaled = 0;
  size_t count = 0;
  for (; index < limit && signaled < room && count < kBatch && syndrome == Syndrome::None; ++count) {
    syndrome = decode(index, limit, batch.requests[count], batch.pending[count]);
    if (error()) syndrome = Syndrome::Flushed;
    index += batch.pending[count].blocks;
    signaled += batch.pending[count].signaled;
    bytes += batch.requests[count].bytes;
  }
  decoded_ = index;
  reserved_cqes_ += signaled;
  batch.first_error = syndrome;
  batch.valid = count - (syndrome != Syndrome::None);
  if (bytes >= WaitContext::kLongCopyBytes) waiter.before_blocking();
  batch.in_flight = backend_.launch(memory_.pe, std::span(batch.requests).first(batch.valid));
  return true;
}

bool Executor::finish_oldest(WaitContext& waiter) {
  Batch& batch = *batches_.front();
  const std::optional<Outcome> outcome =
      batch.in_flight ? batch.in_flight->advance(waiter)
                      : backend_.execute(waiter, memory_.pe, std::span(batch.requests).first(batch.valid));
  if (!outcome) return false;
  batch.in_flight.reset();
  finish(batch, *outcome);
  std::rotate(batches_.begin(), batches_.begin() + 1, batches_.begin() + active_);
  --active_;
  if (error()) {
    // What follows the failure is decoded again, to be flushed.
    for (; active_; --active_) batches_[active_ - 1]->in_flight.reset();
    decoded_ = completed();
    reserved_cqes_ = produced_;
  }
  return true;
}

void Executor::track(Batch& batch, size_t count) {
  u64 index = completed();
  for (size_t i = 0; i < count; index += batch.pending[i++].blocks) {
    Request& request = batch.requests[i];
    if (request.kind == Request::Kind::Nothing) continue;  // A put that waits may post a NOP.
    tracker_->note(index, std::exchange(request.arrival, {}), request.fence);
  }
  tracker_->flush();
}

void Executor::finish(Batch& batch, Outcome outcome) {
  if (tracker_) [[unlikely]]
    track(batch, outcome.completed);
  if (outcome.completed == batch.valid) outcome.syndrome = batch.first_error;
  u64 index = completed();
  for (size_t i = 0; i < outcome.completed + (outcome.syndrome != Syndrome::None); ++i) {
    complete(index, batch.requests[i], batch.pending[i],
             i < outcome.completed ? Syndrome::None : outcome.syndrome);
    index += batch.pending[i].blocks;
  }
  completed_.store(index, std::memory_order_release);
}

Syndrome Executor::decode(u64 index, u64 limit, Request& request, Pending& pending) {
  ParsedWqe wqe;
  const QpType qp_type = memory_.address ? QpType::Dci : QpType::Rc;
  // A WQE that claims more than was rung could wrap too, over an earlier one's data in `spare_`.
  const auto bytes = unwrap(memory_.wqes, memory_.depth, index, spare_, limit - index);
  const char* problem = parse(bytes, qp_type, wqe);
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
  if (wqe.opcode == Opcode::Indexed) {
    request.kind = Request::Kind::Indexed;
    request.list = wqe.list;
    const bool fetches = wqe.list.access().fetches();
    request.results = fetches ? reinterpret_cast<char*>(wqe.results.address) : nullptr;
    // No peer can change a list in private memory between its check and its use.
    const bool is_private = wqe.local.key == kProcessKey && (!fetches || wqe.results.key == kProcessKey);
    return is_private ? Syndrome::None : Syndrome::LocalProtection;
  }
  request.kind = Request::Kind::Atomic;
  request.update = wqe.update;
  request.update.result_unused = wqe.local.address == reinterpret_cast<u64>(memory_.results + memory_.depth);
  pending.result = request.local.address;
  return request.local.on_gpu() ? Syndrome::LocalProtection : Syndrome::None;
}

MappedAddress Executor::find_local(const ParsedWqe& wqe) const {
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
