// What a collective call is, so that PEs can compare calls and, when they differ, say how.
#pragma once

#include <pyshmem/detail/collectives/team.h>

#include <string>
#include <string_view>

namespace pyshmem::core {

struct CallDetails {
  i64 count = -1;  // in elements
  int root = -1;
  int op = -1;       // a Reduce
  u32 itemsize = 0;  // 0: the call has no operands
  char kind = 0;     // NumPy's; 'E' for bfloat16
};

// In the order of Reduce.
constexpr const char* kReduceNames[] = {"sum", "prod", "min", "max", "and", "or", "xor", "avg"};

struct Signature {
  constexpr Signature(std::string_view name) : name(name) {
    for (const char c : name) fingerprint = mix(fingerprint, u8(c));
  }

  // Mixes the details into the fingerprint, once they are set.
  void hash_details() {
    const u64 choices = u64(details.root) << 32 | u32(details.op),
              type = u64{details.itemsize} << 8 | u8(details.kind);
    fingerprint = mix(mix(mix(fingerprint, details.count), choices), type);
  }

  std::string_view name;
  CallDetails details;
  u64 fingerprint = 1;
};

constexpr Signature kFinalize{"finalize()"};

// A signature in shared memory. It is formatted only on failure.
struct RecordedCall {
  u64 fingerprint;
  CallDetails details;
  char name[480];

  void record(const Signature& signature) {
    if (fingerprint == signature.fingerprint) return;
    fingerprint = signature.fingerprint;
    details = signature.details;
    name[signature.name.copy(name, sizeof name - 1)] = 0;
  }

  std::string describe() const;
};

}  // namespace pyshmem::core
