// A tagged send or receive of bytes in host memory.
#pragma once

#include <pyshmem/detail/platform/platform.h>

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

namespace pyshmem::core::messages {

constexpr int kAnySource = -1;

// A send matches the oldest receive with its key, and must then agree with it on the rest.
struct Envelope {
  u64 key;  // the group << 32 | the tag
  u64 size;
  u64 dtype;

  u64 group() const { return key >> 32; }
  bool operator==(const Envelope&) const = default;
};

enum class Status {
  Open,
  Complete,
  Mismatched,  // The send that it matched has another size or dtype.
  Deserted,    // Its peer has left.
  Cancelled,   // Its group has been destroyed.
  Failed,      // The job has failed.
};

// The messenger uses `data`, and changes what it says of the peer, only while the message is open.
struct Message {
  const bool is_send;
  const u64 number;  // among this PE's messages
  char* const data;
  const Envelope envelope;
  std::vector<int> peers;  // A receive from any source has several until it is matched.

  // Of a matched receive's send.
  u64 sent_number = 0;
  Envelope sent{};

  u64 moved = 0;                  // bytes
  std::atomic<u64> moved_at = 0;  // its latest part, on the job's clock
  std::optional<u64> watched_at{};
  std::atomic<Status> status = Status::Open;
  std::atomic<bool> collected = false;  // A caller has learned of its end.

  bool is_open() const { return status == Status::Open; }
  bool needs_report() const { return watched_at || !collected; }
  const char* name() const { return is_send ? "send" : "recv"; }
};

using MessageRef = std::shared_ptr<Message>;

}  // namespace pyshmem::core::messages
