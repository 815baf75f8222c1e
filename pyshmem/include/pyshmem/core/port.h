// All that differs between a kernel and the host: atomics, fences, the clock and lanes.
//
// Code above this header orders memory as a GPU needs it, with relaxed accesses and explicit fences.
// On the host every load acquires and every store releases instead. That is free on x86, and
// ThreadSanitizer, which ignores fences, can follow it.
#pragma once

#ifdef __CUDACC__
#define PYSHMEM_FN __device__ __forceinline__
#define PYSHMEM_FLAT PYSHMEM_FN
// One copy for each kernel, out of line: paths that wait for a ring must not bloat those that do not.
#define PYSHMEM_COLD __device__ __noinline__ inline
#define PYSHMEM_UNROLL _Pragma("unroll")
#else
#include <sched.h>
#include <time.h>
#define PYSHMEM_FN inline
#define PYSHMEM_FLAT [[gnu::flatten]] inline  // with all that it calls inlined, as in a kernel
#define PYSHMEM_COLD inline
#define PYSHMEM_UNROLL
#endif

namespace pyshmem::core {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

PYSHMEM_FN constexpr bool likely(bool condition) { return __builtin_expect(condition, true); }

template <class T>
PYSHMEM_FN constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

// Who must be able to observe the stores before a fence. A NIC's register may be write-combining memory.
enum class Reach : u32 { Gpu, System, Nic };

#ifdef __CUDACC__

constexpr bool kInKernel = true;

#define PYSHMEM_ACCESSORS(T, type, reg)                                                        \
  PYSHMEM_FN T load(const T* p) {                                                              \
    T v;                                                                                       \
    asm volatile("ld.relaxed.sys.global." type " %0, [%1];" : "=" reg(v) : "l"(p) : "memory"); \
    return v;                                                                                  \
  }                                                                                            \
  PYSHMEM_FN T load_acquire(const T* p) {                                                      \
    T v;                                                                                       \
    asm volatile("ld.acquire.sys.global." type " %0, [%1];" : "=" reg(v) : "l"(p) : "memory"); \
    return v;                                                                                  \
  }                                                                                            \
  PYSHMEM_FN void store(T* p, T v) {                                                           \
    asm volatile("st.relaxed.sys.global." type " [%0], %1;" : : "l"(p), reg(v) : "memory");    \
  }                                                                                            \
  PYSHMEM_FN void store_release(T* p, T v) {                                                   \
    asm volatile("st.release.gpu.global." type " [%0], %1;" : : "l"(p), reg(v) : "memory");    \
  }
PYSHMEM_ACCESSORS(u32, "u32", "r")
PYSHMEM_ACCESSORS(u64, "u64", "l")
#undef PYSHMEM_ACCESSORS

// A load that may be served from this SM's cache: current as of its last acquire, and nearly free.
PYSHMEM_FN u32 load_cached(const u32* p) {
  u32 v;
  asm volatile("ld.relaxed.cta.global.u32 %0, [%1];" : "=r"(v) : "l"(p));
  return v;
}

// Spares an access the test for shared and local memory.
template <class T>
PYSHMEM_FN T* global(T* p) {
  return static_cast<T*>(__cvta_global_to_generic(__cvta_generic_to_global(p)));
}

PYSHMEM_FN u64 fetch_add(u64* p, u64 v) { return atomicAdd(global(p), v); }
PYSHMEM_FN void tally(u64* p, u64 v) { atomicAdd(global(p), v); }
PYSHMEM_FN void raise_to(u64* p, u64 v) { atomicMax(global(p), v); }

PYSHMEM_FN u32 fetch_add_acquire(u32* p, u32 v) {
  asm volatile("atom.acquire.gpu.global.add.u32 %0, [%1], %0;" : "+r"(v) : "l"(p) : "memory");
  return v;
}

PYSHMEM_FN u32 fetch_add_acq_rel(u32* p, u32 v) {
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %0;" : "+r"(v) : "l"(p) : "memory");
  return v;
}

PYSHMEM_FN bool try_lock(u32* p) {
  u32 was;
  asm volatile("atom.acquire.gpu.global.exch.b32 %0, [%1], 1;" : "=r"(was) : "l"(p) : "memory");
  return was == 0;
}

// Raises a count from 0 to 1, or leaves it. It acquires only by way of a later fence.
PYSHMEM_FN bool claim(u32* p) { return !atomicCAS(global(p), 0, 1); }

PYSHMEM_FN void fence(Reach reach) {
  if (reach == Reach::Gpu) {
    __threadfence();
  } else {
    __threadfence_system();
  }
}

PYSHMEM_FN u64 clock_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  return now;
}

// Gives way to other work during a wait that has proved long.
PYSHMEM_FN void give_way(u32 ns = 200) { __nanosleep(ns); }

PYSHMEM_FN u32 big_endian(u32 v) { return __byte_perm(v, 0, 0x0123); }

template <class To, class From>
PYSHMEM_FN To bit_cast(const From& from) {
  To to{};
  memcpy(&to, &from, smaller(sizeof to, sizeof from));
  return to;
}

// Copies up to Most bytes into words. Every index is a constant, so the words stay in registers.
template <u32 Most>
PYSHMEM_FN void pack_bytes(u32* words, const void* data, u32 bytes) {
  PYSHMEM_UNROLL
  for (u32 i = 0; i < Most; ++i) {
    if (i % 4 == 0) words[i / 4] = 0;
    if (i < bytes) words[i / 4] |= u32{static_cast<const u8*>(data)[i]} << 8 * (i % 4);
  }
}

PYSHMEM_FN u32 lane_id() {
  u32 lane;
  asm("mov.u32 %0, %laneid;" : "=r"(lane));
  return lane;
}

// The lanes of a warp that have arrived together with the same errand.
class Lanes {
 public:
  PYSHMEM_FN explicit Lanes(u64 errand, u32 most = 32) : mask_(__match_any_sync(__activemask(), errand)) {
    if (size() > most) mask_ = __match_any_sync(mask_, rank() / most);
  }
  PYSHMEM_FN u32 size() const { return __popc(mask_); }
  PYSHMEM_FN u32 rank() const { return __popc(mask_ & ((1u << lane_id()) - 1)); }
  PYSHMEM_FN bool last() const { return mask_ >> lane_id() == 1; }
  PYSHMEM_FN void sync() const { __syncwarp(mask_); }
  // Votes and shuffles order no memory by themselves, so each follows a sync.
  PYSHMEM_FN bool all(bool value) const { return sync(), __all_sync(mask_, value); }
  template <class T>
  PYSHMEM_FN T from_last(T value) const {
    return sync(), __shfl_sync(mask_, value, 31 - __clz(mask_));
  }
  template <class F>
  PYSHMEM_FN u32 by_last(F f) const {
    return from_last(last() ? f() : 0u);
  }

 private:
  u32 mask_;
};

#else

constexpr bool kInKernel = false;

template <class T>
T load(const T* p) {
  return __atomic_load_n(p, __ATOMIC_ACQUIRE);
}
template <class T>
T load_acquire(const T* p) {
  return load(p);
}
inline u32 load_cached(const u32* p) { return load(p); }

template <class T>
void store(T* p, T v) {
  __atomic_store_n(p, v, __ATOMIC_RELEASE);
}
template <class T>
void store_release(T* p, T v) {
  store(p, v);
}

inline u64 fetch_add(u64* p, u64 v) { return __atomic_fetch_add(p, v, __ATOMIC_RELAXED); }
inline void tally(u64* p, u64 v) { fetch_add(p, v); }
inline void raise_to(u64* p, u64 v) {
  u64 seen = load(p);
  while (seen < v && !__atomic_compare_exchange_n(p, &seen, v, true, __ATOMIC_RELEASE, __ATOMIC_ACQUIRE)) {
  }
}
inline u32 fetch_add_acq_rel(u32* p, u32 v) { return __atomic_fetch_add(p, v, __ATOMIC_SEQ_CST); }
inline u32 fetch_add_acquire(u32* p, u32 v) { return fetch_add_acq_rel(p, v); }
inline bool try_lock(u32* p) { return !load(p) && !__atomic_exchange_n(p, 1, __ATOMIC_ACQUIRE); }
inline bool claim(u32* p) { return __sync_bool_compare_and_swap(p, 0, 1); }
inline void fence(Reach reach) {
  if (likely(reach != Reach::Nic)) return;
#if defined(__x86_64__)
  asm volatile("sfence" : : : "memory");
#elif defined(__aarch64__)
  asm volatile("dsb sy" : : : "memory");
#else
  __sync_synchronize();
#endif
}

inline u64 clock_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000ull + now.tv_nsec;
}

inline void give_way(u32 = 0) { sched_yield(); }

inline u32 big_endian(u32 v) { return __builtin_bswap32(v); }

template <class To, class From>
To bit_cast(const From& from) {
  To to{};
  __builtin_memcpy(static_cast<void*>(&to), &from, smaller(sizeof to, sizeof from));
  return to;
}

template <u32 Most>
void pack_bytes(u32* words, const void* data, u32 bytes) {
  __builtin_memcpy(words, data, smaller(bytes, Most));
}

// A host thread is a warp of one.
struct Lanes {
  explicit Lanes(u64, u32 = 1) {}
  u32 size() const { return 1; }
  u32 rank() const { return 0; }
  bool last() const { return true; }
  void sync() const {}
  bool all(bool value) const { return value; }
  template <class T>
  T from_last(T value) const {
    return value;
  }
  template <class F>
  u32 by_last(F f) const {
    return f();
  }
};

#endif

PYSHMEM_FN void unlock(u32* p) { store_release(p, 0u); }

}  // namespace pyshmem::core
