// Compiles arithmetic for each width of vector, with fused multiply-adds. Results then depend on the
// processor in their last bits, which is why the collectives use csrc/common/clones.h instead.
#pragma once

#include <type_traits>

namespace pyshmem::core {

// Of the widest vectors that this processor multiplies: 16, 32 or 64.
inline int vector_bytes() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return 64;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 32;
#endif
  return 16;
}

#ifdef __x86_64__
template <class Work>
[[gnu::target("avx512f,fma"), gnu::flatten]] auto with_avx512(Work work) {
  return work(std::integral_constant<int, 64>());
}

template <class Work>
[[gnu::target("avx2,fma"), gnu::flatten]] auto with_avx2(Work work) {
  return work(std::integral_constant<int, 32>());
}
#endif

// Calls `work` with `bytes` as a constant. It must be at most vector_bytes().
template <class Work>
auto with_vectors([[maybe_unused]] int bytes, Work work) {
#ifdef __x86_64__
  if (bytes == 64) return with_avx512(work);
  if (bytes == 32) return with_avx2(work);
#endif
  return work(std::integral_constant<int, 16>());
}

}  // namespace pyshmem::core
