// How one process writes another's private memory, such that the owner can stop it for good.
//
// A PE that leaves a call with an error may reuse its operands at once, while a peer has yet to notice, or
// has even been stopped just before its system call. So Linux reads the list of places to write from shared
// memory, where the owner can put an invalid one first.
#pragma once

#include <pyshmem/detail/platform/platform.h>
#include <sys/uio.h>

namespace pyshmem::core {

// It has one writer, and is open while zeroed.
class alignas(64) WriteGate {
 public:
  // False if the gate is closed, or Linux refuses.
  bool write(int pid, char* to, const char* from, u64 bytes);
  // For the owner. No byte arrives once this has returned.
  void close();

 private:
  iovec places_[2];  // The first is at address zero, and empty while the gate is open.
  int writer_;       // the thread, while it is in `write`
};

}  // namespace pyshmem::core
