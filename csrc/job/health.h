// Whether the job has failed, and why. The first failure that a host learns of is the one that its PEs
// report.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include "control.h"
#include "wire_names.h"

namespace pyshmem::core {

class Health {
 public:
  // `controls` holds every PE's as mapped here, or null. `crowded`: there are more busy threads than cores.
  Health(int me, std::vector<Control*> controls, u64 timeout_ns, bool crowded);

  int me() const { return me_; }
  int pes() const { return int(controls_.size()); }
  u64 timeout_ns() const { return timeout_ns_; }
  bool crowded() const { return crowded_; }
  bool on_this_host(int pe) const { return controls_[pe]; }
  Control& control(int pe) const { return *controls_[pe]; }
  Control& own() const { return *own_; }
  Control& first() const { return *first_; }

  // News of other hosts' PEs comes late.
  Standing standing(int pe) const { return std::atomic_ref(first_->standings[pe]).load(); }
  void set_standing(int pe, Standing standing) { std::atomic_ref(first_->standings[pe]).store(standing); }

  bool failed() const { return load(&first_->abort) | load(&own_->trouble.cause); }
  bool stopped() const { return failed() || closed_.load(std::memory_order_relaxed); }

  // Whether a call has told the user of the failure.
  bool reported() const { return reported_; }

  void check() {
    if (stopped()) [[unlikely]]
      raise();
  }

  void fail(ErrorKind kind, const std::string& message);
  // Takes on another host's failure.
  void adopt(const Failure& failure);
  // Null until one has been put into words.
  const Failure* failure() const;
  void report(const char* call, Cause cause, int pe, u64 detail);
  [[noreturn]] void raise();

  // Tells the other PEs of this one's kernels' trouble, and this PE's GPU of any failure.
  void spread();
  void on_failure(std::function<void()> notify);

  // Ends the waits of threads that outlive finalize.
  void close() { closed_ = true; }

  // Notes a collective that a kernel is about to make, in case it finds a mismatch.
  void remember(const Signature& signature) { gpu_call(me_, u32(signature.fingerprint)).record(signature); }

  std::vector<int> neighbours_where(const std::function<bool(const Control&)>& holds) const;
  std::string timeout_text(const char* call, const std::string& awaited) const;

 private:
  RecordedCall& gpu_call(int pe, u32 fingerprint) const {
    return control(pe).gpu_calls[fingerprint % std::size(own_->gpu_calls)];
  }
  std::string describe_gpu_call(int pe, u32 fingerprint) const;
  std::string describe_wait(Awaited what, int pe) const;

  const int me_;
  const std::vector<Control*> controls_;
  Control *const own_, *const first_;
  const u64 timeout_ns_;
  const bool crowded_;
  std::atomic<bool> closed_ = false, reported_ = false;
  std::mutex failing_, notifying_;
  std::function<void()> notify_;
};

// "PE 3", or "PEs 1, 3".
std::string name_pes(const std::vector<int>& pes);

}  // namespace pyshmem::core
