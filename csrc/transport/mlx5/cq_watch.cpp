#include "cq_watch.h"

#include "csrc/common/error.h"
#include "csrc/common/wire_names.h"

namespace pyshmem::core::mlx5 {
namespace {

// A kernel may consume entries meanwhile, but never an error's.
const Cqe* first_error(const RingMemory& ring) {
  for (u32 position = big_endian(load(ring.cq_record));; ++position) {
    const Cqe& cqe = ring.cqes[position & (ring.cq_depth - 1)];
    const CqeTail tail{load_acquire(&cqe.tail)};
    if (!has_arrived(tail, position, ring.cq_depth)) return nullptr;
    if (tail.kind() != CqeKind::Success) return &cqe;
  }
}

}  // namespace

void CqWatch::poll() {
  if (rings_.empty() || clock_ns() < next_ns_) return;
  next_ns_ = clock_ns() + kIntervalNs;
  for (const RingMemory* ring : rings_) {
    const Cqe* cqe = first_error(*ring);
    if (!cqe) continue;
    throw_error(ErrorKind::Transport, "a kernel's ", name_of(Opcode(CqeTail{cqe->tail}.opcode())),
                ring->pe == kAnyPe ? "" : text(" to PE ", ring->pe),
                " failed: ", describe_failure(cqe->vendor_syndrome << 16 | u8(cqe->syndrome)));
  }
}

}  // namespace pyshmem::core::mlx5
