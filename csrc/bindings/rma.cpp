// put, get and put_signal.
#include "fast_paths.h"
#include "fastcall.h"
#include "handles.h"
#include "operand.h"

namespace pyshmem::core {
namespace {

enum class Mode { Blocking, Nbi, Check };

// Whether the transfer needs a copy of `local` beside `remote`.
inline bool needs_staging(const Heap& heap, int pe, const Operand& remote, const Operand& local) {
  if (local.on_gpu != remote.on_gpu || (local.on_gpu && local.gpu_ordinal != remote.gpu_ordinal)) return true;
  return overlap(heap, pe, remote, local);
}

// Only the engine gains from taking a view's axes in another order.
inline u64 runs_wanted(const Job& job, const Operand& remote, int pe) {
  if (remote.view.contiguous || job.transport.has_rings()) return 0;
  return (remote.on_gpu ? job.gpu->context.direct(pe) : job.context.path.direct(pe))
             ? 0
             : enough_runs(remote.on_gpu);
}

// Whether anything is to arrive at the peer.
bool sends(const Transfer& transfer, const SignalLaunch* signal) {
  return transfer.direction == Direction::Put && (transfer.bytes || signal);
}

template <bool Traced>
[[gnu::always_inline]] inline void move_on_host(Runtime& runtime, Context& context, const char* name,
                                                Transfer& transfer, int pe, const Operand& local,
                                                bool blocking, const SignalLaunch* signal) {
  HostPath& host = context.path;
  runtime.traffic[pe].add(transfer.direction, transfer.bytes);
  if (signal) ++runtime.traffic[pe].atomics;
  // A scalar's bytes do not outlive this call.
  const bool inlined = transfer.inlined();
  const u32 flags = (blocking || !local.object) && !inlined && !host.direct(pe) ? kAwait : kSignalIfIdle;
  runtime.run_on_host(name, context, [&](WaitContext& waiter) {
    if (transfer.bytes) host.transfer(waiter, transfer, pe, signal ? kDefer : flags);
    if (signal) host.signal(waiter, signal->signal, signal->op, signal->value, pe, flags);
    // Here, since the GIL may be long in coming back.
    if constexpr (Traced) {
      if (const u64 put = Tracker::sending(); put && host.direct(pe))
        runtime.journal->record_arrival(put, EntryKind::Arrived, clock_ns());
    }
  });
  if (!host.direct(pe) && flags != kAwait && !inlined)
    runtime.keep_alive_for_rings(name, context, local.object);
}

[[gnu::noinline, gnu::cold]] void trace_on_host(Runtime& runtime, Context& context, const char* name,
                                                Transfer& transfer, int pe, const Operand& local,
                                                bool blocking, const SignalLaunch* signal) {
  const u64 number = runtime.journal->describe(pe, transfer.bytes);
  const Tracker::Sending sending(sends(transfer, signal) ? number : 0);
  move_on_host<true>(runtime, context, name, transfer, pe, local, blocking, signal);
}

[[gnu::noinline]] void move_on_gpu(Runtime& runtime, const char* name, const Transfer& transfer, int pe,
                                   const Operand& local, const SignalLaunch* signal) {
  Segment scalar{};
  bool captured = false;
  const bool direct = runtime.job.gpu->context.direct(pe);
  if (runtime.journal) {
    const EntryKind put = direct ? EntryKind::DirectStreamPut : EntryKind::QueuedStreamPut;
    runtime.journal->describe(pe, transfer.bytes, sends(transfer, signal) ? put : EntryKind::Call);
  }
  if (!local.on_gpu && transfer.bytes) std::memcpy(&scalar, local.view.data, local.view.itemsize);
  runtime.run_on_stream(name, [&](WaitContext& waiter, StreamPath& path, cuda::Stream stream) {
    if (transfer.bytes)
      captured = path.transfer(waiter, stream, transfer, pe, local.on_gpu ? nullptr : &scalar);
    if (signal) captured = path.signal(waiter, stream, *signal);
  });
  if (direct && !captured) runtime.traffic[pe].add(transfer.direction, transfer.bytes);
  if (signal && !captured) ++runtime.traffic[pe].atomics;
  if (local.on_gpu) runtime.keep_alive_for_streams(local.object);
}

PyObject *signal_set, *signal_add;  // Comparing identities is quicker than a cast.

struct SignalArguments {
  PyObject *signal, *value, *op;
};

SignalLaunch check_signal(const Job& job, const char* name, const SignalArguments& given,
                          const Operand& target, int pe) {
  const SymmetricWord signal(job, name, given.signal, "signal");
  signal.require_signal();
  signal.operand.require_writable();
  if (signal.operand.on_gpu != target.on_gpu) {
    throw_error(ErrorKind::Value, "the signal is on the ", target.on_gpu ? "cpu" : "cuda",
                " device and the target on the ", target.on_gpu ? "cuda" : "cpu",
                " device; they must be on the same");
  }
  if (given.op != signal_set && given.op != signal_add) {
    throw_error(ErrorKind::Type, "sigop must be SIGNAL_SET or SIGNAL_ADD, not ", nb::repr(given.op).c_str());
  }
  const Signal op = given.op == signal_set ? Signal::Set : Signal::Add;
  return {reinterpret_cast<u64*>(signal.address), signal.bits(given.value), op, pe};
}

[[gnu::always_inline]] inline void put(const char* name, Mode mode, PyObject* to, PyObject* from,
                                       PyObject* rank, PyObject* size, PyObject* ctx,
                                       const SignalArguments* signal_arguments) {
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const auto context = choose_context(runtime->job, ctx);
  const int pe = peer(*context, rank);
  const Operand target(to, "target");
  const Heap& heap = *symmetric_heap(runtime->job, target, "target");
  target.require_writable();
  Operand source(from, target);
  source.require_dtype_of(target);
  const auto count = optional_size(size);
  const u64 runs = runs_wanted(runtime->job, target, pe);
  Transfer transfer(Direction::Put, target.view, source.view, count, runs);
  SignalLaunch signal;
  if (signal_arguments) signal = check_signal(runtime->job, name, *signal_arguments, target, pe);
  if (mode == Mode::Check) return;

  const StreamScope scope(target.libraries(runtime->job) | source.libraries(runtime->job));
  if (pe == runtime->job.health.me()) target.note_write();
  // One host element reaches a kernel as an argument.
  const bool by_value =
      target.on_gpu && !source.on_gpu && source.view.count == 1 && source.view.itemsize <= sizeof(Segment);
  if (transfer.bytes && !by_value && needs_staging(heap, pe, target, source)) [[unlikely]] {
    source.replace(StreamScope::staging().copy_beside(source.array(), target.array()));
    transfer = Transfer(Direction::Put, target.view, source.view, count, runs);
  }
  const SignalLaunch* const then = signal_arguments ? &signal : nullptr;
  if (target.on_gpu) return move_on_gpu(*runtime, name, transfer, pe, source, then);
  if (runtime->journal)
    return trace_on_host(*runtime, *context, name, transfer, pe, source, mode == Mode::Blocking, then);
  move_on_host<false>(*runtime, *context, name, transfer, pe, source, mode == Mode::Blocking, then);
}

[[gnu::always_inline]] inline void get(const char* name, Mode mode, PyObject* to, PyObject* from,
                                       PyObject* rank, PyObject* size, PyObject* ctx) {
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const auto context = choose_context(runtime->job, ctx);
  const int pe = peer(*context, rank);
  const Operand source(from, "source"), target(to, "target");
  const Heap& heap = *symmetric_heap(runtime->job, source, "source");
  target.require_writable();
  source.require_dtype_of(target);
  const auto count = optional_size(size);
  Transfer transfer(Direction::Get, target.view, source.view, count, runs_wanted(runtime->job, source, pe));
  if (!transfer.bytes || mode == Mode::Check) return;

  const StreamScope scope(target.libraries(runtime->job) | source.libraries(runtime->job));
  target.note_write();
  if (needs_staging(heap, pe, source, target)) [[unlikely]] {
    if (runtime->journal) runtime->journal->describe(pe, transfer.bytes);
    StreamScope::staging().staged_get(target.array(), source.array(), nb::handle(rank),
                                      transfer.bytes / target.view.itemsize, nb::handle(ctx ? ctx : Py_None));
  } else if (source.on_gpu) {
    move_on_gpu(*runtime, name, transfer, pe, target, nullptr);
  } else if (runtime->journal) {
    trace_on_host(*runtime, *context, name, transfer, pe, target, mode == Mode::Blocking, nullptr);
  } else {
    move_on_host<false>(*runtime, *context, name, transfer, pe, target, mode == Mode::Blocking, nullptr);
  }
}

template <Direction Dir, Mode CallMode>
[[gnu::noinline]] nb::object any_transfer(const char* name, const FastcallArgs& args) {
  const auto [target, source, pe, size, ctx] =
      arguments(name, args, {3, 5}, {"target", "source", "pe", "size", "ctx"});
  Dir == Direction::Put ? put(name, CallMode, target, source, pe, size, ctx, nullptr)
                        : get(name, CallMode, target, source, pe, size, ctx);
  return nb::none();
}

template <Direction Dir, Mode CallMode>
nb::object transfer_call(const FastcallArgs& args) {
  constexpr bool nbi = CallMode == Mode::Nbi;
  constexpr const char* name = Dir == Direction::Put ? (nbi ? "put_nbi" : "put") : (nbi ? "get_nbi" : "get");
  if (CallMode != Mode::Check && args.positional == 3 && !args.keywords &&
      try_fast_transfer<Dir>(name, args.values[0], args.values[1], args.values[2]))
    return nb::none();
  return any_transfer<Dir, CallMode>(name, args);
}

template <Mode CallMode>
[[gnu::noinline]] nb::object any_put_signal(const char* name, const FastcallArgs& args) {
  const auto [target, source, pe, signal, value, sigop, size, ctx] =
      arguments(name, args, {6, 8}, {"target", "source", "pe", "signal", "value", "sigop", "size", "ctx"});
  const SignalArguments signal_arguments{signal, value, sigop};
  put(name, CallMode, target, source, pe, size, ctx, &signal_arguments);
  return nb::none();
}

template <Mode CallMode>
nb::object put_signal_call(const FastcallArgs& args) {
  constexpr const char* name = CallMode == Mode::Nbi ? "put_signal_nbi" : "put_signal";
  PyObject* const* given = args.values;
  if (CallMode != Mode::Check && args.positional == 6 && !args.keywords &&
      (given[5] == signal_set || given[5] == signal_add) &&
      try_fast_put_signal(name, given[0], given[1], given[2], given[3], given[4],
                          given[5] == signal_set ? Signal::Set : Signal::Add))
    return nb::none();
  return any_put_signal<CallMode>(name, args);
}

}  // namespace

void bind_rma(nb::module_& module) {
  nb::enum_<Signal>(module, "SignalOp", "How a put updates its signal.")
      .value("SET", Signal::Set)
      .value("ADD", Signal::Add);
  signal_set = module.attr("SignalOp").attr("SET").ptr();
  signal_add = module.attr("SignalOp").attr("ADD").ptr();

  constexpr const char* kTransfer = "target, source, pe, size=None, ctx=None";
  constexpr const char* kSignalled = "target, source, pe, signal, value, sigop, size=None, ctx=None";
  define<transfer_call<Direction::Put, Mode::Blocking>>(
      module, "put", kTransfer,
      "Assigns `source` to PE `pe`'s copy of `target`, any view of a symmetric array.\n\n"
      "Shapes are equal, or a scalar fills the target, or a shorter 1-D source goes to the front. With "
      "`size`, that\n"
      "many elements go in C order. The source may be changed on return; the data has arrived after quiet.");
  define<transfer_call<Direction::Put, Mode::Nbi>>(
      module, "put_nbi", kTransfer,
      "Starts to assign `source` to PE `pe`'s copy of `target`, any view of a symmetric array.\n\n"
      "Until quiet, the source must not be changed, and the data may not have arrived.");
  define<transfer_call<Direction::Get, Mode::Blocking>>(
      module, "get", kTransfer,
      "Assigns PE `pe`'s copy of `source`, any view of a symmetric array, to `target`.\n\n"
      "Shapes are equal, or a shorter 1-D source goes to the front. With `size`, that many elements go in C\n"
      "order. A host target holds the data on return; a GPU target does for later work on the current\n"
      "stream.");
  define<transfer_call<Direction::Get, Mode::Nbi>>(
      module, "get_nbi", kTransfer,
      "Starts to assign PE `pe`'s copy of `source`, any view of a symmetric array, to `target`.\n\n"
      "The target holds the data only after quiet.");
  define<put_signal_call<Mode::Blocking>>(
      module, "put_signal", kSignalled,
      "Assigns `source` to PE `pe`'s copy of `target`, and then updates that PE's `signal`.\n\n"
      "`sigop` is SIGNAL_SET to store `value`, or SIGNAL_ADD to add it. A PE that sees the update also sees\n"
      "the data. The source may be changed on return.");
  define<put_signal_call<Mode::Nbi>>(
      module, "put_signal_nbi", kSignalled,
      "Starts to assign `source` to PE `pe`'s copy of `target`, and then to update that PE's `signal`.\n\n"
      "`sigop` is SIGNAL_SET to store `value`, or SIGNAL_ADD to add it. A PE that sees the update also sees\n"
      "the data. The source must not be changed until quiet.");

  nb::module_ checks = checks_of(module);
  define<transfer_call<Direction::Put, Mode::Check>>(checks, "put", kTransfer, "");
  define<transfer_call<Direction::Get, Mode::Check>>(checks, "get", kTransfer, "");
  define<put_signal_call<Mode::Check>>(checks, "put_signal", kSignalled, "");
}

}  // namespace pyshmem::core
