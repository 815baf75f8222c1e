// Small collectives among a few members that stores reach, in one trip and with no fence.
//
// Every 8 bytes that travel are 4 of data and the call's tag. A store of that size is never torn, so a
// receiver that sees the tag has the data, and knows that the sender is in the same call. It then clears the
// tag for the call after next. The flags travel too, but only to explain data that does not come.
#include "shmem/collectives/arithmetic.cuh"

using namespace pyshmem;
using namespace pyshmem::core;

namespace {

// After this many polls a member is late, and only a thread for each member goes on waiting.
constexpr int kEagerPolls = 32;

PYSHMEM_COLD Pack load_bytes(const char* from, u32 bytes) {
  u32 words[4];
  pack_bytes<kPackBytes>(words, from, bytes);
  return bit_cast<Pack>(words);
}

PYSHMEM_COLD void store_bytes(char* to, Pack pack, u32 bytes) {
  const auto halves = bit_cast<ulonglong2>(pack);
  PYSHMEM_NO_UNROLL
  for (u32 i = 0; i < bytes; ++i) to[i] = char((i < 8 ? halves.x : halves.y) >> i % 8 * 8);
}

// A scalar, such as a loss or a norm, is among the commonest operands, so whole words are inline too.
PYSHMEM_FN Pack load_operand(const char* from, u32 bytes) {
  if (bytes == kPackBytes && !misalignment(from)) return __ldcg(reinterpret_cast<const Pack*>(from));
  if ((misalignment(from) | bytes) % 4) return load_bytes(from, bytes);
  const auto word = [&](u32 at) { return at < bytes ? __ldcg(reinterpret_cast<const u32*>(from + at)) : 0; };
  return {word(0), word(4), word(8), word(12)};
}

PYSHMEM_FN void store_operand(char* to, Pack pack, u32 bytes) {
  if (bytes == kPackBytes && !misalignment(to)) return __stcg(reinterpret_cast<Pack*>(to), pack);
  if ((misalignment(to) | bytes) % 4) return store_bytes(to, pack, bytes);
  const auto word = [&](u32 at, u32 value) {
    if (at < bytes) __stcg(reinterpret_cast<u32*>(to + at), value);
  };
  word(0, pack.x), word(4, pack.y), word(8, pack.z), word(12, pack.w);
}

// A thread's place in a tagged slot. Its halves lie a block's width apart, so that a warp's accesses
// coalesce.
class TaggedPack {
 public:
  PYSHMEM_FN explicit TaggedPack(char* slot) : halves_(reinterpret_cast<Pack*>(slot) + threadIdx.x) {}

  PYSHMEM_FN void store(Pack pack, u32 tag) const {
    store_half(halves_, {pack.x, tag, pack.y, tag});
    store_half(halves_ + blockDim.x, {pack.z, tag, pack.w, tag});
  }

  PYSHMEM_FN WidePack load() const { return {load_half(halves_), load_half(halves_ + blockDim.x)}; }

  PYSHMEM_FN static bool has_tag(WidePack seen, u32 tag) {
    return (seen.low.y == tag) & (seen.low.w == tag) & (seen.high.y == tag) & (seen.high.w == tag);
  }
  PYSHMEM_FN static Pack data_of(WidePack seen) { return {seen.low.x, seen.low.z, seen.high.x, seen.high.z}; }

 private:
  PYSHMEM_FN static void store_half(Pack* to, Pack half) {
    const auto words = bit_cast<ulonglong2>(half);
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};"
                 :
                 : "l"(to), "l"(words.x), "l"(words.y)
                 : "memory");
  }

  PYSHMEM_FN static Pack load_half(const Pack* from) {
    ulonglong2 words;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(words.x), "=l"(words.y)
                 : "l"(from)
                 : "memory");
    return bit_cast<Pack>(words);
  }

  Pack* const halves_;
};

// For up to `Width` members. Their packs stay in registers.
template <int Width>
PYSHMEM_FN void run(const DeviceHandle& handle, const CollectiveLaunch& args) {
  Channel channel(handle, args.team, blockIdx.x, args.fingerprint);
  const CollectiveShape shape = shape_of(args.kind);
  const int rank = channel.members.rank, size = channel.members.size;
  const u32 total = args.operands.bytes, tag = args.fingerprint | 1;
  const u32 at = (blockIdx.x * blockDim.x + threadIdx.x) * kPackBytes,
            bytes = in_round(total, at, kPackBytes);
  const auto sends = [&](int member) { return bytes && (!shape.rooted || member == args.root); };
  const auto for_members = [&](auto f) {
    PYSHMEM_UNROLL
    for (int member = 0; member < Width; ++member) {
      if (member < size) f(member);
    }
  };
  const auto for_other_senders = [&](auto f) {
    for_members([&](int member) {
      if (member != rank && sends(member)) f(member);
    });
  };

  Pack packs[Width] = {};
  if (sends(rank)) {
    for_members([&](int to) {
      packs[to] = to && !shape.block_per_receiver
                      ? packs[0]
                      : load_operand(args.operands.source + to * total + at, bytes);
    });
  }
  char* const slots = channel.tagged_slot(0);
  const auto slot = [&](int sender) { return slots + sender * args.team.tagged_slot_bytes; };
  const bool healthy = channel.announce();
  for_members([&](int to) {
    if (healthy && to != rank && sends(rank))
      TaggedPack(channel.peer_ptr(to, slot(rank))).store(packs[to], tag);
  });

  const auto poll = [&] {
    WidePack seen[Width] = {};
    bool arrived = true;
    for_other_senders([&](int from) { seen[from] = TaggedPack(slot(from)).load(); });
    for_other_senders([&](int from) {
      arrived &= TaggedPack::has_tag(seen[from], tag);
      packs[from] = TaggedPack::data_of(seen[from]);
    });
    return arrived;
  };
  bool arrived = false;
  PYSHMEM_NO_UNROLL
  for (int polls = 0; healthy && !arrived && polls < kEagerPolls; ++polls) arrived = poll();
  // A broadcast's data says nothing of the members that only receive.
  if (__syncthreads_and(arrived && !shape.rooted)) {
    channel.advance();
  } else {
    if (!channel.finish_exchange()) return;
    SpinGuard::Spin spin(channel.guard(), Awaited::Collective, handle.me, args.fingerprint);
    while (!arrived && !(arrived = poll())) {
      if (!spin.again()) return;
    }
  }
  for_other_senders([&](int from) { TaggedPack(slot(from)).store({}, 0); });

  if (!is_reduction(args.kind)) {
    for_members([&](int from) {
      if (sends(from))
        store_operand(args.operands.target + (shape.rooted ? 0 : from * total) + at, packs[from], bytes);
    });
  } else if (bytes) {
    Pack result;
    with_arithmetic(AnyReduction(args), [&](auto arithmetic) {
      result = fold_packs(arithmetic, packs, contributors(args.kind, rank, size));
    });
    store_operand(args.operands.target + at, result, bytes);
  }
}

}  // namespace

// A small call's time is that of its instructions, so each width has a kernel with nothing else in it.
#define PYSHMEM_TAGGED_KERNEL(width)                                                                  \
  extern "C" __global__ void __launch_bounds__(kCollectiveThreads, 1)                                 \
      collective_tagged_##width(DeviceHandle handle, const __grid_constant__ CollectiveLaunch args) { \
    __builtin_assume(args.team.direct);                                                               \
    run<width>(handle, args);                                                                         \
  }
PYSHMEM_TAGGED_KERNEL(2)
PYSHMEM_TAGGED_KERNEL(4)
PYSHMEM_TAGGED_KERNEL(8)
static_assert(kMaxTaggedMembers == 8);
