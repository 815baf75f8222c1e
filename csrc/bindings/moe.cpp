// The compiled half of pyshmem.moe, which has checked the operands and passes their addresses.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "csrc/collectives/experts.h"
#include "runtime.h"

namespace pyshmem::core {
namespace {

using Part = std::array<u64, 5>;

RowsAt rows_at(u64 address, u64 pitch) { return {reinterpret_cast<char*>(address), pitch}; }

RowPart row_part(const Part& part) { return {rows_at(part[0], part[1]), rows_at(part[2], part[3]), part[4]}; }

Weights weights_at(u32 data_type, u64 address) {
  return {DataType(data_type), reinterpret_cast<const double*>(address)};
}

// NumPy asks for this, but PyTorch does not. Faults on small pages take longer than filling a new result.
void prefer_huge_pages(RowsAt target, u64 rows) {
  constexpr u64 kHugePage = 2 << 20;
  const u64 first = (reinterpret_cast<u64>(target[0]) + kHugePage - 1) / kHugePage * kHugePage,
            end = reinterpret_cast<u64>(target[rows ? rows - 1 : 0]) / kHugePage * kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

template <class F>
void run(const char* name, u64 bytes, F f) {
  CurrentRuntime::healthy()->run(name, [&](WaitContext& waiter) {
    if (bytes >= WaitContext::kLongCopyBytes) waiter.before_blocking();
    f(waiter);
  });
}

void construct(ExpertExchange* self, std::vector<int> pes, u64 memory, u64 slot_bytes,
               std::array<u64, 4> shape) {
  Job& job = CurrentRuntime::healthy()->job;
  new (self)
      ExpertExchange(job.health, job.context.path, job.pages, std::move(pes), reinterpret_cast<char*>(memory),
                     slot_bytes, {shape[0], shape[1], shape[2], shape[3]});
}

Routing route(ExpertExchange& self, u64 experts, u64 tokens) {
  Routing routing;
  run("dispatch", tokens * sizeof(i64), [&](WaitContext& waiter) {
    routing = self.route(waiter, reinterpret_cast<const i64*>(experts), tokens);
  });
  return routing;
}

void scatter(ExpertExchange& self, const Routing& routing, const std::vector<Part>& given, u64 rows,
             u32 data_type, u64 weights) {
  std::vector<RowPart> parts(given.size());
  std::ranges::transform(given, parts.begin(), row_part);
  run("dispatch", (rows + routing.tokens) * parts.at(0).bytes, [&](WaitContext& waiter) {
    prefer_huge_pages(parts[0].target, rows);
    self.scatter(waiter, routing, parts, rows, weights_at(data_type, weights));
  });
}

void gather(ExpertExchange& self, const Routing& routing, const Part& given, u32 data_type, u64 weights,
            std::array<u64, 2> kept_at) {
  const RowPart part = row_part(given);
  const RowsAt kept = rows_at(kept_at[0], kept_at[1]);
  run("combine", (routing.arrivals.size() + routing.owners.size()) * part.bytes, [&](WaitContext& waiter) {
    prefer_huge_pages(part.target, routing.tokens);
    if (kept.data) prefer_huge_pages(kept, routing.owners.size());
    self.gather(waiter, routing, part, weights_at(data_type, weights), kept);
  });
}

void dots(const Routing& routing, u32 data_type, u64 rows, u64 row_bytes, u64 source, u64 pitch, u64 target) {
  dots_of_choices(routing, DataType(data_type), rows_at(rows, row_bytes), rows_at(source, pitch),
                  reinterpret_cast<double*>(target));
}

// Precedes the launch of a kernel that makes a collective call. Returns the call's fingerprint, by which a
// failure's message finds the description.
u32 announce_kernel(const std::string& description) {
  Job& job = CurrentRuntime::healthy()->job;
  const Signature signature(description);
  job.health.remember(signature);
  if (job.gpu && job.gpu->context.handle().rings) job.transport.expect_kernel();
  return u32(signature.fingerprint);
}

}  // namespace

void bind_moe(nb::module_& module) {
  nb::class_<Routing>(module, "Routing")
      .def_ro("offsets", &Routing::offsets)
      .def("dots", dots, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<ExpertExchange>(module, "ExpertExchange")
      .def("__init__", construct)
      .def_static("memory_bytes", ExpertExchange::memory_bytes)
      .def("route", route)
      .def("scatter", scatter)
      .def("gather", gather);
  module.def("announce_kernel", announce_kernel);
}

}  // namespace pyshmem::core
