// The atomic_* calls.
#include <utility>

#include "fastcall.h"
#include "operand.h"

namespace pyshmem::core {
namespace {

enum class Takes { Nothing, Value, Condition };

struct Variant {
  const char* name;
  Atomic op;
  bool fetching;
  Takes takes;  // With nothing, the operand is 1.
  const char* effect;
};

constexpr Variant kVariants[] = {
    {"atomic_fetch", Atomic::Fetch, true, Takes::Nothing, "reads"},
    {"atomic_set", Atomic::Swap, false, Takes::Value, "stores `value` in"},
    {"atomic_swap", Atomic::Swap, true, Takes::Value, "stores `value` in"},
    {"atomic_compare_swap", Atomic::CompareSwap, true, Takes::Condition,
     "replaces the bits of `cond` by `value` in"},
    {"atomic_inc", Atomic::Add, false, Takes::Nothing, "adds 1 to"},
    {"atomic_fetch_inc", Atomic::Add, true, Takes::Nothing, "adds 1 to"},
    {"atomic_add", Atomic::Add, false, Takes::Value, "adds `value` to"},
    {"atomic_fetch_add", Atomic::Add, true, Takes::Value, "adds `value` to"},
    {"atomic_and", Atomic::And, false, Takes::Value, "ANDs `value` into"},
    {"atomic_fetch_and", Atomic::And, true, Takes::Value, "ANDs `value` into"},
    {"atomic_or", Atomic::Or, false, Takes::Value, "ORs `value` into"},
    {"atomic_fetch_or", Atomic::Or, true, Takes::Value, "ORs `value` into"},
    {"atomic_xor", Atomic::Xor, false, Takes::Value, "XORs `value` into"},
    {"atomic_fetch_xor", Atomic::Xor, true, Takes::Value, "XORs `value` into"},
    {"atomic_min", Atomic::Min, false, Takes::Value, "lowers, to at most `value`,"},
    {"atomic_fetch_min", Atomic::Min, true, Takes::Value, "lowers, to at most `value`,"},
    {"atomic_max", Atomic::Max, false, Takes::Value, "raises, to at least `value`,"},
    {"atomic_fetch_max", Atomic::Max, true, Takes::Value, "raises, to at least `value`,"},
};

nb::object apply(const Variant& variant, PyObject* object, PyObject* cond, PyObject* value, PyObject* rank,
                 PyObject* ctx) {
  default_context(ctx);
  const Current runtime = Current::healthy();
  const int pe = peer(runtime->job, rank);
  const SymmetricWord target(runtime->job, variant.name, object, "target");
  target.require_support(variant.name, variant.op);
  const u64 one = with_type(target.word, []<class T>(T) { return bit_cast<u64>(T{1}); });
  const AtomicCall atomic{variant.op, target.word, value ? target.bits(value) : one,
                          cond ? target.bits(cond) : 0};

  u64 old = 0;
  if (target.operand.on_gpu) {
    runtime->run_on_stream(variant.name, [&](Call& call, StreamPath& path, cuda::Stream stream) {
      if (!variant.fetching) return path.update(call, stream, target.address, atomic, pe);
      old = path.fetch(call, stream, target.address, atomic, pe);
    });
  } else {
    runtime->run_on_host(variant.name, [&](Call& call) {
      old = runtime->job.host.atomic(call, target.address, atomic, pe, variant.fetching);
    });
  }
  return variant.fetching ? target.number(old) : nb::none();
}

template <size_t I>
nb::object atomic_call(const Passed& passed) {
  constexpr const Variant& variant = kVariants[I];
  if constexpr (variant.takes == Takes::Nothing) {
    const auto [target, pe, ctx] = arguments(variant.name, passed, {2, 3}, {"target", "pe", "ctx"});
    return apply(variant, target, nullptr, nullptr, pe, ctx);
  } else if constexpr (variant.takes == Takes::Value) {
    const auto [target, value, pe, ctx] =
        arguments(variant.name, passed, {3, 4}, {"target", "value", "pe", "ctx"});
    return apply(variant, target, nullptr, value, pe, ctx);
  } else {
    const auto [target, cond, value, pe, ctx] =
        arguments(variant.name, passed, {4, 5}, {"target", "cond", "value", "pe", "ctx"});
    return apply(variant, target, cond, value, pe, ctx);
  }
}

template <size_t I>
void define_variant(nb::module_& module) {
  constexpr const char* kParameters[] = {"target, pe, ctx=None", "target, value, pe, ctx=None",
                                         "target, cond, value, pe, ctx=None"};
  const Variant& variant = kVariants[I];
  define<atomic_call<I>>(
      module, variant.name, kParameters[int(variant.takes)],
      text("Atomically ", variant.effect, " PE `pe`'s copy of `target`, one symmetric element.\n\n",
           variant.fetching ? "Returns the value that it had." : "It is complete after quiet."));
}

}  // namespace

void bind_atomics(nb::module_& module) {
  [&]<size_t... I>(std::index_sequence<I...>) {
    (define_variant<I>(module), ...);
  }(std::make_index_sequence<std::size(kVariants)>());
}

}  // namespace pyshmem::core
