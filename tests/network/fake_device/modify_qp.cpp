// The way from reset to ready, and the attributes that each step takes.
#include <algorithm>

#include "driver.h"

namespace fake_device {
namespace {

// The bits of a command's attribute mask.
enum : u32 {
  kState = 1 << 0,
  kAccessFlags = 1 << 3,
  kPkeyIndex = 1 << 4,
  kPort = 1 << 5,
  kQkey = 1 << 6,
  kAddressVector = 1 << 7,
  kPathMtu = 1 << 8,
  kTimeout = 1 << 9,
  kRetryCount = 1 << 10,
  kRnrRetry = 1 << 11,
  kRqPsn = 1 << 12,
  kMaxRdAtomic = 1 << 13,
  kMinRnrTimer = 1 << 15,
  kSqPsn = 1 << 16,
  kMaxDestRdAtomic = 1 << 17,
  kDestQpn = 1 << 20,
};

constexpr u32 kPsnMask = 0xffffff;
constexpr u32 kToSend = kSqPsn | kMaxRdAtomic | kRetryCount | kRnrRetry | kTimeout;

struct Step {
  QpType type;
  State from, to;
  u32 required, optional;  // besides the state
};

constexpr Step kSteps[] = {
    {QpType::Ud, State::Reset, State::Init, kPkeyIndex | kPort | kQkey, 0},
    {QpType::Ud, State::Init, State::Rtr, 0, kPkeyIndex | kQkey},
    {QpType::Ud, State::Rtr, State::Rts, kSqPsn, kQkey},
    {QpType::Rc, State::Reset, State::Init, kPkeyIndex | kPort | kAccessFlags, 0},
    {QpType::Rc, State::Init, State::Rtr,
     kAddressVector | kPathMtu | kDestQpn | kRqPsn | kMaxDestRdAtomic | kMinRnrTimer,
     kAccessFlags | kPkeyIndex},
    {QpType::Rc, State::Rtr, State::Rts, kToSend, kAccessFlags | kMinRnrTimer},
    {QpType::DcInitiator, State::Reset, State::Init, kPkeyIndex | kPort, 0},
    {QpType::DcInitiator, State::Init, State::Rtr, kPathMtu, kPkeyIndex | kAddressVector},
    {QpType::DcInitiator, State::Rtr, State::Rts, kToSend, kMinRnrTimer},
    {QpType::DcTarget, State::Reset, State::Init, kPkeyIndex | kPort | kAccessFlags, 0},
    {QpType::DcTarget, State::Init, State::Rtr, kMinRnrTimer | kAddressVector | kPathMtu, 0},
};

void check_step(const QueuePair& qp, State to, u32 mask) {
  constexpr const char* kNames[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};
  require(to <= State::Error, "ibv_modify_qp to an unknown state");
  const std::string name = text("ibv_modify_qp from ", kNames[int(qp.state)], " to ", kNames[int(to)]);
  if (to == State::Error) return require(!mask, name, " takes no attributes");
  for (const Step& step : kSteps) {
    if (step.type != qp.type || step.from != qp.state || step.to != to) continue;
    const u32 lacking = step.required & ~mask, extra = mask & ~(step.required | step.optional);
    require(!lacking, name, " lacks attributes 0x", std::hex, lacking);
    return require(!extra, name, " does not take attributes 0x", std::hex, extra);
  }
  abort_with(name + " is no step on the way to RTS");
}

void set_attributes(QueuePair& qp, const ib_uverbs_modify_qp& given) {
  const auto set = [&](u32 bit, auto field, const char* name, u64 least, u64 most) {
    if (!(given.attr_mask & bit)) return;
    const u64 value = qp.attributes.*field = given.*field;
    require(least <= value && value <= most, "ibv_modify_qp has ", name, " ", value, ", not ", least, " to ",
            most);
  };
#define SET(bit, field, least, most) set(bit, &ib_uverbs_modify_qp::field, #field, least, most)
  SET(kPkeyIndex, pkey_index, 0, kPartitionKeys.size() - 1);
  SET(kPort, port_num, 1, 1);
  SET(kQkey, qkey, 0, 0x7fffffff);  // Those with the top bit take a privilege.
  SET(kAccessFlags, qp_access_flags, 0, 15);
  SET(kPathMtu, path_mtu, 1, active_mtu());
  SET(kDestQpn, dest_qp_num, 2, 0xffffff);
  SET(kRqPsn, rq_psn, 0, kPsnMask);
  SET(kSqPsn, sq_psn, 0, kPsnMask);
  SET(kMaxDestRdAtomic, max_dest_rd_atomic, 0, kMaxReads);
  SET(kMaxRdAtomic, max_rd_atomic, 0, kMaxReads);
  SET(kMinRnrTimer, min_rnr_timer, 0, 31);
  SET(kTimeout, timeout, 1, 31);  // With 0 it would wait for a dead peer for ever.
  SET(kRetryCount, retry_cnt, 0, 7);
  SET(kRnrRetry, rnr_retry, 0, 7);
#undef SET
  if (given.attr_mask & kAddressVector) qp.attributes.dest = given.dest;
  if (given.attr_mask & kDestQpn) qp.path.qpn = given.dest_qp_num;
  if (given.attr_mask & kRqPsn) qp.expected_psn = given.rq_psn;
  if (given.attr_mask & kSqPsn) qp.next_psn = qp.oldest_psn = given.sq_psn;
}

}  // namespace

int modify_qp(const Command& command) {
  const auto given = command.in<ib_uverbs_modify_qp>();
  QueuePair& qp = command.get<QueuePair>(given.qp_handle);
  require(given.attr_mask & kState, "ibv_modify_qp lacks IBV_QP_STATE");
  const State to{given.qp_state};
  check_step(qp, to, given.attr_mask & ~kState);
  if (given.attr_mask & kAddressVector) {
    // DC has no one peer, but the kernel still wants a GRH on Ethernet.
    require(given.dest.is_global || !switches().roce, "a path is without a GRH, which RoCE needs");
    if (const int error = qp.type == QpType::Rc ? resolve(given.dest, qp.path, "queue pairs") : 0)
      return error;
  }
  set_attributes(qp, given);
  qp.state = to;
  if (to == State::Error) enter_error_state(qp);

  mlx5_ib_modify_qp_resp driver{};
  if (qp.type == QpType::DcTarget && to == State::Rtr) driver = {8, qp.number, 0, 0};
  return command.reply(ib_uverbs_ex_modify_qp_resp{}, driver);
}

}  // namespace fake_device
