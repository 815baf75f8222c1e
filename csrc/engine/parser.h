// Reads one WQE, trusting none of its bytes.
#pragma once

#include <pyshmem/detail/mlx5/wqe.h>

#include <span>

#include "backend.h"

namespace pyshmem::core {

enum class QpType { Rc, Dci };

struct ParsedWqe {
  Opcode opcode;
  u16 index;
  u8 blocks;
  bool signaled, fence;
  u32 qpn, immediate;
  u32 length;
  KeyedAddress remote, local;
  const u8* inline_data;  // within the bytes parsed; null unless the WQE carries its data
  Update update;
  Strides strides;  // with no run, unless the WQE is strided
  ListFormat list;
  KeyedAddress results;  // of a list that fetches

  struct {
    u64 key;
    u32 number;
    u16 lid;
    u8 service_level;
  } dc_target;
};

// Returns null, or what is wrong. `bytes` may run on past the WQE. The control segment's fields are set
// whenever it is there; fields that the operation lacks are left as they were.
const char* parse(std::span<const u8> bytes, QpType qp_type, ParsedWqe& wqe);

// The length that the control segment at `control` claims, and at least one block.
inline u32 claimed_blocks(const u8* control) {
  return blocks_for((control[7] & 0x3f) + !(control[7] & 0x3f));
}

// Lays the WQE at `index` of a ring out in one piece, using `spare` if it wraps. It is cut short at
// `at_most` blocks.
using WqeBuffer = std::array<u8, 16 * kBlockBytes>;
std::span<const u8> unwrap(const Segment* ring, u32 depth, u64 index, WqeBuffer& spare,
                           u64 at_most = ~u64{0});

}  // namespace pyshmem::core
