#include "experts.h"

#include <numeric>

#include "csrc/common/float_mode.h"
#include "csrc/failure/routing_errors.h"
#include "moves.h"
#include "round.h"

namespace pyshmem::core {
namespace {

// The callers have compared the calls already.
constexpr Signature kRoute{"dispatch(), to route tokens"}, kScatter{"dispatch(), to move tokens"},
    kGather{"combine(), to move rows"};

constexpr u64 kNoToken = ~u64{0};

u64 aligned(u64 bytes) { return (bytes + 15) / 16 * 16; }

std::vector<u64> starts_of(const std::vector<u64>& counts) {
  std::vector<u64> starts(counts.size() + 1);
  std::inclusive_scan(counts.begin(), counts.end(), starts.begin() + 1);
  return starts;
}

// Goes through a Routing's arrivals, a few tokens of each sender at a time.
class Arrivals {
 public:
  explicit Arrivals(const Routing& routing) : routing_(routing), next_(routing.starts) {}

  // The sender's next ones, up to those of token `end`.
  std::span<const Routing::Arrival> take(int sender, u64 end) {
    const u64 first = next_[sender];
    u64& next = next_[sender];
    while (next < routing_.starts[sender + 1] && routing_.arrivals[next].choice < end * routing_.top_k)
      ++next;
    return std::span(routing_.arrivals).subspan(first, next - first);
  }

 private:
  const Routing& routing_;
  std::vector<u64> next_;
};

}  // namespace

// Every member fills a slot for each other one, all pass a barrier, and then they read.
class ExpertExchange::SlotRound {
 public:
  explicit SlotRound(ExpertExchange& exchange)
      : group_(exchange.group_),
        inbox_{group_.next_bank(), exchange.slot_bytes_},
        outbox_{exchange.outbox_, exchange.slot_bytes_},
        used_(group_.size()) {}

  // Room for the next bytes to a member.
  char* append(int member, u64 bytes) {
    char* const slot = group_.direct() ? group_.peer_ptr(member, inbox_[group_.rank()]) : outbox_[member];
    return slot + std::exchange(used_[member], used_[member] + bytes);
  }

  void exchange(WaitContext& waiter, const Signature& signature) {
    if (!group_.direct()) {
      for (int i = 1; i < group_.size(); ++i) {
        const int member = (group_.rank() + i) % group_.size();
        group_.put(waiter, inbox_[group_.rank()], outbox_[member], used_[member], member);
      }
      group_.complete(waiter);
    }
    group_.agree(waiter, signature);
    std::ranges::fill(used_, 0);
  }

  // The next bytes from a member, after the exchange.
  const char* read(int member, u64 bytes) {
    return inbox_[member] + std::exchange(used_[member], used_[member] + bytes);
  }

 private:
  Group& group_;
  const RowsAt inbox_, outbox_;
  std::vector<u64> used_;
};

struct ExpertExchange::Summary {
  u64 tokens, bad_token;
  i64 bad_expert;
  u64 rows, most_sent;
};

ExpertExchange::ExpertExchange(Health& health, HostPath& path, const PageMap& pages, std::vector<int> pes,
                               char* memory, u64 slot_bytes, ExpertShape shape)
    : group_({health, path, pages, memory, pes.size() * slot_bytes, 0}, pes),
      outbox_(memory + group_bytes(group_.bank_bytes())),
      slot_bytes_(slot_bytes),
      shape_(shape) {
  for (int member = 0; member < group_.size(); ++member) owner_of_.resize(first_expert(member + 1), member);
}

u64 ExpertExchange::first_expert(int member) const {
  return member * (shape_.n_experts / group_.size()) + smaller<u64>(member, shape_.n_experts % group_.size());
}

void ExpertExchange::check(const Summary& summary, int member) const {
  const int pe = group_.pe(member);
  if (summary.tokens > shape_.max_tokens) {
    throw_error(ErrorKind::Value, "dispatch on PE ", pe, " has ", summary.tokens,
                " tokens, more than max_tokens, which is ", shape_.max_tokens);
  }
  if (summary.bad_token != kNoToken)
    throw_error(ErrorKind::Value, describe_bad_expert(pe, summary.bad_token, summary.bad_expert));
  if (summary.rows > shape_.capacity)
    throw_error(ErrorKind::Value, describe_over_capacity(pe, summary.rows, shape_.capacity));
}

Routing ExpertExchange::route(WaitContext& waiter, const i64* experts, u64 tokens) {
  const int members = group_.size(), rank = group_.rank();
  const u64 choices = tokens > shape_.max_tokens ? 0 : tokens * shape_.top_k;
  Routing routing{shape_.top_k, tokens, 0, std::vector(choices, -1), {}, {}, {}};
  Summary mine{tokens, kNoToken, 0, 0, 0};
  // Until the rows are numbered, an arrival's `row` is its expert among its receiver's.
  std::vector<std::vector<Routing::Arrival>> outgoing(members);
  std::vector<u64> first_experts(members), sent(members), received(members);
  for (int member = 0; member < members; ++member) first_experts[member] = first_expert(member);
  for (u64 choice = 0; choice < choices && mine.bad_token == kNoToken; ++choice) {
    const i64 expert = experts[choice];
    if (u64(expert) < shape_.n_experts) {
      const int owner = routing.owners[choice] = owner_of_[expert];
      outgoing[owner].push_back({u32(choice), u32(expert - first_experts[owner])});
    } else if (expert != -1) {
      mine.bad_token = choice / shape_.top_k, mine.bad_expert = expert;
    }
  }
  std::ranges::transform(outgoing, sent.begin(), std::ranges::size);
  alltoall(group_, waiter, kRoute, private_operands(received.data(), sent.data()));
  routing.starts = starts_of(received);
  mine.rows = routing.starts.back(), mine.most_sent = std::ranges::max(sent);

  std::vector<Summary> summaries(members);
  fcollect(group_, waiter, kRoute, private_operands(summaries.data(), &mine));
  for (int member = 0; member < members; ++member) check(summaries[member], member);
  routing.most_tokens = std::ranges::max(summaries, {}, &Summary::tokens).tokens;

  constexpr u64 kEach = sizeof(Routing::Arrival);
  const u64 longest = std::ranges::max(summaries, {}, &Summary::most_sent).most_sent,
            step = slot_bytes_ / kEach;
  routing.arrivals.resize(mine.rows);
  std::ranges::copy(outgoing[rank], routing.arrivals.begin() + routing.starts[rank]);
  for (u64 done = 0; done < longest; done += step) {
    SlotRound round(*this);
    for (int to = 0; to < members; ++to) {
      if (const u64 bytes = in_round(sent[to], done, step) * kEach; bytes && to != rank)
        std::memcpy(round.append(to, bytes), &outgoing[to][done], bytes);
    }
    round.exchange(waiter, kRoute);
    for (int from = 0; from < members; ++from) {
      if (const u64 bytes = in_round(received[from], done, step) * kEach; bytes && from != rank)
        std::memcpy(&routing.arrivals[routing.starts[from] + done], round.read(from, bytes), bytes);
    }
  }
  number_rows(routing);
  return routing;
}

// A counting sort by expert, which keeps the arrivals' order.
void ExpertExchange::number_rows(Routing& routing) const {
  std::vector<u64> counts(first_expert(group_.rank() + 1) - first_expert(group_.rank()));
  for (const Routing::Arrival& arrival : routing.arrivals) ++counts[arrival.row];
  std::vector<u64> next = routing.offsets = starts_of(counts);
  for (Routing::Arrival& arrival : routing.arrivals) arrival.row = next[arrival.row]++;
}

void ExpertExchange::scatter(WaitContext& waiter, const Routing& routing, std::span<const RowPart> parts,
                             u64 target_rows, Weights weights) {
  const DefaultFloatMode mode;
  const int rank = group_.rank();
  const u64 top_k = shape_.top_k, rows = routing.arrivals.size();
  const u64 weight_bytes = weights.values ? top_k * sizeof(double) : 0;
  u64 token_bytes = aligned(weight_bytes);
  for (const RowPart& part : parts) token_bytes += aligned(part.bytes);
  const bool streams = rows * token_bytes >= kStreamingBytes;
  const auto write_row = [&](const RowPart& part, u64 row, const char* values, const double* weight) {
    if (weight) return weighted_sum(weights.type, part.target[row], {{{values, *weight}}}, part.bytes);
    streams ? stream_bytes(part.target[row], values, part.bytes)
            : copy_bytes(part.target[row], values, part.bytes);
  };

  Arrivals arrivals(routing);
  std::vector<u64> last_sent(group_.size(), kNoToken);
  for (u64 first = 0, step = slot_bytes_ / token_bytes; first < routing.most_tokens; first += step) {
    SlotRound round(*this);
    for (u64 token = first; token < smaller(first + step, routing.tokens); ++token) {
      for (const int owner : std::span(routing.owners).subspan(token * top_k, top_k)) {
        if (owner < 0 || owner == rank || std::exchange(last_sent[owner], token) == token) continue;
        if (weight_bytes)
          std::memcpy(round.append(owner, aligned(weight_bytes)), weights.values + token * top_k,
                      weight_bytes);
        for (const RowPart& part : parts)
          copy_bytes(round.append(owner, aligned(part.bytes)), part.source[token], part.bytes);
      }
    }
    round.exchange(waiter, kScatter);
    for (int from = 0; from < group_.size(); ++from) {
      u64 token = kNoToken;
      const char* received = nullptr;
      for (const auto [choice, row] : arrivals.take(from, first + step)) {
        if (std::exchange(token, choice / top_k) != choice / top_k && from != rank)
          received = round.read(from, token_bytes);
        const double* const weight = !weight_bytes ? nullptr
                                     : received ? reinterpret_cast<const double*>(received) + choice % top_k
                                                : weights.values + choice;
        u64 at = aligned(weight_bytes);
        for (const RowPart& part : parts) {
          write_row(part, row, received ? received + at : part.source[token], weight);
          at += aligned(part.bytes);
        }
      }
    }
  }
  end_streaming();
  for (const RowPart& part : parts) {
    for (u64 row = rows; row < target_rows; ++row) std::memset(part.target[row], 0, part.bytes);
  }
}

void ExpertExchange::gather(WaitContext& waiter, const Routing& routing, const RowPart& part, Weights weights,
                            RowsAt kept) {
  const DefaultFloatMode mode;
  const int rank = group_.rank();
  const u64 top_k = shape_.top_k, pitch = aligned(part.bytes);
  Arrivals arrivals(routing);
  std::vector<WeightedRow> terms;
  for (u64 first = 0, step = slot_bytes_ / (top_k * pitch); first < routing.most_tokens; first += step) {
    SlotRound round(*this);
    for (int to = 0; to < group_.size(); ++to) {
      if (to == rank) continue;
      for (const Routing::Arrival& arrival : arrivals.take(to, first + step))
        copy_bytes(round.append(to, pitch), part.source[arrival.row], part.bytes);
    }
    round.exchange(waiter, kGather);
    auto own = arrivals.take(rank, first + step).begin();
    for (u64 token = first; token < smaller(first + step, routing.tokens); ++token) {
      terms.clear();
      for (u64 choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
        const int owner = routing.owners[choice];
        if (owner < 0) continue;
        const char* const row = owner == rank ? part.source[own++->row] : round.read(owner, pitch);
        terms.push_back({row, weights.values ? weights.values[choice] : 1});
        if (kept.data) copy_bytes(kept[choice], row, part.bytes);
      }
      weighted_sum(weights.type, part.target[token], terms, part.bytes);
    }
  }
}

void dots_of_choices(const Routing& routing, DataType type, RowsAt kept, RowsAt source, double* target) {
  for (u64 choice = 0; choice < routing.owners.size(); ++choice) {
    target[choice] =
        routing.owners[choice] < 0 ? 0 : dot(type, kept[choice], source[choice / routing.top_k], kept.pitch);
  }
}

}  // namespace pyshmem::core
