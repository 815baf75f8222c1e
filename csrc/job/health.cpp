#include "health.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "misuse.h"

namespace pyshmem::core {

Health::Health(int me, std::vector<Control*> controls, u64 timeout_ns, bool crowded)
    : me_(me),
      controls_(std::move(controls)),
      own_(controls_[me]),
      first_(*std::ranges::find_if(controls_, std::identity())),
      timeout_ns_(timeout_ns),
      crowded_(crowded) {}

void Health::fail(ErrorKind kind, const std::string& message) {
  Failure failure{kind, me_, {}};
  std::snprintf(failure.text, sizeof failure.text, "%s", message.c_str());
  adopt(failure);
}

void Health::adopt(const Failure& news) {
  std::lock_guard lock(failing_);
  if (failure()) return;
  // Each PE writes a record of its own and then bids for the abort word, so nobody waits for a winner.
  own_->failure = news;
  own_->failure.text[sizeof news.text - 1] = 0;
  u32 none = 0;
  std::atomic_ref(first_->abort).compare_exchange_strong(none, me_ + 1);
}

const Failure* Health::failure() const {
  const u32 holder = load(&first_->abort);
  return holder ? &control(holder - 1).failure : nullptr;
}

void Health::report(const char* call, Cause cause, int pe, u64 detail) {
  const std::string who = text(call, " on PE ", me_);
  const void* address = reinterpret_cast<const void*>(detail);
  switch (cause) {
    case Cause::Timeout:
      return fail(ErrorKind::Timeout, timeout_text(call, describe_wait(Awaited(detail), pe)));
    case Cause::Completion:
      return fail(ErrorKind::Transport, text(who, ": a ", name_of(Opcode(detail >> 8)), " to PE ", pe,
                                             " failed: ", describe(Syndrome(detail & 0xff)), " (syndrome 0x",
                                             std::hex, detail & 0xff, ")"));
    case Cause::Mismatch:
      return fail(ErrorKind::Mismatch,
                  text(describe_gpu_call(me_, detail >> 32), " while ", describe_gpu_call(pe, u32(detail))));
    case Cause::BadIndex:
      return fail(ErrorKind::Kernel, text("atomic_add_at on PE ", me_, " met the index ", i64(detail),
                                          ", which is out of range"));
    case Cause::Overflow:
      return fail(ErrorKind::Kernel,
                  text("collect on PE ", me_, " gathers ", detail, " bytes, more than a target holds"));
    case Cause::NoSuchOp:
      return fail(ErrorKind::Kernel,
                  text(who, " asked for the reduction '", kReduceNames[detail % std::size(kReduceNames)],
                       "' of floating-point numbers"));
    case Cause::BadGrid:
      return fail(ErrorKind::Kernel, text("dispatch_indirect on PE ", me_, " read ", i64(detail),
                                          " blocks for axis ", pe, " of its grid, which is out of range"));
    case Cause::Misuse:
      return fail(ErrorKind::Kernel, describe(own_->trouble.misuse, me_, pe, pes()));
    case Cause::BadPe:
      return fail(ErrorKind::Kernel, text(who, " named PE ", pe, ", but the job has ", pes(), " PEs"));
    case Cause::NotSymmetric:
      return fail(ErrorKind::Kernel,
                  text(who, " passed an operand at ", address, " that is not within the symmetric GPU heap"));
    default:
      return fail(ErrorKind::Kernel, text(who, " passed the misaligned address ", address));
  }
}

void Health::spread() {
  const Trouble& trouble = own_->trouble;
  if (const u32 cause = load(&trouble.cause); cause && !failure()) {
    report("a kernel", Cause(cause), trouble.pe, trouble.detail);
  }
  std::lock_guard lock(notifying_);
  if (notify_) std::exchange(notify_, nullptr)();
}

void Health::on_failure(std::function<void()> notify) {
  std::lock_guard lock(notifying_);
  notify_ = std::move(notify);
}

void Health::raise() {
  if (!failed()) refuse(ErrorKind::Runtime, "pyshmem was finalized during this call");
  spread();
  reported_ = true;
  const Failure& failure = *this->failure();
  const bool shared = failure.kind == ErrorKind::Timeout || failure.kind == ErrorKind::Mismatch ||
                      failure.kind == ErrorKind::Peer;
  if (failure.pe == me_ || shared) throw Error(failure.kind, failure.text);
  throw Error(ErrorKind::Peer, text("PE ", failure.pe, " failed: ", failure.text));
}

std::vector<int> Health::neighbours_where(const std::function<bool(const Control&)>& holds) const {
  std::vector<int> found;
  for (int pe = 0; pe < pes(); ++pe) {
    if (on_this_host(pe) && holds(control(pe))) found.push_back(pe);
  }
  return found;
}

std::string name_pes(const std::vector<int>& pes) {
  std::string list = pes.size() == 1 ? "PE" : "PEs";
  for (const int& pe : pes) list += text(&pe == pes.data() ? " " : ", ", pe);
  return list;
}

std::string Health::describe_gpu_call(int pe, u32 fingerprint) const {
  if (!on_this_host(pe)) return text("PE ", pe, " was in another collective call");
  const RecordedCall& call = gpu_call(pe, fingerprint);
  if (u32(call.fingerprint) == fingerprint && call.fingerprint)
    return text("PE ", pe, " called ", call.describe());
  return text("a kernel on PE ", pe, " was in collective call 0x", std::hex, fingerprint);
}

std::string Health::timeout_text(const char* call, const std::string& awaited) const {
  return text(call, " on PE ", me_, " timed out after ", timeout_ns_ / 1e9, " s waiting for ", awaited);
}

std::string Health::describe_wait(Awaited what, int pe) const {
  switch (what) {
    case Awaited::Room:
      return text("room in the queue pair to PE ", pe);
    case Awaited::Turn:
      return text("an earlier post to PE ", pe);
    case Awaited::Completion:
      return text("a completion from PE ", pe);
    case Awaited::Retry:
      return text("a contended word on PE ", pe);
    case Awaited::Buffer:
      return text("a buffer for a transfer with PE ", pe);
    case Awaited::Connection:
      return text("a connection to PE ", pe);
    case Awaited::Value:
      return "the condition of a wait_until";
    case Awaited::Event:
      return "an event";
    case Awaited::Barrier:
      return text("PE ", pe, " in barrier_all");
    case Awaited::Stream:
      return "the work on a CUDA stream";
    default:
      return text("PE ", pe, " in a collective call");
  }
}

}  // namespace pyshmem::core
