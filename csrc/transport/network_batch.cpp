#include "network_batch.h"

#include <algorithm>
#include <cstring>

#include "csrc/memory/host_access.h"

namespace pyshmem::core {
namespace {

// Where software serves the link anyway, transfers up to this size share a message.
constexpr u32 kPackedBytes = 2048;
// On such a link, so do the runs of a strided transfer up to this size. Longer runs are worth a write or a
// read each.
constexpr u32 kPackedRunBytes = 16 << 10;
// A write up to this size may be a flag. A piece of it is never split off, so a word is never torn.
constexpr u32 kFlagBytes = 16;
// This many work requests share one wait for their copies out of the GPU.
constexpr size_t kRequestsPerGpuCopy = 8;
// When a peer fails, its connections break before the relay reports the cause.
constexpr u64 kFailureReportNs = 500'000'000;

}  // namespace

// Checks keys as the peer's NIC would, so that nothing after a bad request moves.
NetworkBatch::NetworkBatch(Network& network, int pe, std::span<Request> requests)
    : network_(network), pe_(pe), outcome_{0, Syndrome::None} {
  for (Request& request : requests) {
    if (request.kind != Kind::Nothing) {
      request.mapped.region = network.regions_.covering(pe, request.remote, request.span());
      const bool misaligned = request.kind == Kind::Atomic && request.remote.address % request.bytes;
      if (misaligned) outcome_.syndrome = Syndrome::RemoteInvalidRequest;
      if (!request.mapped.region) outcome_.syndrome = Syndrome::RemoteAccess;
      if (outcome_.syndrome != Syndrome::None) break;
    }
    ++outcome_.completed;
  }
  requests_ = requests.first(outcome_.completed);
}

NetworkBatch::~NetworkBatch() {
  if (!requests_.data()) return;  // The batch has completed.
  const std::lock_guard lock(network_.mutex_);
  bool memory_in_use = false;
  for (WorkRequest& wr : network_.work_requests_) {
    if (wr.batch != this) continue;
    wr.batch = nullptr;
    memory_in_use |= wr.posted && !wr.buffer && !wr.work.registration;
    if (!wr.posted && !wr.awaiting_reply) network_.release(wr);
  }
  if (memory_in_use) network_.close_link();
}

std::optional<Outcome> NetworkBatch::advance(WaitContext& waiter) {
  const std::unique_lock lock(network_.mutex_, std::try_to_lock);
  if (!lock || waiter.health.stopped()) return {};
  if (failed_at_) {
    if (clock_ns() - failed_at_ < kFailureReportNs) return {};
    waiter.health.fail(ErrorKind::Transport, text("a transfer from PE ", waiter.health.me(), " to PE ", pe_,
                                                  " failed: ", describe(outcome_.syndrome)));
    return outcome_;
  }
  try {
    post_requests(waiter);
  } catch (const Error& error) {
    network_.fail(error);
    return {};
  }
  if (next_ < requests_.size() || !idle() || unflushed_) return {};
  requests_ = {};
  return outcome_;
}

void NetworkBatch::post_requests(WaitContext& waiter) {
  while (start_waiting(waiter, true) && next_ < requests_.size()) {
    Request& request = requests_[next_];
    if (idle()) ordered_ = false, oldest_ = next_, low_ = ~u64{0}, high_ = 0;
    if (!std::exchange(begun_, true)) begin(request);
    // What is packed from here on may be what an earlier read is to bring.
    if (request.fence && !offset_ && message_reads()) break;
    const bool moves = request.kind != Kind::Nothing;
    const RemoteRegion remote_region =
        moves ? network_.remote_region(pe_, *request.mapped.region) : RemoteRegion{};
    const bool by_message = moves && goes_by_message(request, remote_region);
    if (unflushed_ && request.fence && !offset_ && !by_message) {
      if (flush(waiter)) continue;
      break;
    }
    if (moves) {
      if (!may_follow(by_message)) break;
      const u32 piece = by_message ? pack(request) : transfer(waiter, request, remote_region);
      if (!piece && message_) {
        send_message(waiter);
        continue;
      }
      if (!piece) break;
      if (by_message && (ordered_ || !writes_)) unflushed_ = false;
      if (!by_message && remote_region.needs_flush && request.kind == Kind::Write) unflushed_ = true;
      if ((offset_ += piece) < request.bytes) continue;
      if (request.kind != Kind::Read) {
        low_ = std::min(low_, request.remote.address);
        high_ = std::max(high_, request.remote.address + request.span());
      }
    }
    ++next_, offset_ = 0, begun_ = false;
  }
  if (unflushed_ && next_ == requests_.size()) flush(waiter);
  if (message_) send_message(waiter);
  start_waiting(waiter, false);
}

// The target's engine flushes on every message. Without a message, a kernel there could learn of the writes
// through a third PE before it can see them. Returns whether the message has gone.
bool NetworkBatch::flush(WaitContext& waiter) {
  ordered_ = true;
  if (!may_follow(true) || !open_message()) return false;
  message_->wants_reply = true;
  send_message(waiter);
  unflushed_ = false;
  return true;
}

void NetworkBatch::begin(const Request& request) {
  if (!ordered_ && !idle()) ordered_ = request.fence || overlaps_pending(request);
}

// The test is exact, or scattered puts would each wait for a round trip on a link that keeps no order.
bool NetworkBatch::overlaps_pending(const Request& request) const {
  const u64 low = request.remote.address, high = low + request.span();
  if (request.kind == Kind::Nothing || high <= low_ || high_ <= low) return false;
  return std::ranges::any_of(requests_.subspan(oldest_, next_ - oldest_), [&](const Request& earlier) {
    const bool changes = earlier.kind == Kind::Write || earlier.kind == Kind::Atomic;
    return changes && earlier.remote.address < high && low < earlier.remote.address + earlier.span();
  });
}

bool NetworkBatch::goes_by_message(const Request& request, const RemoteRegion& remote_region) const {
  if (request.kind == Kind::Atomic || request.kind == Kind::Indexed || !remote_region.registered) return true;
  if (needs_no_reply(request)) return true;
  if (request.strides.run)
    return request.strides.run <= (network_.traits.in_software ? kPackedRunBytes : kPackedBytes);
  if (request.kind == Kind::Write && request.bytes <= kFlagBytes) {
    // A flag that landed again would undo what its reader had stored since.
    if (remote_region.needs_flush || network_.traits.repeats_writes) return true;
    // A message can leave right behind the data, where a write would have to wait for its completion.
    const bool held_up = request.fence && writes_ && !network_.traits.orders_after_writes;
    if (held_up && network_.traits.sends_follow_writes && !request.mapped.region->on_gpu) return true;
  }
  return network_.traits.in_software && request.bytes <= kPackedBytes;
}

// The link keeps one posted write behind another, and nothing else needs to know that they have arrived.
bool NetworkBatch::needs_no_reply(const Request& request) const {
  return request.posted && network_.traits.orders_sends && request.bytes <= kPackedBytes;
}

// Within one message, the target's engine keeps the order.
bool NetworkBatch::may_follow(bool by_message) const {
  if (!ordered_) return true;
  if (others_) return false;
  if (by_message) return !writes_ || network_.traits.sends_follow_writes;
  return !message_ && (!writes_ || network_.traits.orders_after_writes);
}

bool NetworkBatch::message_reads() const {
  return message_ && std::ranges::any_of(message_->deliveries, [](const Network::Delivery& delivery) {
           return delivery.request->kind == Kind::Read;
         });
}

bool NetworkBatch::open_message() {
  if (message_) return true;
  if (!(message_ = network_.allocate_work_request(*this, true))) return false;
  message_->work.bytes = reply_bytes_ = sizeof(MessageHeader);
  return true;
}

u32 NetworkBatch::pack(Request& request) {
  if (!open_message()) return 0;
  if (request.kind == Kind::Indexed) return pack_list(request);
  u64& used = message_->work.bytes;
  const u64 entry = entry_bytes(request.strides.run);
  const u64 least = request_bytes(request.kind, kFlagBytes, request.strides.run);
  if (used + least > kMessageBytes || reply_bytes_ + kFlagBytes > kMessageBytes) return 0;
  const u64 room = kMessageBytes - (request.kind == Kind::Write ? used + entry : reply_bytes_);
  const u32 piece = request.strides.piece(offset_, std::min<u64>(request.bytes - offset_, room));

  char* data = write_entry(message_->buffer + used, request, offset_, piece);
  if (request.kind == Kind::Write) {
    stage(Kind::Read, request, offset_, data, piece);
  } else {
    message_->deliveries.push_back({&request, offset_, piece});
  }
  message_->wants_reply |= !needs_no_reply(request) || unflushed_;
  if (tracing_arrivals.load(std::memory_order_relaxed) && message_->wants_reply) [[unlikely]]
    message_->carried.push_back(&request);
  used += request_bytes(request.kind, piece, is_strided(request, piece));
  reply_bytes_ += reply_bytes(request, piece);
  return piece;
}

u32 NetworkBatch::pack_list(Request& request) {
  u64& used = message_->work.bytes;
  const ListFormat& list = request.list;
  const u64 start = used + request_bytes(Kind::Indexed, 0, false), record = list.record_bytes();
  u64 records =
      std::min(request.bytes - offset_, u32(kMessageBytes - std::min(start, kMessageBytes))) / record;
  if (list.access().fetches()) records = std::min(records, (kMessageBytes - reply_bytes_) / list.run);
  const u32 piece = records * record;
  if (!piece) return 0;

  std::memcpy(write_entry(message_->buffer + used, request, offset_, piece), request.local.address + offset_,
              piece);
  if (list.access().fetches())
    message_->deliveries.push_back(
        {&request, u32(list.result_bytes(offset_)), u32(list.result_bytes(piece))});
  message_->wants_reply = true;
  used += request_bytes(Kind::Indexed, piece, false);
  reply_bytes_ += reply_bytes(request, piece);
  return piece;
}

void NetworkBatch::send_message(WaitContext& waiter) {
  WorkRequest& wr = *std::exchange(message_, nullptr);
  const u16 ticket = wr.wants_reply ? wr.work.ticket : kNoReply;
  const MessageHeader header{network_.identity_.secret, u32(network_.identity_.me), ticket, false,
                             Syndrome::None};
  std::memcpy(wr.buffer, &header, sizeof header);
  wr.work = {Work::Kind::Send, wr.work.ticket, pe_, wr.buffer, network_.registration_, wr.work.bytes, 0, 0};
  submit(waiter, wr);
}

u32 NetworkBatch::transfer(WaitContext& waiter, Request& request, const RemoteRegion& remote_region) {
  const Region* local = request.local.region;
  const Registration* registration = local ? network_.chunk_of(*local).own : nullptr;
  const bool buffered = !registration && (network_.traits.registers_local || request.local.on_gpu());
  WorkRequest* wr = network_.allocate_work_request(*this, buffered);
  if (!wr) return 0;

  const u64 at_most = std::min(network_.traits.max_bytes, buffered ? kMessageBytes : kMaxMessage);
  const u32 run = request.strides.run ? request.strides.run : request.bytes;
  const u32 piece = std::min<u64>(run - offset_ % run, at_most);
  const u64 address = request.remote.address + request.strides.offset(offset_);
  const bool writes = request.kind == Kind::Write;
  wr->work = {writes ? Work::Kind::Write : Work::Kind::Read,
              wr->work.ticket,
              pe_,
              buffered ? wr->buffer : request.local.address + offset_,
              buffered ? network_.registration_ : registration,
              piece,
              remote_region.remote.base + (address - request.mapped.region->address),
              remote_region.remote.key};
  if (buffered && writes) stage(Kind::Read, request, offset_, wr->buffer, piece);
  if (buffered && !writes) wr->deliveries.push_back({&request, offset_, piece});
  submit(waiter, *wr);
  return piece;
}

void NetworkBatch::submit(WaitContext& waiter, WorkRequest& wr) {
  ++(wr.work.kind == Work::Kind::Write ? writes_ : others_);
  waiting_.push_back(&wr);
  start_waiting(waiter, true);
}

// Returns false if the link can take no more. Work requests with GPU data wait, so that they share one copy.
bool NetworkBatch::start_waiting(WaitContext& waiter, bool more_follow) {
  if (waiting_.empty() || (more_follow && !staging_.empty() && waiting_.size() < kRequestsPerGpuCopy))
    return true;
  finish_staging(waiter);
  while (!waiting_.empty() && network_.link_->start(waiting_.front()->work)) {
    WorkRequest& wr = *waiting_.front();
    wr.posted = true;
    wr.awaiting_reply = wr.wants_reply;
    waiting_.erase(waiting_.begin());
  }
  return waiting_.empty();
}

void NetworkBatch::on_completion(WaitContext& waiter, const WorkRequest& wr, Syndrome syndrome,
                                 std::span<char> data) {
  --(wr.work.kind == Work::Kind::Write ? writes_ : others_);
  u64 expected = 0;
  for (const Network::Delivery& delivery : wr.deliveries) expected += padded(delivery.bytes);
  if (syndrome == Syndrome::None && data.size() < expected) syndrome = Syndrome::BadResponse;
  if (failed_at_) return;
  if (syndrome != Syndrome::None) {
    // Earlier requests may not have completed either.
    outcome_ = {0, syndrome};
    failed_at_ = clock_ns();
    return;
  }

  char* next = data.data();
  for (const auto& [request, offset, bytes] : wr.deliveries) {
    if (request->kind == Kind::Atomic) {
      std::memcpy(&request->old, next, sizeof request->old);
    } else if (request->kind == Kind::Indexed) {
      std::memcpy(request->results + offset, next, bytes);
    } else {
      stage(Kind::Write, *request, offset, next, bytes);
    }
    next += padded(bytes);
  }
  if (u64 at; !wr.carried.empty() && data.size() >= expected + sizeof at) {
    std::memcpy(&at, next, sizeof at);
    for (Request* request : wr.carried) request->arrival = {std::max(at, request->arrival.at), true};
  }
  finish_staging(waiter);
  if (network_.needs_flush_ && wr.work.kind == Work::Kind::Read && !wr.buffer) network_.own_.flush_gpu();
}

// Reads or writes part of a request's local memory. Copies with the GPU are collected, to be made together.
void NetworkBatch::stage(Kind kind, const Request& request, u32 offset, char* buffer, u32 bytes) {
  char* local = request.local.address + offset;
  if (request.local.on_gpu()) {
    const KeyedAddress own{reinterpret_cast<u64>(local), request.local.region->key};
    staging_.push_back({kind, false, bytes, own, {buffer, nullptr}, {}, {}, 0});
  } else {
    kind == Kind::Read ? copy_bytes(buffer, local, bytes) : copy_bytes(local, buffer, bytes);
  }
}

void NetworkBatch::finish_staging(WaitContext& waiter) {
  if (staging_.empty()) return;
  const Syndrome syndrome = network_.own_.execute(waiter, waiter.health.me(), staging_).syndrome;
  staging_.clear();
  if (syndrome != Syndrome::None)
    throw_error(ErrorKind::Transport, "staging GPU memory failed: ", describe(syndrome));
}

}  // namespace pyshmem::core
