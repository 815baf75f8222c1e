#include "exit_deadline.h"

#include <atomic>
#include <cstdlib>
#include <future>
#include <thread>

#include "csrc/common/process.h"
#include "mpi_exit.h"

namespace pyshmem::core {
namespace {

std::atomic<int> limited_status = -1;
std::atomic<void (*)(bool)> saver;

void save_files(std::chrono::milliseconds limit) {
  const auto start = std::chrono::steady_clock::now();
  saver.load()(false);
  std::this_thread::sleep_until(start + kFastExit);
  if (whole_limit) std::this_thread::sleep_until(start + limit - kFastExit / 2);
  saver.load()(true);
}

// The work may need a lock that another thread holds for good, so it gets a thread of its own.
void run_within(std::chrono::milliseconds timeout, auto work) {
  std::packaged_task<void()> task(work);
  const std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  done.wait_for(timeout);
}

}  // namespace

void set_exit_deadline(int status, std::chrono::milliseconds limit) {
  int none = -1;
  if (!limited_status.compare_exchange_strong(none, status & 0xff)) return;
  std::thread([status, limit] {
    std::this_thread::sleep_for(limit);
    kill_descendants();  // MPICH's launcher would wait for them.
    // That launcher otherwise reports the status of the first PE that it misses, which may be 0.
    if (status) run_within(kFastExit, [status] { mpi_exit::abort(status); });
    std::_Exit(status);
  }).detach();
  if (saver) std::thread(save_files, limit).detach();
}

std::optional<int> pending_exit_status() {
  return limited_status < 0 ? std::nullopt : std::optional(limited_status.load());
}

void on_exit_deadline(void (*save)(bool)) { saver = save; }

void close_files_within(std::chrono::milliseconds timeout) {
  if (const auto save = saver.load()) run_within(timeout, [save] { save(true); });
}

}  // namespace pyshmem::core
