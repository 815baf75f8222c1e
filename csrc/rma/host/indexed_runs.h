// The rows that an access by index names, cut into contiguous runs of one size.
#pragma once

#include <algorithm>
#include <vector>

#include "csrc/engine/index_list.h"

namespace pyshmem::core {

// Runs take turns with so many sets of counters. With one, each increment would wait for the one before.
constexpr u32 kCounterSets = 8;

// Throws for whichever of the item's index and rank is out of range.
[[noreturn]] void refuse_item(const IndexedCall& call, i64 index, i64 rank);

// Calls `f` with the number, the row and the rank of each item from `first` to `last`. Every pass checks the
// items again, as another thread may have changed them.
template <class F>
[[gnu::always_inline]] inline void each_item(const IndexedCall& call, u64 first, u64 last, F f) {
  const u64 rows = call.rows, wrap = call.row_of(-1) + 1, members = call.members.size;
  const auto loop = [&](auto index_of, auto rank_of) {
    for (u64 i = first; i < last; ++i) {
      const i64 index = index_of(i), rank = rank_of(i);
      const u64 row = index + (index >> 63 & wrap);
      if (row >= rows || u64(rank) >= members) [[unlikely]]
        refuse_item(call, index, rank);
      f(i, row, u32(rank));
    }
  };
  const auto any = [](Integers integers) { return [=](u64 i) { return integers[i]; }; };
  const auto wide = [](const void* data) { return [=](u64 i) { return static_cast<const i64*>(data)[i]; }; };
  if (width_of(call.indices.type) == 4 || width_of(call.ranks.type) == 4)
    return loop(any(call.indices), any(call.ranks));
  if (call.ranks.data) return loop(wide(call.indices.data), wide(call.ranks.data));
  loop(wide(call.indices.data), [one = call.ranks.one](u64) { return one; });
}

// Runs are numbered in the order of their bytes among the call's values and results.
class IndexedRuns {
 public:
  explicit IndexedRuns(const IndexedCall& call);
  IndexedRuns(const IndexedRuns&) = delete;

  const IndexedCall& call;
  const u64 bytes;  // of each
  const u64 per_row, count;

  // The operands of the runs from `first` on.
  Column values(u64 first) const { return column(call.values, filled_values_, first); }
  Column conds(u64 first) const { return column(call.conds, filled_conds_, first); }
  char* results(u64 first) const { return call.results ? call.results + first * bytes : nullptr; }

  // Calls `f` with the number, the address on this PE and the rank of each run from `first` to `last`.
  template <class F>
  void each(u64 first, u64 last, F f) const {
    char* const table = call.table.data;
    if (per_row == 1 && (!call.table.rank || (call.table.rank == 1 && call.table.run == bytes))) {
      const i64 pitch = call.table.rank ? call.table.stride[0] : bytes;
      return each_item(call, first, last, [=](u64 i, u64 row, u32 rank) { f(i, table + row * pitch, rank); });
    }
    each_item(call, first / per_row, (last + per_row - 1) / per_row, [&](u64 i, u64 row, u32 rank) {
      for (u64 run = std::max(first, i * per_row); run < std::min(last, (i + 1) * per_row); ++run)
        f(run, table + call.table.offset(row * call.row_bytes + (run - i * per_row) * bytes), rank);
    });
  }

  // Of the items that name one row, makes all but the last `superseded`. A put needs that wherever their
  // bytes could arrive mixed.
  void drop_duplicates();
  bool superseded(u64 run) const { return !superseded_.empty() && superseded_[run / per_row]; }

 private:
  Column column(ItemRows rows, const std::vector<u64>& filled, u64 first) const {
    return rows.data ? Column{rows.data + first * bytes, bytes}
                     : Column{reinterpret_cast<const char*>(filled.data()), 0};
  }

  std::vector<u64> filled_values_, filled_conds_;  // one run each
  std::vector<bool> superseded_;                   // by item
};

}  // namespace pyshmem::core
