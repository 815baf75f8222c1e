// Loads, stores and processor atomics on host memory that other PEs are watching.
#pragma once

#include <pyshmem/detail/platform/word.h>

#include <atomic>
#include <cstring>

namespace pyshmem::core {

#ifdef __SANITIZE_THREAD__  // ThreadSanitizer cannot follow fences, and the accesses that it sees are ordered
                            // without.
inline void release_fence() {}
inline void full_fence() {}
#else
inline void release_fence() { std::atomic_thread_fence(std::memory_order_release); }
inline void full_fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
#endif

inline void prefetch_for_store(const char* address) {
#ifdef __x86_64__  // The builtin fetches for reading unless told of a newer processor; older ones ignore
                   // this.
  asm volatile("prefetchw %0" : : "m"(*address));
#else
  __builtin_prefetch(address, 1);
#endif
}

// glibc copies from about 2 KiB to 1 MiB by `rep movsb`. On AMD's Zen that is over ten times slower if the
// target lies 1 to 31 bytes further into its page than the source, as NumPy's arrays do beside symmetric
// ones.
constexpr u64 kMaxVectorCopyBytes = 2048, kMaxStringCopyBytes = 1 << 20;

[[gnu::noinline]] inline void copy_in_pieces(char* to, const char* from, u64 bytes) {
  for (u64 done = 0; done < bytes; done += kMaxVectorCopyBytes)
    std::memmove(to + done, from + done, smaller(bytes - done, kMaxVectorCopyBytes));
}

inline bool suffers_page_aliasing(const char* to, const char* from, u64 bytes) {
  const u64 ahead = reinterpret_cast<u64>(to) - reinterpret_cast<u64>(from);
  // A target that overlaps its source from above is copied backwards, which has no such fault.
  return bytes > kMaxVectorCopyBytes && bytes <= kMaxStringCopyBytes && ahead % 4096 - 1 < 31 &&
         ahead >= bytes;
}

// A word is stored once and whole. The C library may store it twice, and undo a waiter's reset.
inline void copy_bytes(char* to, const char* from, u64 bytes) {
  switch (bytes) {
    case 8:
      return void(std::memmove(to, from, 8));
    case 4:
      return void(std::memmove(to, from, 4));
    case 2:
      return void(std::memmove(to, from, 2));
    case 1:
      return void(*to = *from);
    default:
      if (suffers_page_aliasing(to, from, bytes)) return copy_in_pieces(to, from, bytes);
      std::memmove(to, from, bytes);
  }
}

inline u64 load_word(const char* word, u32 width) {
  return width == 4 ? load(reinterpret_cast<const u32*>(word)) : load(reinterpret_cast<const u64*>(word));
}

// Replaces a word by a function of itself, atomically, and returns the old value. Lock-free.
template <class Bits, class F>
u64 update_bits(Bits* word, F next) {
  Bits old = load(word);
  while (Bits(next(old)) != old && !std::atomic_ref(*word).compare_exchange_weak(old, Bits(next(old)))) {
  }
  return old;
}

template <class F>
u64 update_word(char* word, u32 width, F next) {
  return width == 4 ? update_bits(reinterpret_cast<u32*>(word), next)
                    : update_bits(reinterpret_cast<u64*>(word), next);
}

template <class Bits>
u64 processor_atomic(Bits* address, const AtomicCall& call) {
  if (call.is_emulated()) return update_bits(address, [&](u64 old) { return call.applied_to(old); });
  const std::atomic_ref word(*address);
  const Bits value = Bits(call.value);
  switch (call.op) {
    case Atomic::Add:
      return word.fetch_add(value);
    case Atomic::Swap:
      return word.exchange(value);
    case Atomic::And:
      return word.fetch_and(value);
    case Atomic::Or:
      return word.fetch_or(value);
    case Atomic::Xor:
      return word.fetch_xor(value);
    case Atomic::CompareSwap: {
      Bits old = Bits(call.compare);
      word.compare_exchange_strong(old, value);
      return old;
    }
    default:
      return word.load();
  }
}

inline u64 processor_atomic(char* word, const AtomicCall& call) {
  return width_of(call.word) == 4 ? processor_atomic(reinterpret_cast<u32*>(word), call)
                                  : processor_atomic(reinterpret_cast<u64*>(word), call);
}

}  // namespace pyshmem::core
