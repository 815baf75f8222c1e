// A reduction by one block of a user's kernel.
#pragma once

#include <pyshmem/detail/collectives/reduction.h>
#include <pyshmem/detail/collectives/block_channel.cuh>

namespace pyshmem::core {

// Describes a fold of `bytes` from each of `inputs` addresses into each of `outputs` addresses. The inputs
// are 16-byte aligned; the outputs are if `aligned`.
struct FoldArgs {
  Reduce op;
  MemberPointers in, out;
  int inputs, outputs;
  u64 bytes;
  bool aligned;
};

// Folds as many whole packs as there are from `begin` on, and returns where they end.
template <class T, class Pack>
PYSHMEM_FN u64 fold_packs(const FoldArgs& args, u64 begin) {
  using Wide = typename Arithmetic<T>::Wide;
  constexpr int kCount = sizeof(Pack) / sizeof(T);
  const u64 end = begin + (args.bytes - begin) / sizeof(Pack) * sizeof(Pack);
  PYSHMEM_NO_UNROLL
  for (u64 at = begin + Block::rank() * sizeof(Pack); at < end; at += Block::size() * sizeof(Pack)) {
    Wide stack[kMaxTreeDepth][kCount], top[kCount];
    T values[kCount];
    Pack pack;
    PYSHMEM_NO_UNROLL
    for (int input = 0, depth = 0; input < args.inputs; ++input) {
      pack = __ldcg(reinterpret_cast<const Pack*>(args.in[input] + at));
      memcpy(values, &pack, sizeof pack);
      PYSHMEM_UNROLL
      for (int i = 0; i < kCount; ++i) top[i] = Arithmetic<T>::widen(values[i]);
      PYSHMEM_NO_UNROLL
      for (int merges = merges_after(input, input + 1, args.inputs); merges; --merges) {
        --depth;
        PYSHMEM_UNROLL
        for (int i = 0; i < kCount; ++i) top[i] = combine(args.op, stack[depth][i], top[i]);
      }
      PYSHMEM_UNROLL
      for (int i = 0; i < kCount; ++i) stack[depth][i] = top[i];
      ++depth;
    }
    if (exists<T>(Reduce::Avg) && args.op == Reduce::Avg) {
      PYSHMEM_NO_UNROLL
      for (Wide& sum : stack[0]) sum = mean(sum, args.inputs);
    }
    PYSHMEM_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = Arithmetic<T>::narrow(stack[0][i]);
    memcpy(&pack, values, sizeof pack);
    PYSHMEM_NO_UNROLL
    for (int output = 0; output < args.outputs; ++output)
      __stcg(reinterpret_cast<Pack*>(args.out[output] + at), pack);
  }
  return end;
}

template <class T>
PYSHMEM_COLD void fold(const FoldArgs& args) {
  may_change_stack();
  const u64 done = args.aligned ? fold_packs<T, Unit<smaller<u64>(4 * sizeof(T), 16)>>(args, 0) : 0;
  fold_packs<T, Unit<sizeof(T)>>(args, done);
}

template <class T>
class BlockReduction {
 public:
  PYSHMEM_FN BlockReduction(BlockChannel& channel, const Operands& operands, Reduce op)
      : channel_(channel), operands_(operands), op_(op) {}

  PYSHMEM_FN bool run() const {
    bool ok = true;
    if (operands_.bytes <= 2 * sizeof(u64)) {
      ok = in_flag_packets();
    } else if (channel_.direct ? operands_.bytes <= channel_.slot_bytes
                               : operands_.bytes * larger(size() - 2, 0) <= kMinSavedBytes) {
      ok = in_rounds();
    } else if (channel_.direct && channel_.all_accessible(operands_, true, ok)) {
      in_place();
      ok = channel_.exchange(0);
    } else if (ok) {
      ok = in_two_phases();
    }
    __syncthreads();
    return ok;
  }

 private:
  PYSHMEM_FN int rank() const { return channel_.members.rank; }
  PYSHMEM_FN int size() const { return channel_.members.size; }

  PYSHMEM_FN void fold_here(MemberPointers in, char* target, u64 bytes) const {
    fold<T>({op_, in, {target, 0, nullptr}, size(), 1, bytes, reinterpret_cast<u64>(target) % 16 == 0});
  }

  // The data travels with the flag.
  PYSHMEM_FN bool in_flag_packets() const {
    u32 words[4];
    pack_bytes<sizeof words>(words, operands_.source, operands_.bytes);
    if (!channel_.exchange(0, u64{words[1]} << 32 | words[0], u64{words[3]} << 32 | words[2])) return false;
    char* packets = const_cast<char*>(reinterpret_cast<const char*>(channel_.packets()));
    fold_here({packets, sizeof(FlagPacket), nullptr}, operands_.target, operands_.bytes);
    return true;
  }

  // Each PE folds its slice straight from all the sources, into all the targets.
  PYSHMEM_FN void in_place() const {
    const Share slice(operands_.bytes, rank(), size());
    fold<T>({op_, channel_.peer_operands(channel_.packets()->first) + slice.begin,
             channel_.peer_operands(channel_.packets()->second) + slice.begin, size(), size(), slice.bytes,
             true});
  }

  // Every PE gets every source, and folds them itself.
  PYSHMEM_FN bool in_rounds() const {
    u64 done = 0, bytes = 0;
    int to = 0;
    keep_on_stack(done, bytes, to);
    do {
      bytes = in_round(operands_.bytes, done, channel_.slot_bytes);
      PYSHMEM_NO_UNROLL
      for (to = 0; to < size(); ++to) block_copy(channel_.outgoing(to), operands_.source + done, bytes);
      if (!channel_.exchange(bytes)) return false;
      fold_here(channel_.all_incoming(), operands_.target + done, bytes);
      done += bytes;
    } while (done < operands_.bytes);
    return true;
  }

  // A reduce-scatter, then an all-gather, of as much at a time as the slots hold.
  PYSHMEM_FN bool in_two_phases() const {
    u64 done = 0, each = 0;  // The latter is the length of a slice.
    int member = 0;
    keep_on_stack(done, each, member);
    const auto at = [&](int whose) { return done + whose * each; };
    const auto slice = [&](int whose) { return in_round(operands_.bytes, at(whose), each); };
    PYSHMEM_NO_UNROLL
    for (; done < operands_.bytes; done += size() * each) {
      each = Share::length(in_round(operands_.bytes, done, size() * channel_.slot_bytes), size());
      PYSHMEM_NO_UNROLL
      for (member = 0; member < size(); ++member)
        block_copy(channel_.outgoing(member), operands_.source + at(member), slice(member));
      if (!channel_.exchange(slice(0))) return false;

      fold_here(channel_.all_incoming(), channel_.outgoing(rank()), slice(rank()));
      __syncthreads();
      PYSHMEM_NO_UNROLL
      for (member = 0; member < size(); ++member)
        block_copy(channel_.outgoing(member), channel_.outgoing(rank()), slice(rank()));
      if (!channel_.exchange(slice(rank()))) return false;
      PYSHMEM_NO_UNROLL
      for (member = 0; member < size(); ++member)
        block_copy(operands_.target + at(member), channel_.incoming(member), slice(member));
    }
    return true;
  }

  BlockChannel& channel_;
  const Operands& operands_;
  const Reduce op_;
};

}  // namespace pyshmem::core
