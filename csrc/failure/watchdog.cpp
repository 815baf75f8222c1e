#include "watchdog.h"

#include <sys/socket.h>
#include <sys/wait.h>

#include <utility>

#include "exit_deadline.h"
#include "fatal_signals.h"

namespace pyshmem::core {
namespace {

using namespace std::chrono_literals;

constexpr int kTickMs = 100, kFastTickMs = 1;
// Time for kernels to return, which MPS needs, and for other hosts to be told before the launcher kills this
// PE.
constexpr auto kExitDelay = 250ms;
constexpr auto kCloseFilesTimeout = 900ms;  // before a fatal signal is delivered
// This is far longer than the end of a stall takes to reach other hosts.
constexpr u64 kDeadlockNs = 1'000'000'000;

// How the process behind a socket that has hung up ended, as `wait` gives it, or 0 if that is not known.
int peer_status(int socket) {
  ucred peer;
  socklen_t bytes = sizeof peer;
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) ? 0 : wait_status(peer.pid).value_or(0);
}

std::string killed_message(int pe, int signal) {
  return text("PE ", pe, " was killed by ", fatal_signals::name_of(signal));
}

void report_dead_peer(Health& health, int pe, int socket) {
  const int status = peer_status(socket);
  if (WIFSIGNALED(status))
    return health.abort_job(killed_message(pe, WTERMSIG(status)), 128 + WTERMSIG(status));
  if (status)
    return health.abort_job(text("PE ", pe, " exited with status ", WEXITSTATUS(status)),
                            WEXITSTATUS(status));
  health.abort_job(died_message(pe), 1);
}

// Launchers kill all PEs as soon as one has gone.
void save_with_neighbours(Health& health) {
  const auto deadline = std::chrono::steady_clock::now() + kCloseFilesTimeout;
  store(&health.own().saving, 1u);
  close_files_within(kCloseFilesTimeout);
  store(&health.own().saving, 0u);
  const auto is_saving = [](const Control& other) { return load(&other.saving); };
  while (!health.neighbours_where(is_saving).empty() && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(10ms);
}

}  // namespace

Watchdog::Watchdog(Health& health, const Sockets& sockets, bool flexible_deadlines)
    : health_(health),
      neighbours_(sockets.neighbours),
      relay_(health, sockets.hosts),
      deadlines_(health, flexible_deadlines, sockets.hosts) {
  fatal_signals::wakeup();
  if (!neighbours_.empty()) {
    const auto next = neighbours_.upper_bound(health.me());
    const auto [pe, socket] = *(next == neighbours_.end() ? neighbours_.begin() : next);
    peer_monitor_.emplace(health.own().alive, health.control(pe).alive, [this, pe = pe, socket = socket] {
      report_dead_peer(health_, pe, socket);
      health_.print_failure();
      wake();
    });
  }
  thread_ = std::thread(&Watchdog::run, this);
}

void Watchdog::poll_faster() {
  polling_fast_ = true;
  wakeup_.notify();
}

void Watchdog::stop() {
  stopping_ = true;
  wakeup_.notify();
  peer_monitor_.reset();
  if (thread_.joinable()) thread_.join();
}

void Watchdog::run() {
  become_service_thread("watch");  // A signal's handler waits for this thread.

  std::vector<pollfd> fds;
  while (!stopping_) {
    fds = {{wakeup_.fd, POLLIN, 0}, {fatal_signals::wakeup().fd, POLLIN, 0}};
    for (const auto& [pe, socket] : neighbours_) fds.push_back({socket, POLLRDHUP, 0});
    relay_.add_fds(fds);
    poll(fds.data(), fds.size(), polling_fast_ ? kFastTickMs : kTickMs);
    if (fds[0].revents) wakeup_.clear();

    const u64 now = clock_ns();
    health_.activity().tick(now);
    // Dead peers are handled first, since the launcher responds to their deaths with a signal to this PE.
    check_neighbours(std::span(fds).subspan(2));
    relay_.exchange();
    if (fds[1].revents) report_fatal_signal(fatal_signals::signal());
    check_kernels(now);
    check_gate(now);
    deadlines_.tick(now);
    check_stalls();
    act_on_failure();
  }
  act_on_failure();
  relay_.finish();
}

void Watchdog::check_neighbours(std::span<const pollfd> fds) {
  auto entry = fds.begin();
  std::erase_if(neighbours_, [&](const auto& neighbour) {
    const auto [pe, socket] = neighbour;
    const bool gone = entry++->revents;
    if (gone && !load(&health_.control(pe).finished)) report_dead_peer(health_, pe, socket);
    return gone;
  });
}

void Watchdog::act_on_failure() {
  if (const std::optional<int> status = health_.exit_status(); status && health_.failure()) {
    health_.print_failure();
    set_exit_deadline(*status);
  }
  if (health_.failed()) health_.propagate_failure();
  relay_.exchange();
}

void Watchdog::report_fatal_signal(int signal) {
  if (signal) {
    const bool is_first = !health_.exit_status();
    health_.abort_job(killed_message(health_.me(), signal), 128 + signal);
    act_on_failure();
    const bool saves = fatal_signals::is_termination_request(signal);
    const auto until = std::chrono::steady_clock::now() + (is_first || saves ? kExitDelay : 0ms);
    if (saves) save_with_neighbours(health_);
    std::this_thread::sleep_until(until);
  }
  fatal_signals::mark_reported();
}

void Watchdog::check_kernels(u64 now) {
  DeviceError& device_error = health_.own().device_error;
  if (std::atomic_ref(device_error.stalled).exchange(0)) health_.activity().stall_gpu(now);
  if (std::atomic_ref(device_error.blocked).exchange(0)) health_.activity().block_gpu(now);
  if (std::atomic_ref(device_error.polled).exchange(0)) health_.activity().poll_gpu(now);
}

// A stream's wait has no deadline of its own. Marking a closed gate tells one long wait from many.
void Watchdog::check_gate(u64 now) {
  constexpr u64 kMarked = kGateClosed + 1;
  u64 gate = kGateClosed;
  if (std::atomic_ref(health_.own().gate).compare_exchange_strong(gate, kMarked))
    closed_at_ = health_.clock();
  if (gate != kMarked || health_.failed()) return;
  if (health_.clock() - closed_at_ > kStalledNs) health_.activity().stall_gpu(now);
  if (!health_.overdue(closed_at_)) return;
  const std::vector<int> absent =
      health_.neighbours_where([](const Control& other) { return !load(&other.gate); });
  if (!absent.empty()) return health_.time_out("barrier_all(stream=...)", name_pes(absent), absent);
  std::vector<int> remote = health_.others();
  std::erase_if(remote, [&](int pe) { return health_.on_this_host(pe); });
  health_.time_out("barrier_all(stream=...)", "a PE on another host", remote);
}

// A PE may end its program long before the others. It has left early only if they all end up in waits that
// only it could end. The same holds for a PE that has finished a test.
void Watchdog::check_stalls() {
  const u64 now = health_.clock();
  JobState& job_state = health_.job_state();
  const u32 exited_pe = load(&job_state.exited_pe);
  if (!(exited_pe || runs_tests) || health_.failed()) return;
  const u64 paused_at = paused_at_;
  const bool paused = paused_at && now > paused_at + kStalledNs;
  const bool stalled =
      (paused || health_.activity().stalled()) && health_.pe_state(health_.me()) < PeState::Leaving;
  u16& own = job_state.stalls[health_.me()];
  if (own % 2 != stalled) store(&own, u16(own + 1));

  u64 stalls = 0;
  bool deadlock = stalled;
  for (int pe = 0; pe < health_.pes(); ++pe) {
    const u16 count = load(&job_state.stalls[pe]);
    stalls += count;
    deadlock &= count % 2 || health_.pe_state(pe) >= PeState::Leaving;
  }
  if (std::exchange(stalls_, stalls) != stalls || !deadlock) stalls_changed_at_ = now;
  if (now - stalls_changed_at_ < kDeadlockNs) return;
  if (paused)
    return health_.fail(ErrorKind::Peer, text("PE ", health_.me(),
                                              " finished its part of the test while others waited for it"));
  if (!exited_pe) return;
  const std::string why = text("PE ", exited_pe - 1, " left the job while PE ", health_.me(), " waited in ",
                               health_.activity().stalled_in());
  if (runs_tests) return health_.fail(ErrorKind::Peer, why);
  health_.abort_job(why, 1);
}

}  // namespace pyshmem::core
