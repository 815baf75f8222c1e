#include "index_lists.h"

#include <numeric>

namespace pyshmem::core {
namespace {

// A round's lists stay in the second cache or so, and are long enough to hide a round trip.
constexpr u64 kRoundBytes = 1 << 20;

// A part of the table that has one key, and that a record's offset can span.
struct KeyedPart {
  char* start;
  u64 bytes;
};

std::vector<KeyedPart> parts_of(const Heap& heap, const IndexedCall& call) {
  const Strided& table = call.table;
  char *low = table.data, *high = low + (table.rank ? table.run : call.rows * call.row_bytes);
  for (u32 axis = 0; axis < table.rank; ++axis)
    (table.stride[axis] < 0 ? low : high) += i64(table.extent[axis] - 1) * table.stride[axis];
  std::vector<KeyedPart> parts;
  for (; low < high; low += parts.back().bytes)
    parts.push_back({low, std::min({u64(high - low), heap.table().local(low).bytes, u64{kMaxMessage}})});
  return parts;
}

// The lists of consecutive runs. There is one for each part of each member, and a last one, which is never
// sent, for the runs that have gone another way.
struct Round {
  u64 first = 0, count = 0;
  std::vector<u32> ends;          // of each list's kCounterSets sections, in records
  std::unique_ptr<u32[]> places;  // of each run's record
  std::unique_ptr<char[]> records, results;

  u32 begin(size_t list) const { return list ? ends[list * kCounterSets - 1] : 0; }
};

// While the engines work on one round, the next is being sorted.
class ListSender {
 public:
  ListSender(WaitContext& waiter, HostPath& path, const IndexedRuns& runs, u64* accessed)
      : waiter_(waiter),
        path_(path),
        runs_(runs),
        accessed_(accessed),
        parts_(parts_of(path.heap(), runs.call)),
        lists_(runs.call.members.size * parts_.size()),
        format_(runs.call.access, runs.bytes, 0),
        record_bytes_(format_.record_bytes()),
        result_bytes_(format_.result_bytes(record_bytes_)),
        capacity_(std::min(runs.count, kRoundBytes / (record_bytes_ + result_bytes_ + 3 * sizeof(u32)))),
        offsets_(std::make_unique_for_overwrite<u32[]>(capacity_)) {}

  void run() {
    // This thread carries out its own PE's lists, which must not overtake what was fenced before them.
    path_.quiet(waiter_, waiter_.health.me());
    Round *next = rounds_, *sent = rounds_ + 1;
    for (u64 first = 0; first < runs_.count; first += capacity_, std::swap(next, sent)) {
      sort(*next, first);
      await(*sent);
      send(*next);
      deliver(*sent);
    }
    await(*sent);
    deliver(*sent);
    if (posted_singly_) path_.quiet(waiter_);
  }

 private:
  int pe_of(size_t list) const { return runs_.call.members.pe(list / parts_.size()); }
  bool is_local(int pe) const { return path_.direct(pe) || pe == waiter_.health.me(); }

  void sort(Round& round, u64 first) {
    if (!round.places) {
      round.places = std::make_unique_for_overwrite<u32[]>(capacity_);
      round.records = std::make_unique_for_overwrite<char[]>(capacity_ * record_bytes_);
      round.results = std::make_unique_for_overwrite<char[]>(capacity_ * result_bytes_);
    }
    round.first = first, round.count = std::min(capacity_, runs_.count - first);
    round.ends.assign((lists_ + 1) * kCounterSets, 0);
    choose_lists(round);
    std::exclusive_scan(round.ends.begin(), round.ends.end(), round.ends.begin(), 0u);
    const u64 bytes = runs_.bytes;
    bytes == 4 ? write_records<4>(round) : bytes == 8 ? write_records<8>(round) : write_records<0>(round);
  }

  // Leaves each run's section in its place, and each section's length in its end.
  void choose_lists(Round& round) {
    u32 *const sections = round.places.get(), *const offsets = offsets_.get(),
               *const lengths = round.ends.data();
    const u64 first = round.first;
    const auto add = [=](u64 run, u32 list, u32 offset) {
      ++lengths[sections[run - first] = list * kCounterSets + run % kCounterSets];
      offsets[run - first] = offset;
    };
    if (parts_.size() == 1 && runs_.per_row == 1) {
      const char* const start = parts_[0].start;
      return runs_.each(first, first + round.count,
                        [=](u64 run, char* at, u32 rank) { add(run, rank, at - start); });
    }
    runs_.each(first, first + round.count, [&](u64 run, char* at, u32 rank) {
      if (runs_.superseded(run)) return add(run, lists_, 0);
      const auto part = std::ranges::upper_bound(parts_, at, {}, &KeyedPart::start) - 1;
      if (at + runs_.bytes <= part->start + part->bytes)
        return add(run, rank * parts_.size() + (part - parts_.begin()), at - part->start);
      post_run(waiter_, path_, runs_, run, at, runs_.call.members.pe(rank), kDefer);
      posted_singly_ = true, ++accessed_[rank];
      add(run, lists_, 0);
    });
  }

  // `Bytes` is 0 if it is known only at run time.
  template <u64 Bytes>
  void write_records(Round& round) const {
    const u64 bytes = Bytes ? Bytes : runs_.bytes, step = record_bytes_;
    const Column values = runs_.values(round.first), conds = runs_.conds(round.first);
    u32 *const places = round.places.get(), *const ends = round.ends.data();
    const u32* const offsets = offsets_.get();
    char* const records = round.records.get();
    for (u64 i = 0, count = round.count; i < count; ++i) {
      char* record = records + (places[i] = ends[places[i]]++) * step;
      std::memcpy(record, offsets + i, sizeof(u32));
      if (step > sizeof(u32)) std::memcpy(record + sizeof(u32), values.data + i * values.pitch, bytes);
      if (step > sizeof(u32) + bytes) std::memcpy(record + step - bytes, conds.data + i * conds.pitch, bytes);
    }
  }

  // Calls `f` with the number of each list that has records, and their range.
  template <class F>
  void each_list(const Round& round, F f) const {
    for (size_t list = 0; round.count && list < lists_; ++list) {
      if (round.begin(list) != round.begin(list + 1)) f(list, round.begin(list), round.begin(list + 1));
    }
  }

  void send(const Round& round) {
    for (const bool local : {false, true}) {
      each_list(round, [&](size_t list, u64 begin, u64 end) {
        const int pe = pe_of(list);
        if (is_local(pe) != local) return;
        accessed_[list / parts_.size()] += end - begin;
        const KeyedPart& part = parts_[list % parts_.size()];
        const std::span records(&round.records[begin * record_bytes_], (end - begin) * record_bytes_);
        char* const results = round.results.get() + begin * result_bytes_;
        if (local) return execute_list(format_, path_.heap().peer_ptr(pe, part.start), records, results);
        const Endpoint to = path_.endpoint(waiter_, pe);
        const Wqe wqe =
            Wqe::indexed(remote_word(to, path_.heap(), part.start), part.bytes, format_.run, format_.code,
                         {reinterpret_cast<u64>(records.data()), kProcessKey}, records.size(),
                         {reinterpret_cast<u64>(results), kProcessKey}, format_.result_bytes(records.size()));
        to->after_post(waiter_, to->ring()->post(&waiter_, wqe, kSignal).ok);
      });
    }
  }

  void await(const Round& round) {
    each_list(round, [&](size_t list, u64, u64) {
      if (!is_local(pe_of(list))) path_.quiet(waiter_, pe_of(list));
    });
  }

  void deliver(const Round& round) const {
    const u64 bytes = result_bytes_;
    if (!bytes || !round.count) return;
    const u32 *const places = round.places.get(), sent = round.begin(lists_);
    const char* const from = round.results.get();
    char* const to = runs_.results(round.first);
    for (u64 i = 0, count = round.count; i < count; ++i) {
      if (places[i] < sent) copy_bytes(to + i * bytes, from + places[i] * bytes, bytes);
    }
  }

  WaitContext& waiter_;
  HostPath& path_;
  const IndexedRuns& runs_;
  u64* const accessed_;
  const std::vector<KeyedPart> parts_;
  const size_t lists_;
  const ListFormat format_;  // without a span
  const u64 record_bytes_, result_bytes_;
  const u64 capacity_;                    // the runs of a round
  const std::unique_ptr<u32[]> offsets_;  // of the runs that are being sorted, within their parts
  Round rounds_[2];
  bool posted_singly_ = false;  // A run has crossed the edge of a part.
};

}  // namespace

void send_index_lists(WaitContext& waiter, HostPath& path, const IndexedRuns& runs, u64* accessed) {
  ListSender sender(waiter, path, runs, accessed);
  path.with_operands(waiter, [&] { sender.run(); });
}

void post_run(WaitContext& waiter, HostPath& path, const IndexedRuns& runs, u64 run, char* address, int pe,
              u32 flags) {
  const Access access = runs.call.access;
  if (!access.is_atomic()) {
    Transfer transfer(address, access.fetches() ? runs.results(run) : runs.values(run).data, runs.bytes);
    transfer.direction = access.fetches() ? Direction::Get : Direction::Put;
    return path.transfer(waiter, transfer, pe, flags);
  }
  for (u32 byte = 0, width = width_of(access.word); byte < runs.bytes; byte += width) {
    AtomicCall atomic{access.op, access.word, 0, 0};
    std::memcpy(&atomic.value, runs.values(run).data + byte, width);
    if (access.compares()) std::memcpy(&atomic.compare, runs.conds(run).data + byte, width);
    if (access.fetches()) {
      path.fetch_nbi(waiter, address + byte, atomic, pe, runs.results(run) + byte, flags);
    } else {
      path.atomic(waiter, address + byte, atomic, pe, false, flags);
    }
  }
}

}  // namespace pyshmem::core
