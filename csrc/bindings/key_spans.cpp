// The compiled half of attention's planning. Tables come and go as dense NumPy arrays.
#include "csrc/ops/key_spans.h"

#include <nanobind/ndarray.h>

#include "python.h"

namespace pyshmem::core {
namespace {

template <class Number, nb::ssize_t... kRowShape>
using Table = nb::ndarray<const Number, nb::shape<-1, kRowShape...>, nb::c_contig, nb::device::cpu>;
using SpansTable = Table<int32_t, 2, 2>;

template <class Row, class T>
std::span<const Row> rows_of(const T& table) {
  return {reinterpret_cast<const Row*>(table.data()), table.shape(0)};
}

template <class Number, size_t... kRowShape, class Row>
nb::object as_array(std::vector<Row> rows) {
  static_assert(sizeof(Row) == (sizeof(Number) * ... * kRowShape));
  auto* held = new std::vector<Row>(std::move(rows));
  const nb::capsule owner(held, [](void* rows) noexcept { delete static_cast<std::vector<Row>*>(rows); });
  return nb::ndarray<nb::numpy, Number>(held->data(), {held->size(), kRowShape...}, owner).cast();
}

}  // namespace

void bind_key_spans(nb::module_& module) {
  module.def("visible_spans", [](int64_t queries, int64_t keys, Table<int64_t, 4> ranges,
                                 Table<int64_t> documents, bool causal) {
    if (ranges.shape(0) != 1 && int64_t(ranges.shape(0)) != queries) {
      throw_error(ErrorKind::Value, "key_ranges has shape (", ranges.shape(0), ", 4), but q has ", queries,
                  " tokens");
    }
    return as_array<int32_t, 2, 2>(
        visible_spans(queries, keys, rows_of<KeyRanges>(ranges), rows_of<int64_t>(documents), causal));
  });
  module.def("span_union",
             [](SpansTable spans) { return as_array<int32_t, 2>(span_union(rows_of<KeySpans>(spans))); });
  module.def("compact_spans", [](SpansTable spans, Table<int32_t, 2> kept) {
    return as_array<int32_t, 2, 2>(compacted(rows_of<KeySpans>(spans), rows_of<KeySpan>(kept)));
  });
  module.def("cumulative_work", [](SpansTable spans, int64_t overhead) {
    return as_array<int64_t>(cumulative_work(rows_of<KeySpans>(spans), overhead));
  });
  module.def("summarize_ranges", [](Table<int64_t, 4> ranges) {
    const auto [least_count, farthest, digest] = summarize(rows_of<KeyRanges>(ranges));
    return nb::make_tuple(least_count, farthest, digest);
  });
}

}  // namespace pyshmem::core
