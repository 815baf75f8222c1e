#include "write_gate.h"

#include <atomic>
#include <chrono>
#include <thread>

#include "csrc/common/process.h"
#include "csrc/common/thread_id.h"

namespace pyshmem::core {

bool WriteGate::write(int pid, char* to, const char* from, u64 bytes) {
  const iovec here{const_cast<char*>(from), bytes};
  places_[1] = {to, bytes};
  std::atomic_ref(writer_).store(thread_id());
  const ssize_t moved = process_vm_writev(pid, &here, 1, places_, 2, 0);
  std::atomic_ref(writer_).store(0);
  return moved == ssize_t(bytes);
}

// A thread stops or dies only between system calls. The deadline is for one whose cgroup is frozen.
void WriteGate::close() {
  constexpr u64 kDeadlineNs = 5'000'000'000;
  std::atomic_ref(places_[0].iov_len).store(1);
  for (const u64 start = clock_ns(); clock_ns() - start < kDeadlineNs;) {
    const int writer = std::atomic_ref(writer_).load();
    if (!writer || is_stopped_or_dead(writer)) return;
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

}  // namespace pyshmem::core
