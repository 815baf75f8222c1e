#include "report.h"

#include <chrono>
#include <map>

namespace fake_device {
namespace {

Switches read_switches() {
  Switches on{};
  const std::map<std::string, u64*> names = {
      {"roce", &on.roce},
      {"port-down", &on.port_down},
      {"isolated-rails", &on.isolated_rails},
      {"no-write-combining", &on.no_write_combining},
      {"no-atomics", &on.no_atomics},
      {"no-masked-atomics", &on.no_masked_atomics},
      {"no-dmabuf", &on.no_dmabuf},
      {"no-peermem", &on.no_peermem},
      {"mapped-uar", &on.mapped_uar},
      {"memlock", &on.memlock},
      {"adaptive", &on.adaptive},
      {"delay-us", &on.delay_us},
      {"lossy", &on.lossy},
      {"route-timeouts", &on.route_timeouts},
      {"fail-after", &on.fail_after},
      {"early-completions", &on.early_completions},
      {"early-gpu-completions", &on.early_gpu_completions},
      {"deaf-doorbell", &on.deaf_doorbell},
      {"swapped-atomics", &on.swapped_atomics},
      {"lost-writes", &on.lost_writes},
      {"counts", &on.counts},
  };
  std::istringstream list(getenv("FAKE_DEVICE") ?: "");
  for (std::string word; std::getline(list, word, ',');) {
    const size_t equals = word.find('=');
    const auto found = names.find(word.substr(0, equals));
    require(found != names.end(), "FAKE_DEVICE has no switch '", word, "'");
    *found->second = equals == word.npos ? 1 : std::stoull(word.substr(equals + 1));
  }
  return on;
}

// The NIC's thread outlives static objects, so this one is never destroyed.
std::map<std::string, u64>& counts() {
  static auto& all = *new std::map<std::string, u64>;
  return all;
}

}  // namespace

const Switches& switches() {
  static const Switches on = read_switches();
  return on;
}

void add_to_count(const std::string& what) { ++counts()[what]; }

void print_counts() {
  std::string lines;
  for (const auto& [what, n] : counts()) lines += text("fake device counted ", n, " ", what, "\n");
  std::fputs(lines.c_str(), stderr);
  counts().clear();
}

void abort_with(const std::string& message) {
  std::fprintf(stderr, "fake device: VIOLATION: %s\n", message.c_str());
  std::abort();
}

u64 now_ns() { return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }

}  // namespace fake_device
