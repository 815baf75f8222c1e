// Dispatch and combine for a mixture of experts on the CPU.
//
// Rows move in rounds, each for the next few tokens of every member, so the slots that they pass through are
// small and stay in the cache.
#pragma once

#include "group.h"
#include "weighted_rows.h"

namespace pyshmem::core {

struct ExpertShape {
  u64 n_experts, top_k, max_tokens, capacity;
};

// Where one dispatch's rows go. A token's `top_k` choices are numbered from token * top_k on.
struct Routing {
  struct Arrival {
    u32 choice;  // among its sender's
    u32 row;
  };

  u64 top_k, tokens, most_tokens;  // the last, of any member
  std::vector<int> owners;         // the rank for each of this PE's choices, or -1
  std::vector<Arrival> arrivals;   // by sender, and then by choice
  std::vector<u64> starts;         // of each sender's arrivals, and their end
  std::vector<u64> offsets;        // of each of this PE's experts' rows, and their end
};

struct RowsAt {
  char* data;
  u64 pitch;

  char* operator[](u64 row) const { return data + row * pitch; }
};

// The same columns of a source and a target.
struct RowPart {
  RowsAt source, target;
  u64 bytes;
};

struct Weights {
  DataType type;         // of the rows
  const double* values;  // one for each choice, or null
};

class ExpertExchange {
 public:
  // A slot holds `top_k` rows of a `gather`, and a token of a `scatter` with all that travels with it.
  static u64 memory_bytes(int members, u64 slot_bytes) {
    return group_bytes(members * slot_bytes) + members * slot_bytes;
  }

  // `memory` is symmetric, aligned for a GroupMemory, and starts as zeros.
  ExpertExchange(Health& health, HostPath& path, const PageMap& pages, std::vector<int> pes, char* memory,
                 u64 slot_bytes, ExpertShape shape);

  // Throws, on every member, if any has too many tokens or a bad expert number, or exceeds its capacity.
  Routing route(WaitContext& waiter, const i64* experts, u64 tokens);

  // Copies each token to its experts' rows, times its weights if there are any. The targets' spare rows
  // become zeros.
  void scatter(WaitContext& waiter, const Routing& routing, std::span<const RowPart> parts, u64 target_rows,
               Weights weights);

  // Sums the experts' rows for each token. Unless it is null, `kept` gets the row of each choice.
  void gather(WaitContext& waiter, const Routing& routing, const RowPart& part, Weights weights, RowsAt kept);

 private:
  class SlotRound;
  struct Summary;

  u64 first_expert(int member) const;
  void check(const Summary& summary, int member) const;
  void number_rows(Routing& routing) const;

  Group group_;
  char* const outbox_;
  const u64 slot_bytes_;
  const ExpertShape shape_;
  std::vector<int> owner_of_;  // by expert
};

// For each choice, the product of its row of `kept` and its token's row of `source`; 0 if it chose none.
void dots_of_choices(const Routing& routing, DataType type, RowsAt kept, RowsAt source, double* target);

}  // namespace pyshmem::core
