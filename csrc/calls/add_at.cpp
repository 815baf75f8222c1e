#include "add_at.h"

#include <algorithm>
#include <vector>

#include "swap_loops.h"

namespace pyshmem::core {
namespace {

// Bins beyond this would miss the cache as often as the atomics that they save.
constexpr u64 kMostBins = 1 << 20;

inline void check_item(const Additions& job, u64 i) {
  if (job.index(i) >= job.length) {
    refuse(ErrorKind::Index, "index ", job.indices[i], " is out of range for a target of ", job.length,
           " elements");
  }
  if (!job.valid_member(i))
    refuse(ErrorKind::Value, "PE ", job.member(i), " is out of range: there are ", job.members.size, " PEs");
}

// Calls `add` with an index, a member and a value. By value, so that the compiler knows that the sums do not
// change `job`.
template <class T, class Add>
void each_addition(const Additions job, Add add) {
  if (job.bins() > std::min(4 * job.count, kMostBins)) {
    for (u64 i = 0; i < job.count; ++i) check_item(job, i);
    for (u64 i = 0; i < job.count; ++i) {
      check_item(job, i);  // again, as another thread may have changed it
      add(job.index(i), job.member(i), job.value<T>(i));
    }
    return;
  }
  std::vector<T> sums(job.bins());
  for (u64 i = 0; i < job.count; ++i) {
    check_item(job, i);
    sums[job.bin(i)] += job.value<T>(i);
  }
  for (u64 bin = 0; bin < sums.size(); ++bin) {
    if (sums[bin] != 0) add(bin % job.length, job.member_of_bin(bin), sums[bin]);
  }
}

// A NIC cannot add floats, so each member's additions are gathered, and their loops run together.
template <class T>
void add_by_swaps(Call& call, HostPath& path, const Additions& job, u64* sent) {
  std::vector<std::vector<SwapLoop>> batches(job.members.size);
  const auto send = [&](int member) {
    std::vector<SwapLoop>& batch = batches[member];
    std::ranges::stable_sort(batch, {}, &SwapLoop::word);
    size_t words = 0;
    for (const SwapLoop& loop : batch) {
      if (words && batch[words - 1].word == loop.word) {
        u64& sum = batch[words - 1].value;
        sum = bit_cast<u64>(T(bit_cast<T>(sum) + bit_cast<T>(loop.value)));
      } else {
        batch[words++] = loop;
      }
    }
    if (words)
      run_swap_loops(call, path.queue(call, job.members.pe(member)), path.heap(), Atomic::Add, job.word,
                     {batch.data(), words});
    batch.clear();
  };
  each_addition<T>(job, [&](u64 index, int member, T value) {
    ++sent[member];
    batches[member].push_back({job.address(index), bit_cast<u64>(value)});
    if (batches[member].size() == kMostSwapLoops) send(member);
  });
  for (int member = 0; member < job.members.size; ++member) send(member);
}

template <class T>
void add_all(Call& call, HostPath& path, const Additions& given, u64* sent) {
  if constexpr (std::is_floating_point_v<T>) {
    if (path.by_nic()) return add_by_swaps<T>(call, path, given, sent);
  }
  const Additions job = given;
  each_addition<T>(job, [&](u64 index, int member, T value) {
    ++sent[member];
    path.atomic(call, job.address(index), {Atomic::Add, job.word, bit_cast<u64>(value), 0},
                job.members.pe(member), false);
  });
}

}  // namespace

std::vector<u64> add_at(Call& call, HostPath& path, const Additions& additions) {
  call.block();
  // Signed integers add as unsigned ones do.
  const bool real = is_float(additions.word);
  const auto run = width_of(additions.word) == 4 ? real ? add_all<float> : add_all<u32>
                   : real                        ? add_all<double>
                                                 : add_all<u64>;
  std::vector<u64> sent(additions.members.size);
  run(call, path, additions, sent.data());
  return sent;
}

}  // namespace pyshmem::core
