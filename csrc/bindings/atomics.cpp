// The atomic_* calls on one element, and those that update a signal alone.
#include <utility>

#include "fastcall.h"
#include "handles.h"
#include "operand.h"

namespace pyshmem::core {
namespace {

enum class ExtraArgument { Nothing, Value, Condition };

struct Variant {
  const char* name;
  Atomic op;
  bool fetching;
  ExtraArgument extra_argument;  // With nothing, the operand is 1.
  const char* effect;
  bool on_signal = false;
};

constexpr Variant kVariants[] = {
    {"atomic_fetch", Atomic::Fetch, true, ExtraArgument::Nothing, "reads"},
    {"atomic_set", Atomic::Swap, false, ExtraArgument::Value, "stores `value` in"},
    {"atomic_swap", Atomic::Swap, true, ExtraArgument::Value, "stores `value` in"},
    {"atomic_compare_swap", Atomic::CompareSwap, true, ExtraArgument::Condition,
     "replaces `cond` by `value` in"},
    {"atomic_inc", Atomic::Add, false, ExtraArgument::Nothing, "adds 1 to"},
    {"atomic_fetch_inc", Atomic::Add, true, ExtraArgument::Nothing, "adds 1 to"},
    {"atomic_add", Atomic::Add, false, ExtraArgument::Value, "adds `value` to"},
    {"atomic_fetch_add", Atomic::Add, true, ExtraArgument::Value, "adds `value` to"},
    {"atomic_and", Atomic::And, false, ExtraArgument::Value, "ANDs `value` into"},
    {"atomic_fetch_and", Atomic::And, true, ExtraArgument::Value, "ANDs `value` into"},
    {"atomic_or", Atomic::Or, false, ExtraArgument::Value, "ORs `value` into"},
    {"atomic_fetch_or", Atomic::Or, true, ExtraArgument::Value, "ORs `value` into"},
    {"atomic_xor", Atomic::Xor, false, ExtraArgument::Value, "XORs `value` into"},
    {"atomic_fetch_xor", Atomic::Xor, true, ExtraArgument::Value, "XORs `value` into"},
    {"atomic_min", Atomic::Min, false, ExtraArgument::Value, "keeps the lesser of `value` and what is in"},
    {"atomic_fetch_min", Atomic::Min, true, ExtraArgument::Value,
     "keeps the lesser of `value` and what is in"},
    {"atomic_max", Atomic::Max, false, ExtraArgument::Value, "keeps the greater of `value` and what is in"},
    {"atomic_fetch_max", Atomic::Max, true, ExtraArgument::Value,
     "keeps the greater of `value` and what is in"},
    {"signal_add", Atomic::Add, false, ExtraArgument::Value, "adds `value` to", true},
    {"signal_set", Atomic::Swap, false, ExtraArgument::Value, "stores `value` in", true},
};

struct Given {
  PyObject *target, *cond, *value, *pe, *ctx;
};

// Where an _nbi call's result goes.
void check_fetch(const Operand& fetch, const SymmetricWord& target) {
  fetch.require_writable();
  target.operand.require_dtype_of(fetch);
  if (fetch.view.count != 1)
    throw_error(ErrorKind::Value, "fetch must be one element, not shape ", fetch.view.shape_text());
}

// An _nbi call whose result goes to a host array.
void fetch_to_host(Runtime& runtime, Context& context, const char* name, const SymmetricWord& target,
                   const AtomicCall& atomic, int pe, const Operand& fetch) {
  if (target.operand.on_gpu) {
    while (runtime.stream_fetches.full()) runtime.await_stream_fetch(name);
    StreamPath::Fetch started;
    runtime.run_on_stream(name, [&](WaitContext& waiter, StreamPath& path, cuda::Stream stream) {
      started = path.start_fetch(waiter, stream, target.address, atomic, pe);
    });
    runtime.stream_fetches.add(started, fetch.object, fetch.view.data, fetch.view.itemsize);
    runtime.release_from_streams();
  } else {
    bool pending;
    runtime.run_on_host(name, context, [&](WaitContext& waiter) {
      pending = context.path.fetch_nbi(waiter, target.address, atomic, pe, fetch.view.data);
    });
    if (pending) runtime.keep_alive_for_rings(name, context, fetch.object);
  }
  ++runtime.traffic[pe].atomics;
}

// Whether programs repeat such a call in order to wait.
bool polls(Atomic op, u64 value) {
  const bool reads = !value && (op == Atomic::Add || op == Atomic::Or || op == Atomic::Xor);
  return reads || op == Atomic::Fetch || op == Atomic::CompareSwap || op == Atomic::Swap;
}

nb::object apply(const char* name, const Variant& variant, const Given& given, const Operand* fetch) {
  const CurrentRuntime runtime = CurrentRuntime::healthy();
  const auto context = choose_context(runtime->job, given.ctx);
  const int pe = peer(*context, given.pe);
  const SymmetricWord target(runtime->job, name, given.target, variant.on_signal ? "signal" : "target");
  if (variant.on_signal) target.require_signal();
  target.require_support(name, variant.op);
  const u64 one = with_type(target.word, []<class T>(T) { return bit_cast<u64>(T{1}); });
  const u64 value = given.value ? target.bits(given.value) : one;
  const AtomicCall atomic{variant.op, target.word, value, given.cond ? target.bits(given.cond) : 0};
  if (variant.fetching && polls(variant.op, value)) runtime->job.health.activity().begin_poll();
  if (fetch) check_fetch(*fetch, target), fetch->note_write();
  if (pe == runtime->job.health.me() && variant.op != Atomic::Fetch) target.operand.note_write();
  const StreamScope scope(target.operand.libraries(runtime->job) |
                          (fetch ? fetch->libraries(runtime->job) : 0));

  // A kernel can store the result itself, in which case the host need not wait for it.
  const bool by_kernel = fetch && fetch->on_gpu && target.operand.on_gpu &&
                         fetch->gpu_ordinal == target.operand.gpu_ordinal &&
                         reinterpret_cast<u64>(fetch->view.data) % fetch->view.itemsize == 0;
  if (runtime->journal) [[unlikely]]
    runtime->journal->describe(pe, width_of(target.word));
  if (fetch && !fetch->on_gpu)
    return fetch_to_host(*runtime, *context, name, target, atomic, pe, *fetch), nb::none();
  u64 old = 0;
  if (target.operand.on_gpu) {
    bool captured = false;
    runtime->run_on_stream(name, [&](WaitContext& waiter, StreamPath& path, cuda::Stream stream) {
      if (variant.fetching && !by_kernel)
        return void(old = path.fetch(waiter, stream, target.address, atomic, pe));
      captured =
          path.update(waiter, stream, target.address, atomic, pe, by_kernel ? fetch->view.data : nullptr);
    });
    runtime->traffic[pe].atomics += !captured;
  } else {
    ++runtime->traffic[pe].atomics;
    runtime->run_on_host(name, *context, [&](WaitContext& waiter) {
      old = context->path.atomic(waiter, target.address, atomic, pe, variant.fetching);
    });
  }
  if (!fetch) return variant.fetching ? target.number(old) : nb::none();

  if (by_kernel) {
    runtime->keep_alive_for_streams(fetch->object);
  } else {
    StreamScope::staging().assign_bits(fetch->array(), old);
  }
  return nb::none();
}

// The parameters, of which a blocking call lacks the first.
constexpr const char* kNames[][6] = {{"fetch", "target", "pe", "ctx"},
                                     {"fetch", "target", "value", "pe", "ctx"},
                                     {"fetch", "target", "cond", "value", "pe", "ctx"}};
constexpr const char* kSignalNames[] = {"signal", "value", "pe", "ctx"};

template <size_t I>
const char* nbi_name() {
  static const std::string nbi = text(kVariants[I].name, "_nbi");
  return nbi.c_str();
}

template <size_t I, bool Nbi>
nb::object atomic_call(const FastcallArgs& args) {
  constexpr const Variant& variant = kVariants[I];
  constexpr size_t kOperands = size_t(variant.extra_argument), kCount = 3 + kOperands + Nbi;
  const char* name = Nbi ? nbi_name<I>() : variant.name;
  const auto got = arguments<kCount>(name, args, {kCount - 1, kCount},
                                     variant.on_signal ? kSignalNames : kNames[kOperands] + !Nbi);
  const Given given{got[Nbi], kOperands == 2 ? got[Nbi + 1] : nullptr, kOperands ? got[kCount - 3] : nullptr,
                    got[kCount - 2], got[kCount - 1]};
  if constexpr (!Nbi) return apply(name, variant, given, nullptr);
  const Operand fetch(got[0], "fetch");
  return apply(name, variant, given, &fetch);
}

template <size_t I>
void define_variant(nb::module_& module) {
  constexpr const char* kOperands[] = {"", "value, ", "cond, value, "};
  constexpr const Variant& variant = kVariants[I];
  const char* const target = variant.on_signal ? "signal" : "target";
  const std::string parameters = text(target, ", ", kOperands[int(variant.extra_argument)], "pe, ctx=None");
  const std::string effect = text("Atomically ", variant.effect, " PE `pe`'s copy of `", target, "`");
  const std::string operand =
      text("\n\n`", target, "` is one symmetric element.",
           variant.op == Atomic::CompareSwap ? " It changes only if it has the bits of `cond`." : "");
  nb::list names = module.attr("ATOMICS");
  names.append(variant.name);
  define<atomic_call<I, false>>(module, variant.name, parameters.c_str(),
                                variant.fetching
                                    ? text(effect, ", and returns the value that it had.", operand)
                                    : text(effect, ".", operand, " The update is complete after quiet."));
  if constexpr (variant.fetching) {
    names.append(nbi_name<I>());
    define<atomic_call<I, true>>(
        module, nbi_name<I>(), ("fetch, " + parameters).c_str(),
        text(effect, ", without waiting.", operand,
             "\nAfter quiet, the one-element array `fetch` holds the value that it had."));
  }
}

}  // namespace

void bind_atomics(nb::module_& module) {
  module.attr("ATOMICS") = nb::list();
  [&]<size_t... I>(std::index_sequence<I...>) {
    (define_variant<I>(module), ...);
  }(std::make_index_sequence<std::size(kVariants)>());
}

}  // namespace pyshmem::core
