// alltoallv. _api/alltoallv.py has brought its rows and counts into shape.
#include "call_alias.h"
#include "collective_steps.h"
#include "handles.h"
#include "team_lock.h"

namespace pyshmem::core {
namespace {

using namespace nb::literals;

i64* words_of(const Operand& counts) { return reinterpret_cast<i64*>(counts.view.data); }

// `sent` and `received` are dense vectors of int64 on one device. `expected` is None, or one on the host.
void alltoallv_call(nb::handle target, nb::handle source, u64 target_rows, u64 source_rows, i64 row_elements,
                    nb::handle sent, nb::handle received, nb::handle expected, nb::handle team_object) {
  static constexpr Signature kSignature{"alltoallv"};
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const char* const name = CallAlias::name_for("alltoallv", runtime->job.health.activity());
  const auto team = choose_team(runtime->job, team_object.is_none() ? nullptr : team_object.ptr());
  PreparedCollective prepared =
      prepare_collective(*runtime, name, *team, Collective::AllToAllV, kSignature,
                         {target.ptr(), source.ptr(), nullptr, nullptr, nullptr, nullptr, {}, row_elements});
  const Operand sent_counts(sent.ptr(), "counts"), received_counts(received.ptr(), "counts");
  RowCounts& counts = prepared.call.counts;
  counts = {row_elements * prepared.target.view.itemsize,
            source_rows,
            target_rows,
            words_of(sent_counts),
            words_of(received_counts),
            expected.is_none() ? nullptr : words_of(Operand(expected.ptr(), "expected"))};
  if (!prepared.target.on_gpu) return run_collective(*runtime, name, *team, prepared);
  if (sent_counts.on_gpu)
    return run_collective(*runtime, name, *team, prepared, false, nb::make_tuple(sent, received));

  if (counts.expected) {
    std::copy_n(counts.expected, team->members.size, counts.received);
  } else {
    const TeamLock team_lock(*runtime, name, *team, false);
    runtime->run(name, [&](WaitContext& waiter) { team->exchange_counts(waiter, prepared.call); });
    counts.expected = counts.received;
  }
  run_collective(*runtime, name, *team, prepared, true);
}

}  // namespace

void bind_alltoallv(nb::module_& module) {
  module.def("alltoallv", alltoallv_call, "target"_a, "source"_a, "target_rows"_a, "source_rows"_a,
             "row_elements"_a, "sent"_a, "received"_a, "expected"_a.none(), "team"_a.none());
}

}  // namespace pyshmem::core
