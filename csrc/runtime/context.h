// A communication context: queue pairs of its own, a team's numbering, and the operands it is using.
// Guarded by the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "csrc/collectives/member_list.h"
#include "csrc/rma/host/host_path.h"

namespace pyshmem::core {

// Operands that the engine may still be using, in the order posted.
class PendingOperands {
 public:
  // A program that never calls quiet must not keep every operand for ever.
  bool full() const { return objects_.size() >= 4096; }
  void add(nanobind::handle operand) { objects_.push_back(nanobind::borrow(operand)); }

  // Take a mark before a quiet, and release up to it after: other threads may add more meanwhile.
  u64 mark() const { return released_ + objects_.size(); }
  void release(u64 mark) {
    if (mark > released_) drop(mark - released_);
  }

 private:
  // Dropping an object can run any Python code, so the list is put in order first.
  void drop(u64 count) {
    const std::vector<nanobind::object> dropped(std::move_iterator(objects_.begin()),
                                                std::move_iterator(objects_.begin() + count));
    objects_.erase(objects_.begin(), objects_.begin() + count);
    released_ += count;
  }

  std::vector<nanobind::object> objects_;
  u64 released_ = 0;
};

struct Context {
  Context(const Heap& heap, TransportManager& transport, bool direct, const MemberList& member_list)
      : member_list(member_list), path(heap, transport, direct) {}

  const MemberList member_list;
  const Members members = member_list.members();
  PendingOperands pending_operands;  // outlives the queue pairs
  HostPath path;
};

}  // namespace pyshmem::core
