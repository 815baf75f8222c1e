#include "c_callers.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace pyshmem::core {
namespace {

// Both are guarded by the GIL. A record outlives its thread, for its counts, and passes to a later one.
auto& callers = *new std::deque<CCaller>;
auto& ended_jobs = *new std::vector<nb::object>;

// Makes every thread of the process execute a fence. Returns whether the kernel can.
bool fence_all_threads() {
  return !syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) &&
         !syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0);
}

}  // namespace

CCaller& CCaller::enrol() {
  struct Enrolment {
    CCaller* caller = nullptr;
    ~Enrolment() {
      if (caller) caller->thread_ = nullptr;  // A new thread may get this one's address.
    }
  };
  thread_local Enrolment own;
  if (!own.caller) {
    const nb::gil_scoped_acquire gil;
    const auto spare = std::ranges::find_if(callers, [](const CCaller& each) { return !each.thread_; });
    own.caller = spare == callers.end() ? &callers.emplace_back() : &*spare;
    own.caller->thread_ = __builtin_thread_pointer();
  }
  // Two threads that share an entry must not keep taking it from each other.
  if (const CCaller* cached = cache_entry(); !cached || !cached->thread_) cache_entry() = own.caller;
  return *own.caller;
}

void CCaller::change_job(Runtime* next, nb::object previous) {
  running_ = nullptr;
  ++latest_arrays_version_;
  if (previous) ended_jobs.push_back(std::move(previous));
  const auto others = [](auto holds) {
    return std::ranges::any_of(
        callers, [&](CCaller& each) { return each.thread_ != __builtin_thread_pointer() && holds(each); });
  };
  const bool idle = !others([](CCaller& each) { return each.thread_ != nullptr; }) ||
                    (fence_all_threads() && !others([](CCaller& each) { return each.in_call_.load(); }));
  std::vector<nb::object> dropped;
  if (idle && !ended_jobs.empty()) {
    // A job that has failed may use the operands for as long as its engine runs.
    PendingOperands& pending = nb::cast<Runtime&>(ended_jobs.back()).job.context.pending_operands;
    for (CCaller& each : callers) {
      if (each.held_.empty()) continue;
      auto* held = new std::vector(std::exchange(each.held_, {}));
      pending.add(nb::capsule(held, [](void* address) noexcept {
        const std::unique_ptr<std::vector<Owner>> owners(static_cast<std::vector<Owner>*>(address));
        for (const Owner& owner : *owners) owner.release(owner.object);
      }));
    }
    dropped.swap(ended_jobs);
  }
  if (!next) return;
  for (CCaller& each : callers) each.traffic = {}, each.quiets = 0;
  next->job.heap->on_arrays_changed([] { ++latest_arrays_version_; });
  running_ = next;
}

void CCaller::add_counts(Usage& usage) {
  for (const CCaller& each : callers) {
    usage.quiets += each.quiets;
    for (size_t pe = 0; pe < usage.traffic.size(); ++pe) usage.traffic[pe] += each.traffic[pe];
  }
}

bool CCaller::search(const Job& job, const char* low, const char* high) {
  const auto remember_from = [&](const auto& arrays) {
    const auto array = arrays.lower_bound(low);
    if (array == arrays.end() || high > array->second) return false;
    recent_[next_recent_++ % recent_.size()] = {array->first, array->second};
    return arrays_.insert(*array), true;
  };
  if (const u64 latest = latest_arrays_version_; std::exchange(arrays_version_, latest) != latest) {
    arrays_.clear(), recent_ = {};
    activity = &job.health.activity();
    direct_offsets.fill(kUnmapped);
    for (int pe = 0; pe < job.health.pes(); ++pe) {
      if (job.context.path.direct(pe)) direct_offsets[pe] = job.heap->peer_offsets()[pe];
    }
  }
  if (remember_from(arrays_)) return true;
  const nb::gil_scoped_acquire gil;
  // The job may have ended meanwhile, and the copies must not then pass for the next one's.
  if (const Runtime* running = running_; !running || &running->job != &job) return arrays_version_ = 0, false;
  return remember_from(job.heap->arrays_descending());
}

bool CCaller::hold(Owner owner, u64 bytes) {
  constexpr u64 kMaxOwners = 4096, kMaxBytes = 64 << 20;
  if (!held_.empty() && held_.back().object == owner.object) return owner.release(owner.object), false;
  held_bytes_ = (held_.empty() ? 0 : held_bytes_) + bytes;
  held_.push_back(owner);
  // One large operand is no reason to give up overlapping its transfer.
  return held_.size() >= kMaxOwners || held_bytes_ - bytes >= kMaxBytes;
}

void CCaller::release_held() {
  std::vector<Owner> held;
  {
    const Use use(*this);  // Once the job has ended, they are `change_job`'s to release.
    if (!running_.load(std::memory_order_acquire) || held_.empty()) return;
    held.swap(held_);
  }
  for (const Owner& owner : held) owner.release(owner.object);
}

}  // namespace pyshmem::core
