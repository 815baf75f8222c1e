#include "health.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <thread>
#include <utility>

#include "exit_deadline.h"
#include "misuse.h"
#include "routing_errors.h"

namespace pyshmem::core {
namespace {

constexpr u64 kAnswerNs = 1'000'000'000;
constexpr u64 kDeathReportNs = 200'000'000;
constexpr u64 kStragglersNs = 20'000'000;  // A kernel's threads time out one by one.
// Long enough for the answer to a liveness poll, on which a wait in finalize depends.
constexpr u64 kMinFinalizeNs = 3'000'000'000;
constexpr size_t kMaxSuspects = 6;

std::string describe_unmet(const UnmetWait& unmet) {
  return with_type(unmet.word, [&]<class T>(T) {
    return text(" (it saw ", bit_cast<T>(unmet.seen), ", and awaited a value ",
                kCmpSymbols[u32(unmet.cmp) % std::size(kCmpSymbols)], " ", bit_cast<T>(unmet.awaited), ")");
  });
}

// Returns 0 if stderr is closed.
u64 stderr_identity() {
  struct stat status;
  return fstat(STDERR_FILENO, &status) ? 0 : mix(mix(1, status.st_dev), status.st_ino);
}

}  // namespace

Health::Health(int me, std::vector<Control*> controls, u64 timeout_ns, bool oversubscribed)
    : me_(me),
      controls_(std::move(controls)),
      own_(controls_[me]),
      first_(*std::ranges::find_if(controls_, std::identity())),
      timeout_ns_(timeout_ns),
      oversubscribed_(oversubscribed) {
  activity().start();
}

bool Health::overdue(u64 since, u64 grace_ns) const {
  const u64 limit = std::max(timeout_ns_, pe_state(me_) >= PeState::Leaving ? kMinFinalizeNs : 0);
  return timeout_ns_ && clock() > std::max(since, extended_at_.load()) + limit + grace_ns;
}

void Health::fail(ErrorKind kind, const std::string& message) {
  Failure failure{kind, me_, {}};
  std::snprintf(failure.text, sizeof failure.text, "%s", message.c_str());
  adopt(failure);
}

void Health::adopt(const Failure& incoming) {
  std::lock_guard lock(failing_);
  if (failure()) return;
  // Each PE writes a record of its own and then tries to set the abort word, so no PE waits for another.
  own_->failure = incoming;
  own_->failure.text[sizeof incoming.text - 1] = 0;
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
      return report_timeout(call, Awaited(u32(detail)), pe, detail >> 32);
    case Cause::Completion:
      // The transport may notice a dead PE before the watchdog does, but the watchdog gives the better
      // message.
      if (pe != me_ && Syndrome(detail & 0xff) == Syndrome::RetriesExhausted)
        wait_briefly(kDeathReportNs, [] { return false; });
      return fail(ErrorKind::Transport, text(who, ": a ", name_of(Opcode(detail >> 8)), " to PE ", pe,
                                             " failed: ", describe_failure(detail)));
    case Cause::Mismatch:
      return report_mismatch(pe, detail >> 32, u32(detail));
    case Cause::BadIndex:
      return fail(ErrorKind::Kernel, text("an access by index on PE ", me_, " met the index ", i64(detail),
                                          ", which is out of range"));
    case Cause::Overflow:
      return fail(ErrorKind::Kernel, text("a collect or an alltoallv gathers ", detail, " bytes on PE ", me_,
                                          ", more than its target holds"));
    case Cause::BadCounts:
      return fail(ErrorKind::Kernel, text("alltoallv on PE ", me_,
                                          " has a negative count, or counts that add up to more than the ",
                                          detail, " rows of its source"));
    case Cause::UnexpectedRows:
      return fail(ErrorKind::Mismatch, text("PE ", pe, " sends ", detail, " rows in alltoallv to PE ", me_,
                                            ", which expects another number"));
    case Cause::BadExpert:
      return fail(ErrorKind::Kernel, describe_bad_expert(me_, pe, detail));
    case Cause::OverCapacity:
      return fail(ErrorKind::Kernel, describe_over_capacity(me_, detail, pe));
    case Cause::ShortOutputs:
      return fail(ErrorKind::Kernel, text("combine on PE ", me_, " has outputs of ", pe,
                                          " rows, but its experts were sent ", detail));
    case Cause::OtherBatch:
      return fail(ErrorKind::Mismatch,
                  text("PE ", me_, " and PE ", pe, " passed the batches of different dispatches"));
    case Cause::NoSuchOp:
      return fail(ErrorKind::Kernel,
                  text(who, " asked for the reduction '", kReduceNames[detail % std::size(kReduceNames)],
                       "' of ", Reduce(detail) == Reduce::Avg ? "integers" : "floating-point numbers"));
    case Cause::BadGrid:
      return fail(ErrorKind::Kernel, text("dispatch_indirect on PE ", me_, " read ", i64(detail),
                                          " blocks for axis ", pe, " of its grid, which is out of range"));
    case Cause::Misuse:
      return fail(ErrorKind::Kernel, describe(own_->device_error.misuse, me_, pe, pes()));
    case Cause::BadPe:
      return fail(ErrorKind::Kernel, text(who, " named PE ", pe, ", but the job has ", pes(), " PEs"));
    case Cause::NotSymmetric:
      return fail(ErrorKind::Kernel,
                  text(who, " passed an operand at ", address, " that is not within the symmetric GPU heap"));
    default:
      return fail(ErrorKind::Kernel, text(who, " passed the misaligned address ", address));
  }
}

void Health::report_timeout(const char* call, Awaited what, int pe, u32 fingerprint) {
  if (what == Awaited::Collective) {
    wait_briefly(kStragglersNs, [] { return false; });
    std::vector absent{pe};
    for (const u32& mark : own_->device_error.absent) {
      if (const int other = int(load(&mark)) - 1; other >= 0 && other != pe) absent.push_back(other);
    }
    std::ranges::sort(absent);
    const RecordedCall* known = recorded(me_, fingerprint);
    return time_out(call, text(name_pes(absent), " in ", known ? known->describe() : "a collective call"),
                    absent);
  }
  // Any PE may be the cause of these waits.
  const bool any_pe = what == Awaited::Value || what == Awaited::Barrier || what == Awaited::Stream;
  std::vector<int> suspects = any_pe ? others() : std::vector<int>();
  std::erase(suspects, pe);
  if (pe != me_ && pe >= 0 && pe < pes()) suspects.insert(suspects.begin(), pe);
  const UnmetWait& unmet = own_->device_error.unmet;
  const auto has_unmet = [&] { return load(&unmet.valid); };
  if (what == Awaited::Value && load(&own_->device_error.cause)) wait_briefly(kStragglersNs, has_unmet);
  time_out(call,
           describe_wait(what, pe) + (what == Awaited::Value && has_unmet() ? describe_unmet(unmet) : ""),
           suspects);
}

void Health::report_mismatch(int pe, u32 ours, u32 theirs) {
  const auto calls =
      ask({{StatusQuestion::kGpuCall, u16(me_), ours}, {StatusQuestion::kGpuCall, u16(pe), theirs}});
  if (ours == theirs) {
    return fail(ErrorKind::Mismatch, text(calls[0], " with other values than PE ", pe,
                                          " in an operand that must be the same on all"));
  }
  fail(ErrorKind::Mismatch,
       text(calls[0], " while ",
            calls[1].empty() ? text("PE ", pe, " was in another collective call") : calls[1]));
}

void Health::time_out(const char* call, const std::string& awaited, const std::vector<int>& suspects) {
  std::vector<StatusQuestion> questions;
  for (const int pe : suspects) {
    if (questions.size() < kMaxSuspects) questions.push_back({StatusQuestion::kActivity, u16(pe)});
  }
  std::string message = timeout_text(call, awaited);
  auto pe = suspects.begin();
  for (const std::string& answer : ask(questions)) {
    message += "; " + (answer.empty() ? text("the host of PE ", *pe, " does not answer") : answer);
    ++pe;
  }
  fail(ErrorKind::Timeout, message);
}

std::vector<std::string> Health::ask(const std::vector<StatusQuestion>& questions) {
  std::vector<std::string> answers;
  std::vector<const RemoteStatusQuery::Entry*> entries;
  for (const StatusQuestion question : questions) {
    const bool is_local = on_this_host(question.pe);
    answers.push_back(is_local ? answer(question) : "");
    entries.push_back(is_local ? nullptr : job_state().status_query.ask(question));
  }
  wait_briefly(kAnswerNs, [&] {
    return std::ranges::all_of(entries, [](const auto* entry) { return !entry || load(&entry->answered); });
  });
  for (size_t i = 0; i < entries.size(); ++i) {
    if (entries[i] && load(&entries[i]->answered)) answers[i] = entries[i]->answer;
  }
  return answers;
}

// Gives up early if another PE or thread has recorded the failure meanwhile.
void Health::wait_briefly(u64 timeout_ns, const std::function<bool()>& holds) {
  for (const u64 start = clock_ns(); !holds() && !failure() && clock_ns() - start < timeout_ns;) {
    if (poll_relay_) poll_relay_();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// The status is set first, because a peer that the failure wakes would set one of its own.
void Health::abort_job(const std::string& why, int status) {
  set_exit_status(status);
  fail(ErrorKind::Peer, why);
}

void Health::set_exit_status(int status) {
  u32 none = 0;
  std::atomic_ref(job_state().exit_status).compare_exchange_strong(none, 1 + u8(status));
}

std::optional<int> Health::exit_status() const {
  const u32 exit_status = load(&job_state().exit_status);
  return exit_status ? std::optional<int>(exit_status - 1) : std::nullopt;
}

void Health::print_failure(const std::string& why) {
  const std::lock_guard lock(printing_);
  if (exit_status() == 0 || std::exchange(printed_, true)) return;
  if (!failure()) return print_line(why);
  // Each log should have the line, but PEs that share one, as under torchrun, should not repeat it.
  const u64 own = stderr_identity();
  u64 taken = 0;
  const bool is_first = std::atomic_ref(first_->printing_to).compare_exchange_strong(taken, own);
  for (const u64 start = clock_ns(); own && taken == own && clock_ns() - start < kDeathReportNs;) {
    if (load(&first_->printed)) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  print_line(failure()->text);
  if (is_first) store(&first_->printed, 1u);
}

void Health::propagate_failure() {
  const DeviceError& device_error = own_->device_error;
  if (const u32 cause = load(&device_error.cause); cause && !failure()) {
    report("a kernel", Cause(cause), device_error.pe, device_error.detail);
  }
  std::lock_guard lock(notifying_);
  if (notify_) std::exchange(notify_, nullptr)();
}

void Health::on_failure(std::function<void()> notify) {
  std::lock_guard lock(notifying_);
  notify_ = std::move(notify);
}

void Health::raise() {
  if (!failed()) throw_error(ErrorKind::Runtime, "pyshmem was finalized during this call");
  propagate_failure();
  reported_ = true;
  store(&own_->saving, 1u);
  use_whole_limit();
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

void print_line(const std::string& line) {
  const std::string whole = text("pyshmem: ", line, "\n");
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, whole.data(), whole.size());
}

std::string name_pes(const std::vector<int>& pes) {
  std::string list = pes.size() == 1 ? "PE" : "PEs";
  for (const int& pe : pes) list += text(&pe == pes.data() ? " " : ", ", pe);
  return list;
}

std::string died_message(int pe) {
  return text("PE ", pe, " died: it was killed, or exited without finalizing");
}

std::vector<int> Health::others() const {
  std::vector<int> found;
  for (int pe = 0; pe < pes(); ++pe) {
    if (pe != me_) found.push_back(pe);
  }
  return found;
}

const RecordedCall* Health::recorded(int pe, u32 fingerprint) const {
  const RecordedCall& call = gpu_call(pe, fingerprint);
  return call.fingerprint && u32(call.fingerprint) == fingerprint ? &call : nullptr;
}

std::string Health::answer(StatusQuestion question) const {
  const int pe = question.pe;
  if (question.kind == StatusQuestion::kActivity)
    return text("PE ", pe, " ",
                load(&control(pe).finished) ? "has finalized" : control(pe).activity.describe());
  if (const RecordedCall* call = recorded(pe, question.fingerprint))
    return text("PE ", pe, " called ", call->describe());
  return text("a kernel on PE ", pe, " was in collective call 0x", std::hex, question.fingerprint);
}

std::string Health::timeout_text(const char* call, const std::string& awaited) const {
  return text(call, " on PE ", me_, " timed out after ", timeout_ns_ / 1e9, " s waiting for ", awaited);
}

std::string Health::describe_wait(Awaited what, int pe) const {
  const std::string peer = pe < 0 ? "the PEs that share a DC initiator" : text("PE ", pe);
  switch (what) {
    case Awaited::RingSpace:
      return text("room in the queue pair to ", peer);
    case Awaited::Completion:
      return text("a completion from ", peer);
    case Awaited::Retry:
      return text("a contended word on PE ", pe);
    case Awaited::Buffer:
      return text("a buffer for a transfer with ", peer);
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
