#include "group.h"

#include <algorithm>
#include <utility>

#include "csrc/rma/host/diagnostic_read.h"

namespace pyshmem::core {

constexpr int kStepBits = 12;
static_assert(2 * kMaxPes <= 1 << kStepBits);

Group::Group(const GroupResources& resources, std::vector<int> pes)
    : pages(resources.pages),
      health_(resources.health),
      path_(resources.path),
      pes_(std::move(pes)),
      size_(pes_.size()),
      rank_(std::ranges::find(pes_, health_.me()) - pes_.begin()),
      direct_(std::ranges::all_of(pes_, [&](int pe) { return path_.direct(pe); })),
      memory_(*reinterpret_cast<GroupMemory*>(resources.memory)),
      bank_bytes_(resources.bank_bytes),
      epoch_(resources.first_epoch) {}

// This is a dissemination barrier. In round r, each member sends its merged payload to the member 2^r ahead,
// and receives from the one 2^r behind. Some members are merged twice, which does not change a minimum, a
// maximum or an AND.
u64 Group::agree(WaitContext& waiter, const Signature& signature, u64 votes, const void* data, u64 bytes) {
  memory_.last_call.record(signature);
  store(&memory_.counts.epoch, ++epoch_);
  merged_.lowest = merged_.highest = signature.fingerprint >> 16 << 16 | rank_;
  merged_.votes = votes;
  if (bytes) copy_bytes(merged_.blocks, static_cast<const char*>(data), bytes);

  GroupMemory::BarrierSlot* slot = memory_.barrier_slots[epoch_ & 1];
  for (int hop = 1; hop < size_; hop *= 2, ++slot) {
    const int ahead = rank_ + hop - (rank_ + hop < size_ ? 0 : size_),
              behind = rank_ - hop + (rank_ < hop ? size_ : 0);
    const u64 new_bytes = std::min(hop, size_ - hop) * bytes;
    path_.put_with_flag(waiter, &slot->payload, &merged_, offsetof(BarrierPayload, blocks) + new_bytes,
                        &slot->epoch, epoch_, pes_[ahead]);
    await_member(waiter, *this, pes_[behind], [&] { return load(&slot->epoch) == epoch_; });
    const BarrierPayload& received = slot->payload;
    merged_.lowest = std::min(merged_.lowest, received.lowest);
    merged_.highest = std::max(merged_.highest, received.highest);
    merged_.votes &= received.votes;
    if (new_bytes) copy_bytes(merged_.blocks + hop * bytes, received.blocks, new_bytes);
  }
  if ((merged_.lowest ^ merged_.highest) >> 16)
    report_mismatch(waiter, u16(merged_.lowest), u16(merged_.highest));
  return merged_.votes;
}

void Group::send_step(WaitContext& waiter, char* target, const char* source, u64 bytes, int member,
                      int step) {
  path_.put_signal(waiter, target, source, bytes, &memory_.step_flag, round_ << kStepBits | step,
                   pes_[member]);
}

void Group::await_step(WaitContext& waiter, int step, int sender) {
  await_member(waiter, *this, pes_[sender],
               [&] { return load(&memory_.step_flag) >= (round_ << kStepBits | step); });
}

void Group::clear() {
  for (auto& bank : memory_.barrier_slots) {
    for (int round = 0; 1 << round < size_; ++round) bank[round].epoch = 0;
  }
  memory_.step_flag = 0;
  memory_.counts = {};
}

std::vector<int> Group::missing(WaitContext& waiter, int awaited) const {
  const auto counts = diagnostic_read(waiter, path_, pes_, memory_.counts);
  std::vector<int> absent;
  for (int member = 0; member < size_; ++member) {
    if (!counts[member] || counts[member]->epoch < epoch_) absent.push_back(pes_[member]);
  }
  return absent.empty() ? std::vector{awaited} : absent;
}

void Group::check_devices(WaitContext& waiter, int remote_pe) const {
  std::vector<int> asked;
  std::ranges::copy_if(pes_, std::back_inserter(asked),
                       [&](int pe) { return pe == remote_pe || health_.on_this_host(pe); });
  const auto counts = diagnostic_read(waiter, path_, asked, memory_.counts);
  for (size_t i = 0; i < asked.size(); ++i) {
    const auto [launches, epoch] = counts[i].value_or(memory_.counts);
    if (launches != kUncounted && launches > memory_.counts.launches && epoch < epoch_) {
      health_.fail(ErrorKind::Mismatch,
                   text("PE ", health_.me(), " called ", waiter.name, " on the CPU while PE ", asked[i],
                        " made a collective call on the GPU"));
    }
  }
}

void Group::report_mismatch(WaitContext& waiter, int one, int other) {
  const std::vector pair{pes_[std::min(one, other)], pes_[std::max(one, other)]};
  const auto calls = diagnostic_read(waiter, path_, pair, memory_.last_call);
  const auto called = [&](int which) {
    return text("PE ", pair[which],
                calls[which] ? " called " + calls[which]->describe() : " was in another collective call");
  };
  for (const int side : {0, 1}) {
    if (!calls[side] || calls[side]->fingerprint != kFinalize.fingerprint) continue;
    health_.fail(ErrorKind::Peer, text("PE ", pair[side], " left the job while ", called(1 - side)));
  }
  health_.fail(ErrorKind::Mismatch, text(called(0), " while ", called(1)));
  health_.raise();
}

}  // namespace pyshmem::core
