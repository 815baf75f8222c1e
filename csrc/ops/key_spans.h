// The parts of attention's planning that visit every query, so that a new mask costs less than its kernel.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace pyshmem::core {

struct KeySpan {
  int32_t start, stop;  // both zero if empty
};

// The keys that one query sees. The two may overlap.
struct KeySpans {
  KeySpan a, b;
};

// As users give them. They lie within 2^62 of zero.
struct KeyRanges {
  struct {
    int64_t start, count;
  } a, b;
};

struct Summary {
  int64_t least_count;  // or zero, if that is less
  uint64_t farthest;    // has the bits of all the numbers' magnitudes
  uint32_t digest;
};

// It takes any numbers.
Summary summarize(std::span<const KeyRanges> ranges);

// `ranges` has an entry for each query, or one for all. `documents` has their bounds, or is empty.
std::vector<KeySpans> visible_spans(int64_t queries, int64_t keys, std::span<const KeyRanges> ranges,
                                    std::span<const int64_t> documents, bool causal);

// The fewest sorted, disjoint spans that cover the same keys.
std::vector<KeySpan> span_union(std::span<const KeySpans> spans);

// The same spans, as positions among the keys of `kept`, laid end to end. Those are disjoint, and cover them.
std::vector<KeySpans> compacted(std::span<const KeySpans> spans, std::span<const KeySpan> kept);

// For each count of queries from none to all, the keys that they see, with `overhead` more for each query.
std::vector<int64_t> cumulative_work(std::span<const KeySpans> spans, int64_t overhead);

}  // namespace pyshmem::core
