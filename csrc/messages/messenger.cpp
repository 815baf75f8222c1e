#include "messenger.h"

#include <poll.h>

#include <algorithm>

#include "csrc/common/wait_hint.h"

namespace pyshmem::core::messages {
namespace {

// A put wakes nobody, so the background polls, ever less often while it finds nothing to do. It never
// spins, since it would then have to wait its turn for a core that the program is using.
constexpr u64 kMinPauseNs = 20'000, kMaxPauseNs = 2'000'000;
constexpr size_t kMaxUnreported = 64;

class Counted {
 public:
  explicit Counted(std::atomic<int>& count) : count_(count) { ++count_; }
  Counted(const Counted&) = delete;
  ~Counted() { --count_; }

 private:
  std::atomic<int>& count_;
};

}  // namespace

Messenger::Lock Messenger::take_lock(WaitContext& waiter) {
  if (Lock lock{mutex_, std::try_to_lock}) return lock;
  waiter.before_blocking();
  const Counted waiting(lock_waiters_);
  return Lock(mutex_);
}

// Runs a step of the protocol, under the lock. An error may leave a frame half sent, so it fails the job.
template <class F>
void Messenger::guarded(WaitContext& waiter, F step) {
  try {
    step();
  } catch (const std::exception& error) {
    if (!health_.stopped())
      health_.fail(ErrorKind::Peer, text("PE ", health_.me(), " failed in send or recv: ", error.what()));
  }
  if (health_.stopped()) stop_locked(waiter);
  if (protocol_.ended.empty()) return;
  // Most messages are collected by their own wait, so this keeps the list short.
  while (!unreported_.empty() && !unreported_.back()->needs_report()) unreported_.pop_back();
  for (MessageRef& message : protocol_.ended) {
    if (message->watched_at) watched_.erase({*message->watched_at, message}), hurry();
    unreported_.push_back(std::move(message));
  }
  protocol_.ended.clear();
  ++moves_;
}

void Messenger::hurry() {
  if (!urgent_.exchange(true)) wakeup_.notify();
}

void Messenger::progress(WaitContext& waiter) {
  guarded(waiter, [&] {
    if (!health_.stopped() && protocol_.progress(waiter)) ++moves_;
  });
}

void Messenger::try_progress(WaitContext& waiter) {
  if (lock_waiters_) return;
  if (const Lock lock{mutex_, std::try_to_lock}) progress(waiter);
}

bool Messenger::post(WaitContext& waiter, const MessageRef& message) {
  const Lock lock = take_lock(waiter);
  if (stopped_) return message->status = health_.failed() ? Status::Failed : Status::Cancelled, true;
  guarded(waiter, [&] { protocol_.post(waiter, message); });
  if (stopped_ && message->is_open()) message->status = Status::Failed;  // There was no memory to list it.
  progress(waiter);
  posted_ = true;
  const bool ended = message->collected = !message->is_open();
  if (!ended && std::exchange(asleep_, false)) wakeup_.notify();
  return ended;
}

template <class Condition>
void Messenger::await_move(WaitContext& waiter, const Message& message, u64 since, Condition is_over) {
  const u64 moves = moves_;
  waiter.sleeping = false;
  waiter.wait(Awaited::Value, health_.me(), [&] {
    try_progress(waiter);
    if (!message.is_open()) return true;
    if (is_overdue(message, since)) time_out(waiter, message);
    return is_over() || moves_ != moves;
  });
}

// Only the message's own parts put off the job's timeout. Other traffic may go on for ever.
bool Messenger::is_overdue(const Message& message, u64 since) const {
  return health_.overdue(std::max(since, message.moved_at.load()));
}

void Messenger::time_out(WaitContext& waiter, const Message& message) {
  Lock lock = take_lock(waiter);
  const std::string awaited = message.peers.size() == 1 ? text("PE ", message.peers[0]) : "any PE";
  lock.unlock();
  waiter.before_blocking();
  health_.time_out(message.name(), awaited, health_.others());
}

bool Messenger::wait(WaitContext& waiter, Message& message, u64 deadline) {
  const Counted waiting(waiters_);
  const auto is_late = [&] { return deadline && clock_ns() > deadline; };
  const u64 since = health_.clock();
  for (u64 checked_at = 0; message.is_open();) {
    await_move(waiter, message, since,
               [&] { return polled_.store(true, std::memory_order_relaxed), is_late(); });
    if (!message.is_open()) break;
    if (is_late()) return false;
    // While frames keep moving, no single wait is long enough to do these.
    waiter.before_blocking();
    const u64 now = clock_ns();
    if (!checked_at) checked_at = now;
    if (now - checked_at > WaitContext::kInterruptCheckNs) checked_at = now, waiter.check_interrupt();
  }
  return message.collected = true;
}

void Messenger::watch(WaitContext& waiter, const MessageRef& message) {
  const Lock lock = take_lock(waiter);
  if (message->watched_at) return;
  message->watched_at = health_.clock();
  message->is_open() ? void(watched_.emplace(*message->watched_at, message)) : unreported_.push_back(message);
  hurry();
}

std::vector<u64> Messenger::serve() {
  WaitContext waiter("send or recv", health_, path_.progress());
  for (u64 pause = kMinPauseNs;;) {
    pause = move_all(waiter) ? kMinPauseNs : std::min(2 * pause, kMaxPauseNs);

    Lock lock = take_lock(waiter);
    const std::vector<u64> numbers = take_reports(pause < kMaxPauseNs && protocol_.is_streaming());
    if (!numbers.empty() || stopped_) return numbers;
    // While a program keeps posting, polling costs it less than a wake-up for each message.
    const bool sleeps = asleep_ = !std::exchange(posted_, false) && protocol_.is_idle();
    const MessageRef watched = next_watched(pause == kMaxPauseNs);
    lock.unlock();

    watched ? await_watched(*watched) : sleep(sleeps ? kForever : pause);
    if (watched || sleeps) pause = kMinPauseNs;
  }
}

// A thread in `wait` moves nothing while it runs a signal's handler, which may itself wait for a peer.
bool Messenger::is_attended() { return waiters_ && polled_.exchange(false); }

// Returns whether anything moved.
bool Messenger::move_all(WaitContext& waiter) {
  bool moved = false;
  while (!is_attended() && !urgent_) {
    const u64 moves = moves_;
    try_progress(waiter);
    if (moves_ == moves) break;
    moved = true;
  }
  return moved;
}

// Reporting takes the GIL, which a busy thread keeps for 5 ms. A transfer should not stand still for that.
std::vector<u64> Messenger::take_reports(bool is_streaming) {
  const bool can_wait = !urgent_.exchange(false) && unreported_.size() < kMaxUnreported;
  if (can_wait && is_streaming) return {};
  std::vector<u64> numbers;
  for (const MessageRef& message : std::exchange(unreported_, {})) {
    if (message->needs_report()) numbers.push_back(message->number);
  }
  return numbers;
}

// The message for the background to wait for, if any.
MessageRef Messenger::next_watched(bool is_quiet) const {
  if (watched_.empty()) return nullptr;
  const auto& [since, oldest] = *watched_.begin();
  return is_quiet || is_overdue(*oldest, since) ? oldest : nullptr;
}

void Messenger::await_watched(const Message& message) {
  WaitContext waiter(message.name(), health_, path_.progress());
  waiter.multithreaded = true;
  try {
    await_move(waiter, message, *message.watched_at, [&] { return urgent_.load(); });
  } catch (const Error&) {
    stop(waiter);
  }
}

void Messenger::sleep(u64 ns) {
  pollfd event{wakeup_.fd, POLLIN, 0};
  const timespec longest{0, long(ns)};
  if (ppoll(&event, 1, ns == kForever ? nullptr : &longest, nullptr) > 0) wakeup_.clear();
}

void Messenger::close_group(WaitContext& waiter, u64 group) {
  const Lock lock = take_lock(waiter);
  guarded(waiter, [&] { protocol_.close_group(group); });
}

void Messenger::stop(WaitContext& waiter) {
  const Lock lock = take_lock(waiter);
  guarded(waiter, [&] { stop_locked(waiter); });
}

void Messenger::stop_locked(WaitContext& waiter) {
  if (std::exchange(stopped_, true)) return;
  protocol_.stop(waiter);
  hurry();
}

void Messenger::announce_stop(WaitContext& waiter) {
  const Lock lock = take_lock(waiter);
  protocol_.announce_stop(waiter);
}

}  // namespace pyshmem::core::messages
