#include "csrc/ops/key_spans.h"

#include <algorithm>
#include <bit>

namespace pyshmem::core {
namespace {

bool is_empty(KeySpan span) { return span.start == span.stop; }

// Spans that overlap or meet are joined into the first.
KeySpans disjoint(KeySpans spans) {
  const auto [a, b] = spans;
  if (std::max(a.start, b.start) > std::min(a.stop, b.stop)) return spans;
  return {{std::min(a.start, b.start), std::max(a.stop, b.stop)}, {}};
}

}  // namespace

Summary summarize(std::span<const KeyRanges> ranges) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  Summary summary{};
  uint64_t hashes[4] = {};  // The processor works on these side by side.
  for (const auto& [a, b] : ranges) {
    summary.least_count = std::min({summary.least_count, a.count, b.count});
    const int64_t numbers[] = {a.start, a.count, b.start, b.count};
    for (int i = 0; i < 4; ++i) {
      summary.farthest |= numbers[i] ^ numbers[i] >> 63;
      hashes[i] = std::rotl((hashes[i] ^ numbers[i]) * kOdd, 29);
    }
  }
  uint64_t all = 0;
  for (const uint64_t hash : hashes) all = std::rotl((all ^ hash) * kOdd, 29);
  summary.digest = all * kOdd >> 32;
  return summary;
}

std::vector<KeySpans> visible_spans(int64_t queries, int64_t keys, std::span<const KeyRanges> ranges,
                                    std::span<const int64_t> documents, bool causal) {
  std::vector<KeySpans> spans(queries);
  int64_t first = 0, end = documents.empty() ? keys : 0;  // of the query's document
  auto bound = documents.begin();
  for (int64_t query = 0; query < queries; ++query) {
    for (; bound != documents.end() && end <= query; ++bound) first = end, end = *bound;
    const int64_t limit = causal ? std::min(end, query + keys - queries + 1) : end;
    const auto clipped = [&](auto range) {
      const int64_t start = std::max(range.start, first), stop = std::min(range.start + range.count, limit);
      return start < stop ? KeySpan{int32_t(start), int32_t(stop)} : KeySpan{};
    };
    const KeyRanges& given = ranges[ranges.size() > 1 ? query : 0];
    spans[query] = {clipped(given.a), clipped(given.b)};
  }
  return spans;
}

std::vector<KeySpan> span_union(std::span<const KeySpans> spans) {
  const auto join = [](std::vector<KeySpan>& joined, KeySpan span) {
    if (joined.empty() || span.start > joined.back().stop || span.stop < joined.back().start)
      return joined.push_back(span);
    joined.back() = {std::min(joined.back().start, span.start), std::max(joined.back().stop, span.stop)};
  };
  // Joining neighbours first leaves little to sort.
  std::vector<KeySpan> pieces, result;
  for (const auto member : {&KeySpans::a, &KeySpans::b}) {
    for (const KeySpans& query : spans) {
      if (!is_empty(query.*member)) join(pieces, query.*member);
    }
  }
  std::ranges::sort(pieces, {}, &KeySpan::start);
  for (const KeySpan piece : pieces) join(result, piece);
  return result;
}

std::vector<KeySpans> compacted(std::span<const KeySpans> spans, std::span<const KeySpan> kept) {
  std::vector<int32_t> skipped{0};  // keys left out before a span that follows so many starts
  for (int32_t end = 0; const KeySpan piece : kept) {
    skipped.push_back(skipped.back() + piece.start - end);
    end = piece.stop;
  }
  const auto moved = [&](KeySpan span) {
    const int32_t by =
        skipped[std::ranges::upper_bound(kept, span.start, {}, &KeySpan::start) - kept.begin()];
    return KeySpan{span.start - by, span.stop - by};
  };
  std::vector<KeySpans> result(spans.size());
  std::ranges::transform(spans, result.begin(),
                         [&](KeySpans query) { return KeySpans{moved(query.a), moved(query.b)}; });
  return result;
}

std::vector<int64_t> cumulative_work(std::span<const KeySpans> spans, int64_t overhead) {
  std::vector<int64_t> work(spans.size() + 1);
  for (size_t query = 0; query < spans.size(); ++query) {
    const auto [a, b] = disjoint(spans[query]);
    work[query + 1] = work[query] + (a.stop - a.start) + (b.stop - b.start) + overhead;
  }
  return work;
}

}  // namespace pyshmem::core
