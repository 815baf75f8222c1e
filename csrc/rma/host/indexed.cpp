#include "indexed.h"

#include "bounce_buffer.h"
#include "csrc/engine/update.h"
#include "index_lists.h"

namespace pyshmem::core {
namespace {

using Kind = Access::Kind;

// So few runs are posted like single calls, since those need not be waited for.
constexpr u64 kFewRuns = 16;
// So many items take long enough to let other threads run meanwhile.
constexpr u64 kManyItems = 1024;

// Updates that are combined beforehand, into at most one for each word.
class CombinedUpdates {
 public:
  // Bins that stay in the cache cost little. Others must save many atomics.
  static bool pay(const IndexedCall& call) {
    constexpr u64 kCachedBytes = 512 << 10, kMaxBytes = 32 << 20;
    const u64 bins = call.owners() * call.rows, bytes = bins * call.row_bytes;
    return call.access.kind == Kind::Update && call.count > kFewRuns && bytes <= kMaxBytes &&
           bins <= (bytes <= kCachedBytes ? 2 * call.count : call.count / 4);
  }

  explicit CombinedUpdates(const IndexedCall& given) : call(given) {
    with_atomic(given.access, [&]<class T>(auto op, T) { combine<op, T>(given); });
    call.row_bytes = width_of(given.access.word);
    call.rows = given.rows * given.row_bytes / call.row_bytes;
    call.count = indices_.size();
    call.indices = {indices_.data(), Word::Int64, 0};
    if (given.ranks.data) call.ranks = {ranks_.data(), Word::Int64, 0};
    call.values = {values_.data(), 0};
  }

  IndexedCall call;

 private:
  template <Atomic Op, class T>
  [[gnu::flatten]] void combine(const IndexedCall& given) {
    using Bits = BitsOf<T>;
    const u64 width = given.row_bytes / sizeof(T), words = given.rows * width;
    const Bits identity = given.access.identity(), fill = given.values.fill;
    values_.resize(given.owners() * words * sizeof(T));
    Bits* const bins = reinterpret_cast<Bits*>(values_.data());
    std::fill_n(bins, given.owners() * words, identity);

    const Bits* const values = reinterpret_cast<const Bits*>(given.values.data);
    const u64 pitch = given.ranks.data ? words : 0;
    const auto add = [=](u64 bin, u64 i) {
      bins[bin] = Update({Op, word_of<T>(), values ? values[i] : fill, 0}).applied_to(bins[bin]);
    };
    if (width == 1) {
      each_item(given, 0, given.count, [=](u64 i, u64 row, u32 rank) { add(rank * pitch + row, i); });
    } else {
      each_item(given, 0, given.count, [=](u64 i, u64 row, u32 rank) {
        for (u64 k = 0; k < width; ++k) add(rank * pitch + row * width + k, i * width + k);
      });
    }

    const size_t changed = given.owners() * words - std::count(bins, bins + given.owners() * words, identity);
    indices_.reserve(changed), ranks_.reserve(changed);
    for (u64 owner = 0, bin = 0; owner < given.owners(); ++owner) {
      for (u64 word = 0; word < words; ++word, ++bin) {
        if (bins[bin] == identity) continue;
        bins[indices_.size()] = bins[bin];
        indices_.push_back(word), ranks_.push_back(owner);
      }
    }
  }

  std::vector<i64> indices_, ranks_;
  std::vector<char> values_;
};

void access_directly(const Heap& heap, const IndexedRuns& runs, u64* accessed) {
  const IndexedCall& call = runs.call;
  struct Owner {
    i64 shift;
    u64 counts[kCounterSets];
  };
  std::vector<Owner> by_owner(call.owners());
  for (u64 owner = 0; owner < call.owners(); ++owner)
    by_owner[owner].shift = heap.peer_offsets()[call.members.pe(call.rank_of(owner))];
  const bool copies = !call.access.is_atomic();
  char* block[Scatter::kBlock];
  for (u64 first = 0; first < runs.count; first += Scatter::kBlock) {
    const size_t count = std::min<u64>(Scatter::kBlock, runs.count - first);
    char** const addresses = block;
    runs.each(first, first + count,
              [=, owners = by_owner.data(), mask = call.ranks.data ? ~0u : 0](u64 run, char* at, u32 rank) {
                addresses[run - first] = at + owners[rank & mask].shift;
                // A copy has no work of its own to hide its miss behind, as an atomic does.
                if (copies) __builtin_prefetch(addresses[run - first]);
                ++owners[rank & mask].counts[run % kCounterSets];
              });
    access_runs(call.access,
                {{addresses, count}, runs.bytes, runs.values(first), runs.conds(first), runs.results(first)});
  }
  for (u64 owner = 0; owner < call.owners(); ++owner) {
    for (const u64 count : by_owner[owner].counts) accessed[call.rank_of(owner)] += count;
  }
}

// A NIC takes a WQE for each run, and reaches only registered memory. So short runs pass through a buffer,
// and all that fit it share one round trip.
void copy_through_buffer(WaitContext& waiter, HostPath& path, const IndexedRuns& runs, u64* accessed) {
  const IndexedCall& call = runs.call;
  const bool puts = call.access.kind == Kind::Put;
  const BounceBuffer buffer(waiter, path.transport(), waiter.health.me(), runs.count * runs.bytes);
  for (u64 first = 0, last; first < runs.count; first = last) {
    last = std::min(runs.count, first + buffer.size / runs.bytes);
    const auto post = [&](u64 run, char* at, u32 rank) {
      if (runs.superseded(run)) return;
      Transfer transfer(at, buffer.data + (run - first) * runs.bytes, runs.bytes);
      if (puts) std::memcpy(transfer.local.data, runs.values(run).data, runs.bytes);
      transfer.direction = puts ? Direction::Put : Direction::Get;
      path.transfer(waiter, transfer, call.members.pe(rank), kDefer);
      ++accessed[rank];
    };
    path.with_operands(waiter, [&] { runs.each(first, last, post); });
    path.quiet(waiter);
    if (!puts) std::memcpy(runs.results(first), buffer.data, (last - first) * runs.bytes);
  }
}

void post_runs(WaitContext& waiter, HostPath& path, IndexedRuns& runs, u64* accessed) {
  const IndexedCall& call = runs.call;
  const bool few = !call.access.fetches() && runs.count <= kFewRuns && runs.bytes <= sizeof(u64);
  // Lists may overtake each other, as may a NIC's writes.
  if (call.access.kind == Kind::Put && (runs.per_row > 1 || (path.by_nic() && runs.bytes > sizeof(u64))))
    runs.drop_duplicates();
  if (!few && runs.bytes <= ListFormat::kMaxRun) {
    if (!path.by_nic()) return send_index_lists(waiter, path, runs, accessed);
    if (!call.access.is_atomic()) return copy_through_buffer(waiter, path, runs, accessed);
  }
  path.with_operands(waiter, [&] {
    runs.each(0, runs.count, [&](u64 run, char* at, u32 rank) {
      if (runs.superseded(run)) return;
      post_run(waiter, path, runs, run, at, call.members.pe(rank), few ? kSignalIfIdle : kDefer);
      ++accessed[rank];
    });
    if (!few) path.quiet(waiter);
  });
}

std::vector<u64> access_checked(WaitContext& waiter, HostPath& path, const IndexedCall& call) {
  bool direct = true;
  for (u64 owner = 0; owner < call.owners(); ++owner) {
    const int pe = call.members.pe(call.rank_of(owner));
    direct &= call.access.is_atomic() ? path.direct_atomics(pe) : path.direct(pe);
  }
  IndexedRuns runs(call);
  std::vector<u64> accessed(call.members.size);
  direct ? access_directly(path.heap(), runs, accessed.data())
         : post_runs(waiter, path, runs, accessed.data());
  for (u64& amount : accessed) amount *= runs.bytes;
  return accessed;
}

}  // namespace

std::vector<u64> access_by_index(WaitContext& waiter, HostPath& path, const IndexedCall& call) {
  if (call.count >= kManyItems || call.count * call.row_bytes >= WaitContext::kLongCopyBytes)
    waiter.before_blocking();
  if (call.row_bytes && CombinedUpdates::pay(call))
    return access_checked(waiter, path, CombinedUpdates(call).call);
  // A get writes only its result, which nobody sees after an error.
  if (call.access.kind != Kind::Get || !call.row_bytes) each_item(call, 0, call.count, [](u64, u64, u32) {});
  return call.row_bytes ? access_checked(waiter, path, call) : std::vector<u64>();
}

}  // namespace pyshmem::core
