// collect and alltoallv, whose members learn the sizes of each other's pieces only as they run.
//
// The first round carries the sizes. A member that finds them wrong fails the job in place of joining the
// second, and no target is written before that.
#include "shmem/collectives/packs.cuh"

using namespace pyshmem;
using namespace pyshmem::core;

namespace {

constexpr u32 kMinStepBytes = 8 << 10;

// What this PE sends to a member, and receives from it, in bytes.
struct Extents {
  u64 source_start, sent, target_start, received;
};
static_assert(sizeof(Extents) <= kSharedBytesPerMember);

extern __shared__ Extents extents[];

class Uneven {
 public:
  PYSHMEM_FN Uneven(Channel& channel, const CollectiveLaunch& args)
      : channel_(channel), args_(args), counts_(args.counts), size_(channel.members.size) {}

  PYSHMEM_FN void run() const {
    for_members([&](int to) { extents[to].sent = is_collect() ? args_.operands.bytes : counts_.sent[to]; });
    if (!by_leader<Block>([&] { return lay_out_source(); })) return;
    for_members([&](int to) { store(reinterpret_cast<u64*>(channel_.outgoing(to)), extents[to].sent); });
    if (!channel_.exchange(sizeof(u64), longest())) return;

    for_members(
        [&](int from) { extents[from].received = load(reinterpret_cast<u64*>(channel_.incoming(from))); });
    for_members([&](int from) { atomicMax(&longest(), load(&channel_.packets()[from].first)); });
    if (by_leader<Block>([&] { return lay_out_target(); })) move();
  }

 private:
  template <class F>
  PYSHMEM_FN void for_members(F f) const {
    for (int member = threadIdx.x; member < size_; member += kCollectiveThreads) f(member);
  }

  PYSHMEM_FN bool is_collect() const { return args_.kind == Collective::Collect; }
  // The extents are in these units until they are laid out.
  PYSHMEM_FN u64 unit() const { return is_collect() ? 1 : counts_.row_bytes; }
  // In units: at first of this PE's pieces, and after the first round, of all members'.
  PYSHMEM_FN u64& longest() const { return extents[size_].sent; }

  PYSHMEM_FN bool lay_out_source() const {
    longest() = 0;
    for (u64 to = 0, rows = 0; to < size_; ++to) {
      Extents& piece = extents[to];
      piece.source_start = rows * unit();
      longest() = larger(longest(), piece.sent);
      if (is_collect()) continue;
      if (piece.sent > counts_.source_rows - rows) return fail(Cause::BadCounts, 0, counts_.source_rows);
      rows += piece.sent;
    }
    return true;
  }

  PYSHMEM_FN bool lay_out_target() const {
    u64 units = 0;
    for (int from = 0; from < size_; units += extents[from++].received) {
      extents[from].target_start = units * unit();
      if (!is_collect() && counts_.expected && u64(counts_.expected[from]) != extents[from].received)
        return fail(Cause::UnexpectedRows, channel_.members.pe(from), extents[from].received);
    }
    const u64 room = is_collect() ? args_.operands.capacity : counts_.target_rows;
    return units <= room || fail(Cause::Overflow, 0, units * unit());
  }

  PYSHMEM_FN bool fail(Cause cause, int pe, u64 detail) const {
    return channel_.guard()->report(cause, pe, detail), false;
  }

  PYSHMEM_FN void move() const {
    const Members& members = channel_.members;
    const u64 total = longest() * unit();
    const u32 step =
        smaller<u64>(channel_.slot_bytes, larger<u64>(Share::length(total, gridDim.x), kMinStepBytes));
    for (u64 at = u64{blockIdx.x} * step; at < total || !at; at += u64{gridDim.x} * step) {
      const auto sent = [&](int to) { return in_round(extents[to].sent * unit(), at, step); };
      const auto source = [&](int to) { return args_.operands.source + extents[to].source_start + at; };
      copy_out(size_ - 1, step, [&](int i) {
        const int to = nth_peer(members, i);
        return Piece{channel_.outgoing(to), source(to), sent(to)};
      });
      if (!channel_.exchange_pieces(sent)) return;
      copy_in(size_, step, [&](int from) {
        return Piece{args_.operands.target + extents[from].target_start + at,
                     from == members.rank ? source(from) : channel_.incoming(from),
                     in_round(extents[from].received * unit(), at, step)};
      });
      if (!at && !is_collect() && counts_.received)
        for_members([&](int from) { counts_.received[from] = extents[from].received; });
    }
  }

  Channel& channel_;
  const CollectiveLaunch& args_;
  const RowCounts& counts_;
  const int size_;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kCollectiveThreads, 1)
    collective_uneven(DeviceHandle handle, const __grid_constant__ CollectiveLaunch args) {
  Channel channel(handle, args.team, blockIdx.x, args.fingerprint);
  Uneven(channel, args).run();
}

// A thread for each word.
extern "C" __global__ void write_words(const __grid_constant__ WordsLaunch args) {
  args.target[threadIdx.x] = args.words[threadIdx.x];
}
