// Collectives whose data crosses between hosts once for each host, and not once for each PE.
//
// The members of a host share out the data by loads and stores. Each then deals with its rail: the members
// that have the same place on the other hosts. So all of a host's NICs are at work, each on a share.
#include "shmem/collectives/folds.cuh"

using namespace pyshmem;
using namespace pyshmem::core;

namespace {

class Hierarchical {
 public:
  PYSHMEM_FN Hierarchical(const DeviceHandle& handle, const CollectiveLaunch& args)
      : args_(args),
        host_(handle, args.hierarchy.host, blockIdx.x, args.fingerprint),
        rail_(handle, args.hierarchy.rail, blockIdx.x, args.fingerprint),
        step_(args.step),
        per_host_(host_.members.size),
        hosts_(rail_.members.size) {}

  PYSHMEM_FN void run() {
    const u64 tile = u64{step_} * slices_per_tile(args_.kind, args_.hierarchy);
    bool ok = true;
    for (at_ = blockIdx.x * tile; ok && at_ < args_.operands.bytes; at_ += gridDim.x * tile) {
      if (args_.kind == Collective::Broadcast) {
        ok = broadcast();
        continue;
      }
      if (is_reduction(args_.kind)) {
        ok = reduce_scatter();
      } else {
        const u32 bytes = length(rank());
        copy_out(hosts_, bytes, [&](int host) { return Piece{rail_.outgoing(host), source() + at_, bytes}; });
      }
      if (ok && args_.kind != Collective::ReduceScatter) ok = all_gather();
    }
  }

 private:
  PYSHMEM_FN int rank() const { return args_.team.members.rank; }
  PYSHMEM_FN int size() const { return args_.team.members.size; }
  PYSHMEM_FN const char* source() const { return args_.operands.source; }
  PYSHMEM_FN char* target() const { return args_.operands.target; }

  // A rank's part of this round: a slice of the tile or, if the operand has a block for each rank, some of
  // that.
  PYSHMEM_FN bool is_sliced() const {
    return args_.kind == Collective::Reduce || args_.kind == Collective::Broadcast;
  }
  PYSHMEM_FN u64 start(int owner) const { return at_ + owner * (is_sliced() ? step_ : args_.operands.bytes); }
  PYSHMEM_FN u32 length(int owner) const {
    return in_round(args_.operands.bytes, is_sliced() ? start(owner) : at_, step_);
  }

  // Where the subtree ends that a host folds from rank `first` on. Integers give the same result in any
  // order.
  PYSHMEM_FN int end_of_subtree(int first) const {
    const int limit = (first / per_host_ + 1) * per_host_;
    return is_integer(args_.data_type) ? limit : subtree_end(first, limit, size());
  }

  // Leaves this rank's part of the result in its target, or for a reduce, in the rail's outgoing slots.
  PYSHMEM_FN bool reduce_scatter() {
    copy_out(size(), step_, [&](int owner) {
      return Piece{host_.outgoing(owner % per_host_) + owner / per_host_ * step_, source() + start(owner),
                   length(owner)};
    });
    if (!host_.exchange(0)) return false;

    const AnyReduction reduction(args_);
    const u32 pitch = step_ * widening(args_.data_type);
    const int base = rail_.members.rank * per_host_;
    u32 filled = 0;
    for (int first = base, end; first < base + per_host_; first = end, filled += pitch) {
      end = end_of_subtree(first);
      fill_table(larger(end - first, hosts_), [&](int i) {
        fold_table[i] = row_for(i, host_.incoming(first - base + i), Reuse::Soon,
                                i < hosts_ ? rail_.outgoing(i) + filled : nullptr, Reuse::Soon);
      });
      fold_many(reduction, {end - first, 0, hosts_, hosts_ * step_ / kPackBytes}, Form::ToPartials);
    }
    if (!rail_.exchange(filled)) return false;

    fill_table(hosts_, [&](int host) { list_partials(host, pitch); });
    const int here = rail_.members.rank, inputs = is_integer(args_.data_type) ? hosts_ : size();
    const bool to_all = args_.kind == Collective::Reduce;
    const u32 bytes = length(rank());
    fold_many(reduction, {inputs, to_all ? 0 : here, to_all ? hosts_ : here + 1, packs_in(bytes)},
              Form::FromPartials);
    if (to_all) return true;
    __syncthreads();
    copy_in(1, bytes, [&](int) { return Piece{target() + at_, rail_.outgoing(here), bytes}; });
    return true;
  }

  // Enters a host's partial results in the table, and its outgoing slot. For integers, the hosts stand in for
  // ranks.
  PYSHMEM_FN void list_partials(int host, u32 pitch) const {
    fold_table[host].output = reinterpret_cast<Pack*>(rail_.outgoing(host));
    const char* partial = rail_.incoming(host);
    for (int first = host * per_host_, end; first < (host + 1) * per_host_; first = end, partial += pitch) {
      end = end_of_subtree(first);
      const bool by_host = is_integer(args_.data_type);
      FoldRow& row = fold_table[by_host ? host : first];
      row.input = reinterpret_cast<const Pack*>(partial);
      row.end = by_host ? host + 1 : end;
    }
  }

  // Each rank's part is in its rail's outgoing slots.
  PYSHMEM_FN bool all_gather() {
    if (!rail_.exchange(length(rank()))) return false;
    copy_pieces(size(), step_, Reuse::Soon, Reuse::Soon, [&](int i) {
      const int host = i / per_host_;
      return Piece{host_.outgoing(i % per_host_) + host * step_, rail_.incoming(host),
                   length(host * per_host_ + host_.members.rank)};
    });
    if (!host_.exchange(0)) return false;
    copy_in(size(), step_, [&](int owner) {
      return Piece{target() + start(owner), host_.incoming(owner % per_host_) + owner / per_host_ * step_,
                   length(owner)};
    });
    return true;
  }

  // A tile has a slice for each rail. Every member takes part in every exchange, so that none writes its
  // target before it has heard, at first or second hand, from all.
  PYSHMEM_FN bool broadcast() {
    const int root_host = args_.root / per_host_;
    const u32 bytes = length(host_.members.rank), forwarded = rail_.members.rank == root_host ? bytes : 0;
    copy_out(per_host_, rank() == args_.root ? step_ : 0,
             [&](int rail) { return Piece{host_.outgoing(rail), source() + start(rail), length(rail)}; });
    if (!host_.exchange(0)) return false;
    copy_pieces(hosts_, forwarded, Reuse::Soon, Reuse::Soon, [&](int host) {
      return Piece{rail_.outgoing(host), host_.incoming(args_.root % per_host_), bytes};
    });
    if (!rail_.exchange(forwarded)) return false;
    copy_pieces(per_host_, bytes, Reuse::Soon, Reuse::Soon,
                [&](int member) { return Piece{host_.outgoing(member), rail_.incoming(root_host), bytes}; });
    if (!host_.exchange(0)) return false;
    copy_in(per_host_, step_,
            [&](int rail) { return Piece{target() + start(rail), host_.incoming(rail), length(rail)}; });
    return true;
  }

  const CollectiveLaunch& args_;
  Channel host_, rail_;
  const u32 step_;
  const int per_host_, hosts_;
  u64 at_;  // where this round's tile starts
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kCollectiveThreads, 1)
    collective_hierarchical(DeviceHandle handle, const __grid_constant__ CollectiveLaunch args) {
  // A member that is in another call waits on the whole team's first channel, and would notice nothing else.
  if (blockIdx.x == 0 && !Channel(handle, args.team, 0, args.fingerprint).exchange(0)) return;
  Hierarchical(handle, args).run();
}
