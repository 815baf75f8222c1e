// The device calls for kernels that are not written in CUDA C++. pyshmem/_cuda/link.py gives each instance of
// these templates a C entry point, whose arguments and result are all 64-bit words.
//
// A number travels as its bits, zero-extended. `Unit<N>` stands for any element of N bytes.
#pragma once

#include <pyshmem/device.cuh>

namespace pyshmem::link {

using core::bit_cast, core::i64, core::u32, core::u64, core::Unit;

struct HandleWords {
  u64 words[sizeof(core::DeviceHandle) / sizeof(u64)];
};

// Whether loads and stores reach all PEs, some, or none.
enum class Route { Direct, Mixed, Queued };

// A call's context. No code is generated for a route or a flush that the job never takes, since each new
// kernel would have to compile it.
template <Route Taken, bool Flushes>
PYSHMEM_FN Ctx context(HandleWords words) {
  auto handle = bit_cast<core::DeviceHandle>(words);
  if (Taken == Route::Direct) handle.rings = nullptr;
  if (Taken != Route::Direct) __builtin_assume(handle.rings);
  if (Taken == Route::Mixed) __builtin_assume(handle.peer_offsets);
  if (Taken != Route::Mixed) handle.peer_offsets = nullptr;
  handle.needs_flush = Flushes && Taken != Route::Direct;
  return Ctx(handle);
}

PYSHMEM_FN core::DeviceState* state_of(const Ctx& ctx) { return bit_cast<core::DeviceHandle>(ctx).state; }

// A Triton program as a scope. Its block has one axis, and whole warps.
template <bool OneWarp>
struct Program {
  PYSHMEM_FN static unsigned rank() { return threadIdx.x; }
  PYSHMEM_FN static unsigned size() { return OneWarp ? 32 : blockDim.x; }
  PYSHMEM_FN static void sync() { OneWarp ? __syncwarp() : __syncthreads(); }
  PYSHMEM_FN static bool all(bool value) {
    if (!OneWarp) return __syncthreads_and(value);
    return __syncwarp(), __all_sync(~0u, value);
  }
};

// For a call that synchronises only as it begins and through `all`, where the caller has just done the first.
template <class Scope>
struct Synchronised : Scope {
  PYSHMEM_FN static void sync() {}
};

template <class T>
PYSHMEM_FN T* at(u64 address) {
  return reinterpret_cast<T*>(address);
}

// A number that does not fit must not wrap round to a PE that exists.
PYSHMEM_FN int pe_of(u64 pe) { return i64(pe) == int(pe) ? int(pe) : i64(pe) < 0 ? -0x7fffffff : 0x7fffffff; }

template <class Scope>
PYSHMEM_FN u64 ok(const Ctx& ctx) {
  return core::by_leader<Scope>([&] { return ctx.ok(); });
}

// Whether the job was healthy lately, which is nearly free to ask.
template <class Scope>
PYSHMEM_FN u64 seems_ok(const Ctx& ctx) {
  return Scope::all(state_of(ctx)->guard.cached_ok());
}

template <class T>
PYSHMEM_FN u64 ptr(const Ctx& ctx, u64 address, u64 pe) {
  return reinterpret_cast<u64>(ctx.ptr(at<T>(address), pe_of(pe)));
}

// Only an element of 16 bytes has a `high` half.
template <class T>
PYSHMEM_FN u64 p(const Ctx& ctx, u64 dst, u64 low, u64 high, u64 pe) {
  return ctx.p(at<T>(dst), bit_cast<T>(ulonglong2{low, high}), pe_of(pe)), 0;
}

template <class T>
PYSHMEM_FN u64 g(const Ctx& ctx, u64 result, u64 src, u64 pe) {
  const T value = ctx.g(at<T>(src), pe_of(pe));
  return memcpy(at<void>(result), &value, sizeof value), 0;
}

#define PYSHMEM_TRANSFER(name)                                               \
  template <class Scope, class T>                                            \
  PYSHMEM_FN u64 name(const Ctx& ctx, u64 dst, u64 src, u64 count, u64 pe) { \
    return ctx.name<Scope>(at<T>(dst), at<T>(src), count, pe_of(pe)), 0;     \
  }
PYSHMEM_TRANSFER(put)
PYSHMEM_TRANSFER(put_nbi)
PYSHMEM_TRANSFER(get)
PYSHMEM_TRANSFER(get_nbi)
#undef PYSHMEM_TRANSFER

#define PYSHMEM_PUT_SIGNAL(name)                                                                           \
  template <class Scope, class T>                                                                          \
  PYSHMEM_FN u64 name(const Ctx& ctx, u64 dst, u64 src, u64 count, u64 word, u64 value, u64 op, u64 pe) {  \
    return ctx.name<Scope>(at<T>(dst), at<T>(src), count, at<u64>(word), value, Signal(op), pe_of(pe)), 0; \
  }
PYSHMEM_PUT_SIGNAL(put_signal)
PYSHMEM_PUT_SIGNAL(put_signal_nbi)
#undef PYSHMEM_PUT_SIGNAL

// One thread of the scope sends it, once all have come this far.
template <class Scope>
PYSHMEM_FN u64 signal(const Ctx& ctx, u64 word, u64 value, u64 op, u64 pe) {
  Scope::sync();
  if (Scope::rank() == 0) ctx.signal(at<u64>(word), value, Signal(op), pe_of(pe));
  return 0;
}

template <Atomic Op, bool Fetching, class T>
PYSHMEM_FN u64 atomic(const Ctx& ctx, u64 address, u64 cond, u64 bits, u64 rank) {
  T* const target = at<T>(address);
  const T value = bit_cast<T>(bits);
  const int pe = pe_of(rank);
#define PYSHMEM_CASE(op, name, fetching_name)                               \
  if constexpr (Op == Atomic::op && !Fetching) ctx.name(target, value, pe); \
  if constexpr (Op == Atomic::op && Fetching) old = ctx.fetching_name(target, value, pe);
  T old{};
  PYSHMEM_CASE(Swap, atomic_set, atomic_swap)
  PYSHMEM_CASE(Add, atomic_add, atomic_fetch_add)
  PYSHMEM_CASE(And, atomic_and, atomic_fetch_and)
  PYSHMEM_CASE(Or, atomic_or, atomic_fetch_or)
  PYSHMEM_CASE(Xor, atomic_xor, atomic_fetch_xor)
  PYSHMEM_CASE(Min, atomic_min, atomic_fetch_min)
  PYSHMEM_CASE(Max, atomic_max, atomic_fetch_max)
#undef PYSHMEM_CASE
  if constexpr (Op == Atomic::Fetch) old = ctx.atomic_fetch(target, pe);
  if constexpr (Op == Atomic::CompareSwap)
    old = ctx.atomic_compare_swap(target, bit_cast<T>(cond), value, pe);
  return bit_cast<u64>(old);
}

template <class Scope>
PYSHMEM_FN u64 fence(const Ctx& ctx) {
  return ctx.fence<Scope>(), 0;
}

template <class Scope>
PYSHMEM_FN u64 quiet(const Ctx& ctx) {
  return ctx.quiet<Scope>();
}

template <class Scope>
PYSHMEM_FN u64 barrier_all(const Ctx& ctx) {
  return ctx.barrier_all<Scope>();
}

template <class Scope, class T>
PYSHMEM_FN u64 wait_until(const Ctx& ctx, u64 ivar, u64 cmp, u64 value) {
  return ctx.wait_until<Scope>(at<T>(ivar), Cmp(cmp), bit_cast<T>(value));
}

template <class Scope, class T>
PYSHMEM_FN u64 test(const Ctx& ctx, u64 ivar, u64 cmp, u64 value) {
  return ctx.test<Scope>(at<T>(ivar), Cmp(cmp), bit_cast<T>(value));
}

template <class T>
PYSHMEM_FN u64 broadcast(const Ctx& ctx, u64 dst, u64 src, u64 count, u64 root) {
  return ctx.broadcast(at<T>(dst), at<T>(src), count, pe_of(root));
}

template <class T>
PYSHMEM_FN u64 fcollect(const Ctx& ctx, u64 dst, u64 src, u64 count) {
  return ctx.fcollect(at<T>(dst), at<T>(src), count);
}

template <class T>
PYSHMEM_FN u64 alltoall(const Ctx& ctx, u64 dst, u64 src, u64 count) {
  return ctx.alltoall(at<T>(dst), at<T>(src), count);
}

template <class T>
PYSHMEM_FN u64 reduce(const Ctx& ctx, u64 dst, u64 src, u64 count, u64 op) {
  return ctx.reduce(at<T>(dst), at<T>(src), count, Reduce(op));
}

// ---- Errors that the caller has found

PYSHMEM_FN u64 refuse_element(const Ctx& ctx, u64 address, u64 pe) {
  return core::report_element(state_of(ctx), at<char>(address), 1, pe_of(pe), ctx.n_pes()), 0;
}

struct Names {
  u64 call[4], role;  // their characters
};

PYSHMEM_COLD void report_length(core::SpinGuard* guard, Names names, u64 count, u64 wanted) {
  if (core::try_lock(&guard->report_lock)) {
    core::Misuse& misuse = guard->device_error->misuse;
    misuse = {core::Misuse::Fault::Length,
              {blockIdx.x, blockIdx.y, blockIdx.z},
              {threadIdx.x, threadIdx.y, threadIdx.z},
              0,
              count,
              1,
              {0, wanted}};
    memcpy(misuse.call, names.call, sizeof names.call);
    memcpy(misuse.role, &names.role, sizeof names.role);
    core::fence(core::FenceScope::System);
    core::store(&guard->device_error->cause, static_cast<u32>(core::Cause::Misuse));
  }
  core::store(&guard->failed, 1u);
}

// An operand has `count` elements, where the call takes `wanted`.
PYSHMEM_FN u64 refuse_length(const Ctx& ctx, u64 call0, u64 call1, u64 call2, u64 call3, u64 role, u64 count,
                             u64 wanted) {
  return report_length(&state_of(ctx)->guard, {{call0, call1, call2, call3}, role}, count, wanted), 0;
}

}  // namespace pyshmem::link
