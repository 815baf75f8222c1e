// Reads and writes the members' private operands where they are, with Linux's help: one copy in place of two.
#pragma once

#include "group.h"

namespace pyshmem::core {

// Every member makes one, and calls `finish` if it is `open`. Until that returns, what others read of its
// source must not change.
class PrivateOperands {
 public:
  // Below this much from each member, the system calls cost more than a second copy, even between distant
  // cores.
  static constexpr u64 kMinBytes = 16 << 10;

  // A member passes null for a source that the collective would overwrite.
  PrivateOperands(Group& group, WaitContext& waiter, const Signature& signature, const char* source,
                  char* target, u64 bytes);
  // After an error, no member goes on writing this one's target.
  ~PrivateOperands();

  bool open() const { return open_; }
  void read(char* to, int member, u64 offset, u64 bytes);
  // For a collective that cannot start again once it has begun to write: whether Linux allows the reads.
  bool probe();
  // Only after a `probe`, and with at most kMaxPrivateReaders members.
  void write(int member, u64 offset, const char* from, u64 bytes);
  // False if any member was refused a read, as by Yama or a container's rules. After any refusal, the group
  // never asks again.
  bool finish();

 private:
  struct Places {
    const char* source;
    char* target;
    int pid;
    u32 pid_namespace;
  };

  Places places_of(int member) const {
    return *reinterpret_cast<const Places*>(group_.payload_of(member, sizeof(Places)));
  }

  Group& group_;
  WaitContext& waiter_;
  const Signature& signature_;
  bool open_ = false, read_refused_ = false, write_refused_ = false;
  Places own_;
};

}  // namespace pyshmem::core
