#include "indexed_plan.h"

#include <algorithm>

namespace pyshmem::core {
namespace {

using Kind = Access::Kind;

constexpr u64 kMaxMirrorBytes = 64 << 20;
// The engine spends as long on one WQE for the GPU as a network, or the GPU's bus, does on this many bytes...
constexpr u64 kNetworkBytesPerWqe = 1 << 10, kBusBytesPerWqe = 8 << 10;
// ...and as the kernels that post do on this many bins.
constexpr u64 kBinsPerWqe = 256;
// A transfer's launch and round trip take as long as this many WQEs.
constexpr u64 kWqesPerTransfer = 32;

u32 widest_unit(const IndexedCall& call) {
  if (call.access.is_atomic()) return width_of(call.access.word);
  u64 bits = 16 | call.run();
  for (const void* data : std::initializer_list<const void*>{call.table.data, call.values.data, call.results})
    bits |= reinterpret_cast<u64>(data);
  for (u32 axis = 0; axis < call.table.rank; ++axis) bits |= call.table.stride[axis];
  return bits & -bits;
}

// Whether it is quicker to get the owners' whole tables than the rows that are named.
bool is_dense(const IndexedCall& call, bool all_mapped) {
  const u64 bytes_per_wqe = all_mapped ? kBusBytesPerWqe : kNetworkBytesPerWqe;
  const u64 transferred = call.owners() * (call.rows * call.row_bytes + kWqesPerTransfer * bytes_per_wqe);
  return !call.table.rank && call.rows && call.owners() * call.row_bytes <= kMaxMirrorBytes &&
         transferred <= call.count * (call.row_bytes + bytes_per_wqe);
}

}  // namespace

IndexedPlan::IndexedPlan(const DeviceContext& context, const IndexedCall& call,
                         const std::function<char*(u64)>& allocate)
    : launch{call, widest_unit(call), nullptr, 0, 0, {}, {}, nullptr, context.bounce()} {
  if (!call.row_bytes) return;
  bool all_mapped = true;
  for (u64 owner = 0; owner < call.owners(); ++owner) {
    const int pe = call.members.pe(call.rank_of(owner));
    (context.direct(pe) ? reaches_some : posts) = true;
    all_mapped &= context.heap->maps(pe);
  }
  // A GPU's atomics do not exclude an engine's.
  if (call.access.is_atomic()) posts = context.handle().rings;

  const u64 rows = call.owners() * call.rows, bytes = rows * call.row_bytes;
  if (call.access.kind == Kind::Get && posts && is_dense(call, all_mapped)) {
    const u64 at_once = std::min(call.rows, kMaxMirrorBytes / (call.owners() * call.row_bytes));
    launch.mirror = {allocate(call.owners() * at_once * call.row_bytes), 0, at_once};
  }

  // One store of up to 8 bytes is never torn.
  const bool may_tear = posts || call.row_bytes > std::min(launch.unit, 8u);
  if (call.access.kind == Kind::Put && call.count > 1 && may_tear) {
    const u32 bits = Claims::bits_for(call.count);
    launch.scratch_words = u64{1} << bits;
    launch.scratch = reinterpret_cast<u64*>(allocate(launch.scratch_words * sizeof(u64) + call.count));
    launch.claims = {launch.scratch, bits};
    launch.won = reinterpret_cast<u8*>(launch.scratch + launch.scratch_words);
  }

  if (call.access.kind != Kind::Update || !rows) return;
  if (posts && bytes <= kMaxMirrorBytes && rows <= kBinsPerWqe * call.count) {
    const u64 identity = call.access.identity();
    launch.scratch_words = (bytes + sizeof(u64) - 1) / sizeof(u64);
    launch.scratch_fill = launch.unit == 4 ? identity << 32 | identity : identity;
    launch.mirror = {allocate(launch.scratch_words * sizeof(u64)), 0, call.rows};
    launch.scratch = reinterpret_cast<u64*>(launch.mirror.data);
  }
  combines_in_blocks =
      (!posts || launch.mirror.data) && bytes / launch.unit <= kSharedBins && rows < call.count;
}

}  // namespace pyshmem::core
