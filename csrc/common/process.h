// Reads facts about processes from /proc. Whatever is hidden or gone reads as empty.
#pragma once

#include <pyshmem/detail/platform/platform.h>

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace pyshmem::core {

// The prefix of our own threads' names. Their work does not count as the program's.
constexpr std::string_view kThreadPrefix = "pyshmem-";

// Names the calling thread, and keeps signals away from it.
void become_service_thread(const char* role);

std::vector<int> children_of(int pid);
bool is_zombie(int pid);
bool is_stopped_or_dead(int thread);
// Whether a thread of the process, or of a descendant, has this role.
bool has_thread(int pid, const char* role);
// Kills this process's descendants, except those that have left its process group.
void kill_descendants();
// An integer variable from the environment with which the process started.
std::optional<int> environment_number(int pid, const std::string& variable);
// How a process ended, as `wait` gives it, unless it has been reaped.
std::optional<int> wait_status(int pid);

struct ResourceUsage {
  u64 cpu_ns = 0, io_bytes = 0, page_faults = 0, sleeps = 0;
  u64 side_io_bytes = 0;  // by other threads than a process's first
  bool in_disk_wait = false, uses_gpu = false;

  // Whether the usage is more than that of a loop that mostly sleeps, or of a heartbeat.
  bool shows_work(u64 interval_ns) const;
};

// Measures programs' own threads and their child processes.
class ResourceMeter {
 public:
  // What they have done since the last reading.
  ResourceUsage read(std::span<const int> pids, std::span<const int> ignored_threads = {});

 private:
  std::map<int, ResourceUsage> totals_;  // by thread
};

// Measures this process's TCP traffic, which the kernel does not count as its I/O.
class TrafficMeter {
 public:
  explicit TrafficMeter(std::vector<int> ignored_sockets) : ignored_(std::move(ignored_sockets)) {}

  // The bytes since the last reading.
  u64 read();

 private:
  const std::vector<int> ignored_;
  std::map<u64, u64> totals_;  // by inode
};

}  // namespace pyshmem::core
