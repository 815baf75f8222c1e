#include "indexed_runs.h"

#include "csrc/common/error.h"

namespace pyshmem::core {
namespace {

// An atomic's runs must fit a list, since no other request carries many.
u64 run_bytes(const IndexedCall& call) {
  const u64 longest = call.run();
  if (!call.access.is_atomic()) return longest;
  u64 bytes = std::min<u64>(longest, ListFormat::kMaxRun);
  while (longest % bytes) bytes -= width_of(call.access.word);
  return bytes;
}

std::string number(i64 value, Word type) { return type == Word::Uint64 ? text(u64(value)) : text(value); }

}  // namespace

void refuse_item(const IndexedCall& call, i64 index, i64 rank) {
  if (call.row_of(index) >= call.rows) {
    throw_error(ErrorKind::Index, "index ", number(index, call.indices.type),
                " is out of range for an axis of ", call.rows, " elements");
  }
  throw_error(ErrorKind::Value, "PE ", number(rank, call.ranks.type), " is out of range: there are ",
              call.members.size, " PEs");
}

IndexedRuns::IndexedRuns(const IndexedCall& call)
    : call(call), bytes(run_bytes(call)), per_row(call.row_bytes / bytes), count(call.count * per_row) {
  const u64 words = (bytes + 7) / 8;
  if (!call.values.data && call.access.kind != Access::Kind::Get)
    filled_values_.assign(words, call.values.fill);
  if (!call.conds.data && call.access.compares()) filled_conds_.assign(words, call.conds.fill);
}

void IndexedRuns::drop_duplicates() {
  const u32 bits = Claims::bits_for(call.count);
  std::vector<u64> slots(u64{1} << bits);
  superseded_.resize(call.count);
  for (u64 item = call.count; item--;) superseded_[item] = !Claims{slots.data(), bits}.claim(call, item);
}

}  // namespace pyshmem::core
