// Carries out what peers ask of this process's memory and receive queues.
#include <rdma/ib_user_ioctl_verbs.h>

#include <random>
#include <utility>

#include "memory.h"
#include "nic.h"

namespace fake_device {
namespace {

constexpr u64 kLateNs = 500'000;
constexpr u32 kInvalidRequestEvent = 2, kAccessErrorEvent = 3;

bool is_atomic(const Packet& packet) { return packet.opcode > Opcode::Read; }

// This is near enough to min_rnr_timer's table, which doubles at every second step and gives 0 the longest.
u32 not_ready_pause_ns(u8 timer) { return 10'000 << (timer ? timer : 32) / 2; }

bool take_receive(QueuePair& qp) {
  return (qp.filling = (qp.srq ? qp.srq->receives : qp.receives).take()).has_value();
}

void finish_receive(QueuePair& qp, const Packet& packet, Syndrome syndrome, u32 lead) {
  Cqe cqe{};
  cqe.kind = syndrome == Syndrome::None ? Cqe::Receive : Cqe::ReceiveError;
  cqe.syndrome = syndrome;
  cqe.qpn = qp.number;
  cqe.user_index = qp.user_index;
  cqe.bytes = lead + packet.length;
  cqe.wqe_counter = std::exchange(qp.filling, {})->index;
  cqe.source_qpn = packet.from_qpn;
  cqe.source_lid = switches().roce ? 0 : packet.from_lid;
  cqe.has_grh = lead && packet.to.global;
  qp.receive_cq->add(cqe);
}

// Puts a piece of a message `lead` bytes into the receive in hand.
Syndrome fill_receive(QueuePair& qp, const Packet& packet, const char* payload, u32 lead) {
  const Domain& domain = qp.srq ? *qp.srq->domain : *qp.domain;
  const SgList& list = qp.filling->local;
  u64 room = 0;
  for (const Sge& entry : list) room += entry.length;
  Syndrome syndrome = Syndrome::None;
  if (lead + packet.length > room) {
    syndrome = Syndrome::LocalLength;
  } else if (!scatter(domain, list, 0, std::string(lead, '\xa5').data(), lead) ||
             !scatter(domain, list, lead + packet.offset, payload, packet.piece)) {
    syndrome = Syndrome::LocalProtection;
  }
  if (syndrome != Syndrome::None || packet.last()) finish_receive(qp, packet, syndrome, lead);
  return syndrome;
}

// The room for the routing header is overwritten, but not with one.
void take_datagram(QueuePair& qp, const Packet& packet, const char* payload) {
  if (take_receive(qp) && fill_receive(qp, packet, payload, kGrhBytes) != Syndrome::None)
    enter_error_state(qp);
}

Syndrome take_message(QueuePair& qp, const Packet& packet, const char* payload) {
  if (!qp.filling && !take_receive(qp)) return count("waits for a receive"), Syndrome::ReceiverNotReady;
  const Syndrome syndrome = fill_receive(qp, packet, payload, 0);
  if (syndrome == Syndrome::None) return syndrome;
  return syndrome == Syndrome::LocalLength ? Syndrome::RemoteInvalidRequest : Syndrome::RemoteOperation;
}

// It is a read and a write, so it is atomic among this NIC's atomics and no others.
std::string apply_atomic(Span word, const Packet& packet) {
  u64 old = 0;
  word.read(0, reinterpret_cast<char*>(&old), packet.length);
  const u64 updated = packet.atomic.applied_to(old);
  if (updated != old) word.write(0, reinterpret_cast<const char*>(&updated), packet.length);
  std::string result(reinterpret_cast<const char*>(&old), packet.length);
  if (packet.length == 4 || switches().swapped_atomics) return {result.rbegin(), result.rend()};
  return result;
}

bool completes_early() { return switches().early_completions || switches().early_gpu_completions; }

// Under adaptive routing, every other write takes a longer way.
bool defer_write(QueuePair& qp, const Packet& packet, const char* payload, bool to_gpu) {
  static std::minstd_rand random(nic().wire.first_lid());
  const bool unseen = switches().early_completions || (to_gpu && switches().early_gpu_completions);
  if (!unseen && (!switches().adaptive || random() % 2)) return false;
  count("late writes");
  if (qp.late.empty()) qp.late_until_ns = now_ns() + kLateNs;
  qp.late.push_back([&qp, packet, data = std::string(payload, packet.piece)] {
    const Span span =
        find_remote(*qp.domain, packet.key, packet.address, packet.length, IB_UVERBS_ACCESS_REMOTE_WRITE);
    if (span.address) span.write(packet.offset, data.data(), packet.piece);
  });
  return true;
}

Syndrome access_memory(QueuePair& qp, const Packet& packet, const char* payload, std::string& result) {
  const bool writes = packet.opcode == Opcode::Write;
  const u32 right = writes              ? IB_UVERBS_ACCESS_REMOTE_WRITE
                    : is_atomic(packet) ? IB_UVERBS_ACCESS_REMOTE_ATOMIC
                                        : IB_UVERBS_ACCESS_REMOTE_READ;
  require(writes || qp.type == QpType::DcTarget || packet.max_reads <= qp.attributes.max_dest_rd_atomic,
          "max_rd_atomic ", +packet.max_reads, " exceeds the peer's max_dest_rd_atomic ",
          +qp.attributes.max_dest_rd_atomic);
  if (!(qp.attributes.qp_access_flags & right)) return Syndrome::RemoteInvalidRequest;
  if (is_atomic(packet) && (switches().no_atomics || packet.address % packet.length)) {
    return Syndrome::RemoteInvalidRequest;
  }
  if (!packet.length) return Syndrome::None;
  const Span span = find_remote(*qp.domain, packet.key, packet.address, packet.length, right);
  if (!span.address) return Syndrome::RemoteAccess;
  if (writes) {
    if (!switches().lost_writes && !defer_write(qp, packet, payload, span.on_gpu))
      span.write(packet.offset, payload, packet.piece);
    return Syndrome::None;
  }
  flush_completed_writes();
  if (is_atomic(packet)) {
    result = apply_atomic(span, packet);
  } else {
    result.resize(packet.piece);
    span.read(packet.offset, result.data(), packet.piece);
  }
  return Syndrome::None;
}

// At least one end must be a full member.
bool same_partition(const QueuePair& qp, const Packet& packet) {
  const u16 own = kPartitionKeys[qp.attributes.pkey_index];
  return !((own ^ packet.partition_key) & 0x7fff) && (own | packet.partition_key) & 0x8000;
}

// Hardware drops any other packet in silence.
bool accepts(const QueuePair& qp, const Packet& packet) {
  if (nic().port_down || (qp.state != State::Rtr && qp.state != State::Rts)) return false;
  if (packet.to.lid != qp.context->lid || !same_partition(qp, packet)) return false;
  if (switches().isolated_rails && (packet.from_lid - packet.to.lid) % kMaxDevices) return false;
  switch (packet.sender) {
    case QpType::Ud:
      return qp.type == QpType::Ud && packet.to.key == qp.attributes.qkey;
    case QpType::Rc:
      return qp.type == QpType::Rc && packet.from_lid == qp.path.lid && packet.from_qpn == qp.path.qpn &&
             packet.psn == qp.expected_psn;
    default:
      return qp.type == QpType::DcTarget && packet.to.key == qp.dc_key;
  }
}

// The requester learns of its bad request from a CQE, and the responder from an asynchronous event.
void reject(QueuePair& qp, const Packet& request, Syndrome syndrome) {
  if (qp.type == QpType::DcTarget) return;  // It goes on serving other initiators.
  if (request.opcode != Opcode::Send) {
    const u32 type = syndrome == Syndrome::RemoteAccess ? kAccessErrorEvent : kInvalidRequestEvent;
    const ib_uverbs_async_event_desc event{qp.user_handle, type, 0};
    qp.context->async_events.post(&event);
    ++qp.async_events;
  }
  // A queue pair that is its own peer fails when it takes the response.
  if (request.from_qpn != qp.number) enter_error_state(qp);
}

}  // namespace

void respond(const Packet& request, const char* payload) {
  QueuePair* qp = nic().find(request.to.qpn);
  const bool accepted = qp && accepts(*qp, request);
  if (request.sender == QpType::Ud) return accepted ? take_datagram(*qp, request, payload) : void();

  Packet response = request;
  response.is_response = true;
  response.to.lid = request.from_lid;
  response.to.qpn = request.from_qpn;
  response.syndrome = Syndrome::RetriesExhausted;
  std::string result;
  if (accepted) {
    require(qp->type == QpType::DcTarget ? request.mtu <= qp->attributes.path_mtu
                                         : request.mtu == qp->attributes.path_mtu,
            "the two ends of a connection have different MTUs");
    const bool is_message = request.opcode == Opcode::Send;
    if (is_message || is_atomic(request)) place_late_writes(*qp);
    response.syndrome =
        is_message ? take_message(*qp, request, payload) : access_memory(*qp, request, payload, result);
    response.pause_ns = not_ready_pause_ns(qp->attributes.min_rnr_timer);
    if (response.syndrome == Syndrome::None) {
      ++qp->expected_psn;
    } else if (response.syndrome != Syndrome::ReceiverNotReady) {
      reject(*qp, request, response.syndrome);
    }
  }
  if (!qp || qp->late.empty() || completes_early()) return nic().wire.send(response, result);
  qp->late.push_back([response, result] { nic().wire.send(response, result); });
}

void place_late_writes(QueuePair& qp) {
  for (const auto& step : std::exchange(qp.late, {})) step();
}

void flush_completed_writes() {
  if (!completes_early()) return;
  for (const auto& [_, qp] : nic().queue_pairs) place_late_writes(*qp);
}

// Receives that are still in a shared queue stay there, for its other queue pairs.
void enter_error_state(QueuePair& qp) {
  qp.state = State::Error;
  while (qp.filling || (!qp.srq && take_receive(qp))) finish_receive(qp, {}, Syndrome::Flushed, 0);
  issue(qp);
}

}  // namespace fake_device
