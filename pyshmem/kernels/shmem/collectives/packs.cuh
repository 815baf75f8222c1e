// Loads and stores of 16 bytes, and copies made of them.
#pragma once

#include <pyshmem/detail/collectives/launches.h>

#include <pyshmem/detail/collectives/channel.cuh>

namespace pyshmem::core {

using Pack = uint4;
constexpr int kLoadsInFlight = 8;

// Operands pass through L2 once, while slots are used in every other round. Marking the operands as the first
// to be evicted keeps the slots in L2, so that they cost no traffic to memory.
enum class Reuse : u32 { Once, Soon };

// Accesses to L2 with one such priority. They pass by the SM's cache, which does not see other PEs' stores.
class Cached {
 public:
#if __CUDA_ARCH__ >= 800
  PYSHMEM_FN explicit Cached(Reuse reuse) {
    u64 once, soon;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(soon));
    policy_ = reuse == Reuse::Once ? once : soon;
  }
  PYSHMEM_FN Pack load(const Pack* from) const {
    Pack pack;
    asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
                 : "l"(from), "l"(policy_)
                 : "memory");
    return pack;
  }
  PYSHMEM_FN void store(Pack* to, Pack pack) const {
    asm volatile("st.global.cg.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;"
                 :
                 : "l"(to), "r"(pack.x), "r"(pack.y), "r"(pack.z), "r"(pack.w), "l"(policy_)
                 : "memory");
  }

 private:
  u64 policy_;
#else
  PYSHMEM_FN explicit Cached(Reuse) {}
  PYSHMEM_FN Pack load(const Pack* from) const { return __ldcg(from); }
  PYSHMEM_FN void store(Pack* to, Pack pack) const { __stcg(to, pack); }
#endif
};

PYSHMEM_FN u32 misalignment(const void* address) { return reinterpret_cast<u64>(address) % kPackBytes; }

// The pack that starts `skip` bytes into `low`.
PYSHMEM_FN Pack shifted(Pack low, Pack high, u32 skip) {
  u32 words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  PYSHMEM_UNROLL
  for (int i = 0; i < 6; ++i) words[i] = skip & 8 ? words[i + 2] : words[i];
  PYSHMEM_UNROLL
  for (int i = 0; i < 5; ++i) words[i] = skip & 4 ? words[i + 1] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * skip); };
  return {word(0), word(1), word(2), word(3)};
}

// What a warp copies with one trip to memory.
constexpr u32 kStripBytes = kLoadsInFlight * 32 * kPackBytes;

// Whatever the addresses, all but the ends goes in whole packs.
PYSHMEM_COLD void copy_strip(char* to, const char* from, u32 bytes, Reuse from_reuse, Reuse to_reuse) {
  const Cached source(from_reuse), target(to_reuse);
  const u32 lane = lane_id(), head = smaller(bytes, -misalignment(to) % kPackBytes);
  const u32 packs = (bytes - head) / kPackBytes, skip = misalignment(from + head);
  const u32 end_byte = lane < head ? lane : lane + packs * kPackBytes;
  const char byte = end_byte < bytes ? __ldcg(from + end_byte) : 0;
  const Pack* in = reinterpret_cast<const Pack*>(from + head - skip) + lane;
  Pack* out = reinterpret_cast<Pack*>(to + head) + lane;
  int left = packs - lane;
  if (!skip) {
    Pack held[kLoadsInFlight] = {};  // Without a value, these would hold their registers in every caller too.
    PYSHMEM_UNROLL
    for (int k = 0; k < kLoadsInFlight; ++k) {
      if (32 * k < left) held[k] = source.load(in + 32 * k);
    }
    PYSHMEM_UNROLL
    for (int k = 0; k < kLoadsInFlight; ++k) {
      if (32 * k < left) target.store(out + 32 * k, held[k]);
    }
  } else {
    constexpr int kPairs = kLoadsInFlight / 2;
    PYSHMEM_NO_UNROLL
    for (; left > 0; left -= 32 * kPairs, in += 32 * kPairs, out += 32 * kPairs) {
      Pack low[kPairs] = {}, high[kPairs] = {};
      PYSHMEM_UNROLL
      for (int k = 0; k < kPairs; ++k) {
        if (32 * k < left) low[k] = source.load(in + 32 * k), high[k] = source.load(in + 32 * k + 1);
      }
      PYSHMEM_UNROLL
      for (int k = 0; k < kPairs; ++k) {
        if (32 * k < left) target.store(out + 32 * k, shifted(low[k], high[k], skip));
      }
    }
  }
  if (end_byte < bytes) __stcg(to + end_byte, byte);
}

struct Piece {
  char* to;
  const char* from;
  u64 bytes;
};

// The block copies `piece_of(i)` for each i below `count`. Its warps take strips of all the pieces in turn,
// so many short pieces take no longer than a long one.
template <class PieceOf>
PYSHMEM_FN void copy_pieces(u32 count, u64 longest, Reuse from_reuse, Reuse to_reuse, PieceOf piece_of) {
  const u32 strips = count * u32((longest + kStripBytes - 1) / kStripBytes);
  PYSHMEM_NO_UNROLL
  for (u32 strip = threadIdx.x / 32; strip < strips; strip += kCollectiveThreads / 32) {
    const Piece piece = piece_of(strip % count);
    const u64 at = u64{strip / count} * kStripBytes;
    if (at < piece.bytes && piece.to != piece.from)
      copy_strip(piece.to + at, piece.from + at, in_round(piece.bytes, at, kStripBytes), from_reuse,
                 to_reuse);
  }
}

// From operands to slots, and back.
template <class PieceOf>
PYSHMEM_FN void copy_out(u32 count, u64 longest, PieceOf piece_of) {
  copy_pieces(count, longest, Reuse::Once, Reuse::Soon, piece_of);
}
template <class PieceOf>
PYSHMEM_FN void copy_in(u32 count, u64 longest, PieceOf piece_of) {
  copy_pieces(count, longest, Reuse::Soon, Reuse::Once, piece_of);
}

// The members in the order in which this PE addresses them, itself last, so that not all address the same
// one at once.
PYSHMEM_FN int nth_peer(const Members& members, int i) {
  const int member = members.rank + 1 + i;
  return member < members.size ? member : member - members.size;
}

}  // namespace pyshmem::core
