#include "csrc/ops/key_spans.h"

#include <algorithm>

namespace pyshmem::core {
namespace {

bool is_empty(KeySpan span) { return span.start == span.stop; }

// Spans that overlap or meet are joined into the first.
KeySpans disjoint(KeySpans spans) {
  const auto [a, b] = spans;
  if (std::max(a.start, b.start) > std::min(a.stop, b.stop)) return spans;
  return {{std::min(a.start, b.start), std::max(a.stop, b.stop)}, {}};
}

// From this tile of keys on, so many more spans touch a tile, and so many more hold all of it.
struct Change {
  uint32_t tile;
  int touching, holding;
};

// Neighbouring queries mostly have their ends in the same tiles, so those are counted together.
class SpanCounter {
 public:
  SpanCounter(std::vector<Change>& changes, uint32_t tile_keys) : changes_(changes), tile_keys_(tile_keys) {}

  void add(KeySpan span) {
    if (is_empty(span)) return;
    if (!start_.holds(span.start) || !stop_.holds(span.stop)) {
      flush();
      start_ = place_of(span.start), stop_ = place_of(span.stop);
    }
    ++count_;
  }

  void flush() {
    if (!count_) return;
    changes_.insert(changes_.end(), {{start_.floor, count_, 0}, {stop_.ceiling, -count_, 0}});
    if (start_.ceiling < stop_.floor)
      changes_.insert(changes_.end(), {{start_.ceiling, 0, count_}, {stop_.floor, 0, -count_}});
    count_ = 0;
  }

 private:
  // The edge between two tiles, or the inside of one.
  struct Place {
    uint32_t floor, ceiling;  // in tiles
    uint32_t first, count;    // of the positions that it has

    bool holds(uint32_t position) const { return position - first < count; }
  };

  Place place_of(uint32_t position) const {
    const uint32_t tile = position / tile_keys_, edge = tile * tile_keys_;
    return position == edge ? Place{tile, tile, edge, 1} : Place{tile, tile + 1, edge + 1, tile_keys_ - 1};
  }

  std::vector<Change>& changes_;
  const uint32_t tile_keys_;
  Place start_{}, stop_{};
  int count_ = 0;
};

// Appends the runs of one tile of queries, from its sorted changes.
void append_runs(std::vector<KeyRun>& runs, std::span<const Change> changes, int queries,
                 uint32_t tile_keys) {
  const size_t first_run = runs.size();
  int touching = 0, holding = 0;
  for (size_t i = 0; i + 1 < changes.size(); ++i) {
    touching += changes[i].touching;
    holding += changes[i].holding;
    const KeyRun run{int32_t(changes[i].tile * tile_keys), int32_t(changes[i + 1].tile * tile_keys),
                     holding < queries, 0};
    if (!touching || run.first_key == run.stop_key) continue;
    if (runs.size() > first_run && runs.back().stop_key == run.first_key &&
        runs.back().partial == run.partial) {
      runs.back().stop_key = run.stop_key;
    } else {
      runs.push_back(run);
    }
  }
}

}  // namespace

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

Schedule schedule_tiles(std::span<const KeySpans> spans, uint32_t tile_queries, uint32_t tile_keys) {
  Schedule schedule;
  std::vector<Change> changes;
  SpanCounter of_a(changes, tile_keys), of_b(changes, tile_keys);
  for (size_t first = 0; first < spans.size(); first += tile_queries) {
    const auto queries = spans.subspan(first, std::min<size_t>(tile_queries, spans.size() - first));
    changes.clear();
    for (const KeySpans query : queries) {
      const auto [a, b] = disjoint(query);
      of_a.add(a), of_b.add(b);
    }
    of_a.flush(), of_b.flush();
    std::ranges::sort(changes, {}, &Change::tile);

    QueryTile tile{int32_t(first), 0, int32_t(schedule.runs.size()), 0};
    append_runs(schedule.runs, changes, int(queries.size()), tile_keys);
    tile.stop_run = int32_t(schedule.runs.size());
    for (const KeyRun& run : std::span(schedule.runs).subspan(tile.first_run))
      tile.key_tiles += (run.stop_key - run.first_key) / tile_keys;
    schedule.tiles.push_back(tile);
  }
  return schedule;
}

}  // namespace pyshmem::core
