// The barrier under every host collective. Its flags carry a fingerprint of the call, so PEs that
// disagree find out, all of them, before anything is written.
#pragma once

#include <string_view>

#include "host_path.h"

namespace pyshmem::core {

struct Description {
  constexpr Description(std::string_view text) : text(text) {
    for (const char c : text) fingerprint = (fingerprint ^ u8(c)) * 0x100000001b3;  // FNV-1a
    fingerprint ^= fingerprint << 48;
  }

  std::string_view text;
  u64 fingerprint = 0xcbf29ce484222325;  // The top 48 bits are used.
};

constexpr Description kFinalize{"finalize()"};

class Agreement {
 public:
  Agreement(Health& health, HostPath& path, u64 first_epoch)
      : health_(health), path_(path), epoch_(first_epoch) {}

  // Returns the AND of all PEs' votes.
  u64 reach(Call& call, const Description& description, u64 votes);

 private:
  Consensus exchange(Call& call, Consensus known);
  [[noreturn]] void disagree(int one, int other);

  Health& health_;
  HostPath& path_;
  u64 epoch_;
  u64 described_ = 0;  // the fingerprint of the text in our control block
};

}  // namespace pyshmem::core
