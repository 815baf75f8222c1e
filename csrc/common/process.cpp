#include "process.h"

#include <dirent.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <iterator>

#include "error.h"

namespace pyshmem::core {
namespace {

// A line of /proc/PID/stat, with the fields numbered as in proc(5).
class Stat {
 public:
  enum Field { kState = 3, kFaults = 10, kUser = 14, kSystem, kReapedUser, kReapedSystem, kExit = 52 };

  explicit Stat(const std::string& directory) {
    std::string line;
    std::getline(std::ifstream(directory + "/stat"), line);
    const size_t open = line.find('('), close = line.rfind(')');
    if (close == line.npos) return;
    name = line.substr(open + 1, close - open - 1);
    std::istringstream rest(line.substr(close + 1));
    fields_.assign(std::istream_iterator<std::string>(rest), {});
  }

  std::string name;

  bool has(Field field) const { return size_t(field - kState) < fields_.size(); }
  u64 operator[](Field field) const { return has(field) ? std::stoull(fields_[field - kState]) : 0; }
  char state() const { return has(kState) ? fields_[0][0] : 0; }

 private:
  std::vector<std::string> fields_;
};

struct Thread {
  int pid, id;

  std::string directory() const { return text("/proc/", pid, "/task/", id); }
};

// The names in a folder of /proc.
std::vector<int> numbers_in(const std::string& path) {
  std::vector<int> numbers;
  DIR* const directory = opendir(path.c_str());
  if (!directory) return numbers;
  while (const dirent* entry = readdir(directory)) {
    if (std::isdigit(*entry->d_name)) numbers.push_back(std::atoi(entry->d_name));
  }
  closedir(directory);
  return numbers;
}

std::vector<Thread> threads_of(int pid) {
  std::vector<Thread> threads;
  for (const int id : numbers_in(text("/proc/", pid, "/task"))) threads.push_back({pid, id});
  return threads;
}

// Includes the descendants' threads.
std::vector<Thread> threads_with_descendants(int pid) {
  std::vector<Thread> threads = threads_of(pid);
  for (const int child : children_of(pid))
    std::ranges::copy(threads_with_descendants(child), std::back_inserter(threads));
  return threads;
}

// The CUDA driver's threads wake, and read, in an idle process too.
bool is_cuda_thread(const Thread& thread, const Stat& stat) {
  return thread.id != thread.pid && stat.name.starts_with("cuda");
}

bool is_service_thread(const Thread& thread, const Stat& stat) {
  return thread.id == thread.pid ? stat.name == text(kThreadPrefix, "trace")
                                 : stat.name.starts_with(kThreadPrefix);
}

u64 sleeps_of(const Thread& thread) {
  constexpr std::string_view kLabel = "voluntary_ctxt_switches:";
  std::ifstream status(thread.directory() + "/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(kLabel)) return std::stoull(line.substr(kLabel.size()));
  }
  return 0;
}

u64 increase(u64 now, u64 then) { return now - std::min(now, then); }

ResourceUsage total_usage(const Thread& thread, const Stat& stat) {
  u64 ticks = stat[Stat::kUser] + stat[Stat::kSystem], read = 0, written = 0;
  if (thread.id == thread.pid) ticks += stat[Stat::kReapedUser] + stat[Stat::kReapedSystem];
  std::string label;
  std::ifstream(thread.directory() + "/io") >> label >> read >> label >> written;
  return {.cpu_ns = ticks * (1'000'000'000 / sysconf(_SC_CLK_TCK)),
          .io_bytes = read + written,
          .page_faults = stat[Stat::kFaults],
          .sleeps = sleeps_of(thread),
          .in_disk_wait = stat.state() == 'D'};
}

}  // namespace

void become_service_thread(const char* role) {
  pthread_setname_np(pthread_self(), text(kThreadPrefix, role).c_str());
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
}

std::vector<int> children_of(int pid) {
  std::vector<int> children;
  for (const Thread& thread : threads_of(pid)) {
    std::ifstream list(thread.directory() + "/children");
    children.insert(children.end(), std::istream_iterator<int>(list), {});
  }
  return children;
}

bool is_zombie(int pid) { return Stat(text("/proc/", pid)).state() == 'Z'; }

bool is_stopped_or_dead(int thread) {
  const char state = Stat(text("/proc/", thread)).state();
  return !state || std::string_view("TtZX").find(state) != std::string_view::npos;
}

bool has_thread(int pid, const char* role) {
  const std::string name = text(kThreadPrefix, role);
  return std::ranges::any_of(threads_with_descendants(pid),
                             [&](const Thread& thread) { return Stat(thread.directory()).name == name; });
}

void kill_descendants() {
  for (const Thread& thread : threads_with_descendants(getpid())) {
    if (thread.pid != getpid() && getpgid(thread.pid) == getpgrp()) kill(thread.pid, SIGKILL);
  }
}

std::optional<int> environment_number(int pid, const std::string& variable) {
  std::ifstream environment(text("/proc/", pid, "/environ"));
  for (std::string entry; std::getline(environment, entry, '\0');) {
    if (entry.starts_with(variable + "=")) return std::atoi(&entry[variable.size() + 1]);
  }
  return {};
}

std::optional<int> wait_status(int pid) {
  const Stat stat(text("/proc/", pid));
  return stat.has(Stat::kExit) ? std::optional<int>(stat[Stat::kExit]) : std::nullopt;
}

bool ResourceUsage::shows_work(u64 interval_ns) const {
  constexpr u64 kMinShare = 20, kTwoTicksNs = 20'000'000, kNsPerSideByte = 1'000'000;
  return io_bytes || side_io_bytes > interval_ns / kNsPerSideByte || in_disk_wait ||
         cpu_ns >= std::max(interval_ns / kMinShare, kTwoTicksNs);
}

ResourceUsage ResourceMeter::read(std::span<const int> pids, std::span<const int> ignored_threads) {
  ResourceUsage usage;
  std::map<int, ResourceUsage> totals;
  for (const int pid : pids) {
    for (const Thread& thread : threads_with_descendants(pid)) {
      const Stat stat(thread.directory());
      usage.uses_gpu |= is_cuda_thread(thread, stat);
      if (is_cuda_thread(thread, stat) || is_service_thread(thread, stat)) continue;
      const ResourceUsage &now = totals[thread.id] = total_usage(thread, stat), &then = totals_[thread.id];
      if (std::ranges::count(ignored_threads, thread.id)) continue;
      usage.cpu_ns += increase(now.cpu_ns, then.cpu_ns);
      (thread.id == thread.pid ? usage.io_bytes : usage.side_io_bytes) +=
          increase(now.io_bytes, then.io_bytes);
      usage.page_faults += increase(now.page_faults, then.page_faults);
      usage.sleeps += increase(now.sleeps, then.sleeps);
      usage.in_disk_wait |= now.in_disk_wait;
    }
  }
  totals_ = std::move(totals);
  return usage;
}

u64 TrafficMeter::read() {
  u64 bytes = 0;
  std::map<u64, u64> totals;
  for (const int fd : numbers_in("/proc/self/fd")) {
    tcp_info info{};
    socklen_t size = sizeof info;
    struct stat file;
    if (std::ranges::count(ignored_, fd) || getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) ||
        fstat(fd, &file))
      continue;
    bytes += increase(totals[file.st_ino] = info.tcpi_bytes_acked + info.tcpi_bytes_received,
                      totals_[file.st_ino]);
  }
  totals_ = std::move(totals);
  return bytes;
}

}  // namespace pyshmem::core
