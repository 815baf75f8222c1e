// One access to many scattered runs of host memory, with their cache misses overlapped.
#pragma once

#include <pyshmem/detail/rma/indexed.h>

#include <span>
#include <type_traits>

namespace pyshmem::core {

// The bytes that go with each run. They need not be aligned.
struct Column {
  const char* data;
  u64 pitch;
};

struct Scatter {
  // So many addresses stay in the first cache, and amortise a call.
  static constexpr size_t kBlock = 1024;

  std::span<char* const> addresses;
  u64 run;  // bytes
  Column values, conds;
  char* results;  // back to back
};

// Accesses the runs in order. Atomics are the processor's, on each word.
void access_runs(Access access, const Scatter& scatter);

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, u32, u64>;

// Calls `f` with the atomic's operation as an `integral_constant`, and a zero of its word's type. Where only
// the word's bits matter, the type is unsigned, so that less code is compiled.
template <class F>
void with_atomic(Access access, F f) {
  using enum Atomic;
  const auto with_op = [&]<Atomic Op, class T>(std::integral_constant<Atomic, Op> op, T) {
    constexpr bool kTyped = Op == Min || Op == Max || (Op == Add && std::is_floating_point_v<T>);
    if (access.op == Op) f(op, std::conditional_t<kTyped, T, BitsOf<T>>());
  };
  const auto with_any = [&]<Atomic... Ops>() {
    with_type(access.word, [&](auto zero) { (with_op(std::integral_constant<Atomic, Ops>(), zero), ...); });
  };
  with_any.template operator()<Swap, CompareSwap, Add, And, Or, Xor, Min, Max>();
}

}  // namespace pyshmem::core
