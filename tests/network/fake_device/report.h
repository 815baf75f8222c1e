// The fake device's switches, its counts, and its complaints.
#pragma once

#include <cstdint>
#include <sstream>
#include <string>

namespace fake_device {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;

// The variable FAKE_DEVICE lists these, with hyphens for underscores: `roce,delay-us=200`. Others are 0.
struct Switches {
  // The machine.
  u64 roce;                // The default is InfiniBand.
  u64 port_down;           // The port has no cable.
  u64 isolated_rails;      // A device reaches only other processes' devices of the same number.
  u64 no_write_combining;  // The kernel then offers no BlueFlame, and libmlx5 spaces its registers by 0.
  u64 no_atomics, no_masked_atomics, no_dmabuf, no_peermem;
  u64 mapped_uar;  // The GPU can write the doorbell registers.
  u64 memlock;     // At most this many bytes of host memory can be registered.
  // The network.
  u64 adaptive;               // Later writes and reads pass earlier writes.
  u64 delay_us;               // Each WQE starts this late.
  u64 lossy;                  // Datagrams vanish, or arrive twice.
  u64 route_timeouts;         // This many address resolutions of each kind time out in each process.
  u64 fail_after;             // The port goes down after this many WQEs.
  u64 early_completions;      // A write completes before its data is visible, until the NIC next reads.
  u64 early_gpu_completions;  // The same, for writes to GPU memory alone.
  // Faults that a self-test must find.
  u64 deaf_doorbell;
  u64 swapped_atomics;  // Results of 8 bytes are big-endian.
  u64 lost_writes;      // Writes complete and change nothing.
  // The counts are printed when a device is closed.
  u64 counts;
};

const Switches& switches();

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// Counts an event, so that a test can tell which path it has tried.
template <class... Parts>
void count(const Parts&... what) {
  void add_to_count(const std::string&);
  if (switches().counts) add_to_count(text(what...));
}
void print_counts();

[[noreturn]] void abort_with(const std::string& message);

// A caller's mistake ends the process, even where a kernel or a NIC would return an error or let it pass.
// Only what a correct caller can meet, such as a limit, is an error code.
template <class... Parts>
void require(bool holds, const Parts&... otherwise) {
  if (!holds) [[unlikely]]
    abort_with(text(otherwise...));
}

u64 now_ns();

}  // namespace fake_device
