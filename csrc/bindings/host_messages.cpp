// The PyTorch backend's messages on the CPU. The caller keeps a message's memory until it has ended.
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include "fastcall.h"
#include "operand.h"

namespace pyshmem::core {
namespace {

using namespace messages;

struct MessengerHandle {
  nb::object owner;  // keeps `runtime` alive
  Runtime& runtime;
  std::shared_ptr<Messenger> messenger;

  // A forked child has the handle, but not the job.
  void require_running() const {
    if (&*CurrentRuntime() != &runtime) throw_error(ErrorKind::Runtime, "pyshmem has been finalized");
  }

  template <class F>
  void run(const char* name, F f) const {
    PythonCall(name, runtime.job.health, runtime.job.context.path.progress()).run([&](WaitContext& waiter) {
      waiter.before_blocking();
      f(waiter);
    });
  }
};

struct MessageHandle {
  MessageRef message;

  const Message& ended() const {
    if (message->is_open()) throw_error(ErrorKind::Runtime, "the message has not ended");
    return *message;
  }
};

void open_messenger(MessengerHandle* self, nb::handle memory) {
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  Job& job = runtime->job;
  const Operand rings(memory.ptr(), "rings");
  if (symmetric_heap(job, rings, "rings")->on_gpu() || !rings.view.contiguous ||
      rings.view.count * rings.view.itemsize < Rings::bytes_for(job.health.pes()))
    throw_error(ErrorKind::Value, "the rings need contiguous memory of their full size on the CPU");
  job.messenger =
      std::make_shared<Messenger>(job.health, job.context.path, Rings(rings.view.data, job.health.pes()));
  new (self) MessengerHandle{nb::borrow(runtime.object()), *runtime, job.messenger};
}

void make_message(MessageHandle* self, bool is_send, u64 number, u64 address, u64 key, u64 size, u64 dtype,
                  const nb::tuple& peers) {
  const CurrentRuntime runtime;
  std::vector<int> pes;
  for (const nb::handle pe : peers) pes.push_back(peer(runtime->job.context, pe.ptr()));
  if (pes.empty()) throw_error(ErrorKind::Value, "a message needs a peer");
  new (self) MessageHandle{MessageRef(
      new Message{is_send, number, reinterpret_cast<char*>(address), {key, size, dtype}, std::move(pes)})};
}

nb::object post_message(const FastcallArgs& args) {
  const auto [messenger, given] = arguments("post_message", args, {2, 2}, {"messenger", "message"});
  const auto& handle = nb::cast<const MessengerHandle&>(nb::handle(messenger));
  const MessageRef& message = nb::cast<const MessageHandle&>(nb::handle(given)).message;
  handle.require_running();
  handle.runtime.job.health.check();
  bool ended;
  handle.runtime.run(message->name(),
                     [&](WaitContext& waiter) { ended = handle.messenger->post(waiter, message); });
  return nb::bool_(ended);
}

nb::object wait_for_message(const FastcallArgs& args) {
  const auto [messenger, given, timeout] =
      arguments("wait_for_message", args, {2, 3}, {"messenger", "message", "seconds"});
  const auto& handle = nb::cast<const MessengerHandle&>(nb::handle(messenger));
  Message& message = *nb::cast<const MessageHandle&>(nb::handle(given)).message;
  if (!message.is_open()) return message.collected = true, nb::bool_(true);
  handle.require_running();
  constexpr double kMaxSeconds = 1e9;
  const u64 deadline =
      timeout ? clock_ns() + u64(std::clamp(nb::cast<double>(nb::handle(timeout)), 0.0, kMaxSeconds) * 1e9)
              : 0;
  bool ended;
  handle.runtime.run(message.name(),
                     [&](WaitContext& waiter) { ended = handle.messenger->wait(waiter, message, deadline); });
  return nb::bool_(ended);
}

std::vector<u64> serve(const MessengerHandle& self) {
  pthread_setname_np(pthread_self(), "pyshmem-sends");  // Its polling must not count as the program's work.
  std::vector<u64> numbers;
  self.run("send or recv", [&](WaitContext&) { numbers = self.messenger->serve(); });
  return numbers;
}

}  // namespace

void bind_host_messages(nb::module_& module) {
  nb::enum_<Status>(module, "MessageStatus")
      .value("OPEN", Status::Open)
      .value("COMPLETE", Status::Complete)
      .value("MISMATCHED", Status::Mismatched)
      .value("DESERTED", Status::Deserted)
      .value("CANCELLED", Status::Cancelled)
      .value("FAILED", Status::Failed);

  nb::class_<MessageHandle>(module, "Message")
      .def("__init__", make_message)
      .def_prop_ro("status", [](const MessageHandle& self) { return self.message->status.load(); })
      .def_prop_ro("peers", [](const MessageHandle& self) { return self.ended().peers; })
      .def_prop_ro("sent_number", [](const MessageHandle& self) { return self.ended().sent_number; })
      .def_prop_ro("sent", [](const MessageHandle& self) {
        const Envelope& sent = self.ended().sent;
        return nb::make_tuple(sent.key, sent.size, sent.dtype);
      });

  nb::class_<MessengerHandle>(module, "Messenger")
      .def("__init__", open_messenger)
      .def_static("ring_bytes", Rings::bytes_for)
      .def("serve", serve)
      .def("watch",
           [](const MessengerHandle& self, const MessageHandle& watched) {
             self.require_running();
             self.run("send or recv",
                      [&](WaitContext& waiter) { self.messenger->watch(waiter, watched.message); });
           })
      .def("close_group",
           [](const MessengerHandle& self, u64 group) {
             self.run("destroy_process_group",
                      [&](WaitContext& waiter) { self.messenger->close_group(waiter, group); });
           })
      .def("stop",
           [](const MessengerHandle& self) {
             self.run("destroy_process_group", [&](WaitContext& waiter) { self.messenger->stop(waiter); });
           })
      .def("announce_stop", [](const MessengerHandle& self) {
        self.run("destroy_process_group",
                 [&](WaitContext& waiter) { self.messenger->announce_stop(waiter); });
      });

  define<post_message>(module, "post_message", "messenger, message",
                       "Starts a send or a receive, and returns whether it has ended.");
  define<wait_for_message>(module, "wait_for_message", "messenger, message, seconds=None",
                           "Moves all messages along until this one ends. Returns False after `seconds`.");
}

}  // namespace pyshmem::core
