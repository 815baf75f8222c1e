// stats(), and the journal that pyshmem/_trace keeps.
#include "c_callers.h"

namespace pyshmem::core {
namespace {

nb::dict stats(Runtime& self) {
  Job& job = self.job;
  Usage usage(0);
  const auto stream = job.gpu && !job.health.stopped() ? std::optional(self.current_stream()) : std::nullopt;
  self.run("stats", [&, gpu = job.gpu.get()](WaitContext& waiter) {
    if (stream) gpu->path.synchronize(waiter, *stream);
    usage = job.transport.usage();
    if (gpu) gpu->context.add_counts(usage);
  });

  CCaller::add_counts(usage);
  Traffic all{};
  for (size_t pe = 0; pe < usage.traffic.size(); ++pe) all += usage.traffic[pe] += self.traffic[pe];
  nb::dict out = counters_dict(
      {usage.wqes, usage.doorbells, usage.cqes, usage.quiets + self.quiets, all.bytes_put, all.bytes_got});
  out["atomics"] = all.atomics;
  out["build_ns"] = usage.build_ns;
  out["ring_ns"] = usage.ring_ns;
  out["poll_ns"] = usage.poll_ns;
  out["untimed_wqes"] = usage.untimed_wqes;
  for (const auto& [prefix, field] : {std::pair{"bytes_put_to_", &Traffic::bytes_put},
                                      {"bytes_got_from_", &Traffic::bytes_got},
                                      {"atomics_to_", &Traffic::atomics}}) {
    for (size_t pe = 0; pe < usage.traffic.size(); ++pe)
      out[text(prefix, pe).c_str()] = usage.traffic[pe].*field;
  }
  return out;
}

// What Python holds. The engine may write to the journal for as long as the job's TransportManager lives.
struct JournalRef {
  std::shared_ptr<Journal> journal;
};

}  // namespace

void bind_trace(nb::module_& module, nb::class_<Runtime>& runtime) {
  runtime.def("stats", stats).def("keep_journal", [](Runtime& self, const JournalRef& ref) {
    self.journal = ref.journal.get();
    self.job.transport.set_journal(ref.journal);
  });

  nb::class_<JournalRef>(module, "Journal")
      .def("__init__", [](JournalRef* self, int fd,
                          u64 capacity) { new (self) JournalRef{std::make_shared<Journal>(fd, capacity)}; })
      .def("add_text", [](JournalRef& self,
                          nb::bytes text) { return self.journal->add_text({text.c_str(), text.size()}); })
      .def("open", [](JournalRef& self, u32 name, u32 site, u32 track,
                      i64 bytes) { return self.journal->open(name, site, track, bytes); })
      .def("close", [](JournalRef& self, u32 slot, u32 error) { self.journal->close(slot, error); })
      .def("number", [](JournalRef& self, u32 slot) { return self.journal->number(slot); })
      .def("drop", [](JournalRef& self) { self.journal->drop(); })
      .def("add_stream_time", [](JournalRef& self, u64 number, u32 track, u64 begin, u64 end) {
        self.journal->append({.serial = 0,
                              .call = number,
                              .begin = begin,
                              .end = end,
                              .kind = EntryKind::Stream,
                              .track = track});
      });
}

}  // namespace pyshmem::core
