#include "scatter.h"

#include <algorithm>

#include "csrc/memory/host_access.h"

namespace pyshmem::core {
namespace {

// A locked instruction lets no later load start, so only a prefetch can overlap its miss with others.
constexpr size_t kPrefetchDistance = 24;

template <bool Writes, class F>
void each_run(std::span<char* const> addresses, F f) {
  const auto prefetch = [](const char* at) { Writes ? prefetch_for_store(at) : __builtin_prefetch(at); };
  const size_t count = addresses.size();
  for (size_t i = 0; i < std::min(count, kPrefetchDistance); ++i) prefetch(addresses[i]);
  for (size_t i = 0; i < count; ++i) {
    if (i + kPrefetchDistance < count) prefetch(addresses[i + kPrefetchDistance]);
    f(i, addresses[i]);
  }
}

// `Run` is 0 if it is known only at run time.
template <u64 Run>
[[gnu::flatten]] void copy_runs(bool puts, const Scatter scatter) {
  const u64 run = Run ? Run : scatter.run;
  if (!puts) {
    return each_run<false>(scatter.addresses,
                           [&](size_t i, char* at) { copy_bytes(scatter.results + i * run, at, run); });
  }
  each_run<true>(scatter.addresses, [&](size_t i, char* at) {
    copy_bytes(at, scatter.values.data + i * scatter.values.pitch, run);
  });
}

template <Atomic Op, class T, bool Fetches>
[[gnu::flatten]] void update_runs(const Scatter scatter) {
  using Bits = BitsOf<T>;
  const auto bits_at = [](Column column, size_t i, u64 byte) {
    Bits bits;
    std::memcpy(&bits, column.data + i * column.pitch + byte, sizeof bits);
    return bits;
  };
  each_run<true>(scatter.addresses, [&](size_t i, char* at) {
    for (u64 byte = 0; byte < scatter.run; byte += sizeof(Bits)) {
      const AtomicCall call{Op, word_of<T>(), bits_at(scatter.values, i, byte),
                            Op == Atomic::CompareSwap ? bits_at(scatter.conds, i, byte) : 0};
      const Bits old = processor_atomic(reinterpret_cast<Bits*>(at + byte), call);
      if (Fetches) std::memcpy(scatter.results + i * scatter.run + byte, &old, sizeof old);
    }
  });
}

}  // namespace

void access_runs(Access access, const Scatter& scatter) {
  if (!access.is_atomic()) {
    const auto copy = scatter.run == 4 ? copy_runs<4> : scatter.run == 8 ? copy_runs<8> : copy_runs<0>;
    return copy(access.kind == Access::Kind::Put, scatter);
  }
  with_atomic(access, [&]<class T>(auto op, T) {
    access.fetches() ? update_runs<op, T, true>(scatter) : update_runs<op, T, false>(scatter);
  });
}

}  // namespace pyshmem::core
