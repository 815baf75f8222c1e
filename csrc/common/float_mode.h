// Floating point as IEEE defines it, whatever the program has set. PyTorch's set_flush_denormal, or any
// library that was built with -ffast-math, makes a thread flush subnormal numbers to zero.
#pragma once

#include <pyshmem/detail/platform/platform.h>

namespace pyshmem::core {

// While one lives, this thread rounds to nearest and keeps subnormal numbers.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    if (saved_ & kOptions) set(saved_ & ~kOptions);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() {
    if (saved_ & kOptions) set(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr u32 kOptions = 0xe040;  // MXCSR's FTZ, RC and DAZ
  static u32 get() { return __builtin_ia32_stmxcsr(); }
  static void set(u32 mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
  static constexpr u32 kOptions = 0x1c00000;  // FPCR's FZ and RMode
  static u32 get() {
    u64 mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return u32(mode);
  }
  static void set(u32 mode) { asm volatile("msr fpcr, %0" : : "r"(u64{mode})); }
#else
  static constexpr u32 kOptions = 0;
  static u32 get() { return 0; }
  static void set(u32) {}
#endif

  const u32 saved_ = get();
};

}  // namespace pyshmem::core
