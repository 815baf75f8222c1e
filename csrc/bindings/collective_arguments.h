// Checks a collective's arguments, and brings its operands into the form that the algorithms need.
#pragma once

#include "operand.h"

namespace pyshmem::core {

struct CollectiveArguments {
  PyObject *target, *source, *size, *team;
  PyObject* root = nullptr;
  PyObject* op = nullptr;
  Reduce default_op = Reduce::Sum;
  i64 row_elements = 0;  // of an alltoallv
};

class PreparedCollective {
 public:
  PreparedCollective(Job& job, const Team& team, const char* name, Collective kind,
                     const Signature& signature, const CollectiveArguments& given);

  // Copies the result into the user's target, if the call went to a temporary one.
  void finish() const;

  Operand target, source;
  const StreamScope scope;
  CollectiveCall call;

 private:
  void count(const char* name, int members, const std::optional<i64>& size);
  void choose_arithmetic(const char* name, Reduce op, int members);
  void make_dense(Job& job, const Team& team);
  void separate(const Job& job, int rank);

  static constexpr u64 kNeverShared = 256;  // Pieces this small are not worth looking up in the heap.

  u64 block_, source_count_, target_count_;  // in elements: one PE's for another, and what the call touches
  nb::object original_target_;
};

}  // namespace pyshmem::core
