// A team's PEs, with the memory that describes them.
#pragma once

#include <pyshmem/detail/collectives/team.h>

#include <algorithm>
#include <vector>

namespace pyshmem::core {

class MemberList {
 public:
  MemberList(const std::vector<int>& pes, int me)
      : start_(pes[0]),
        stride_(pes.size() > 1 ? pes[1] - pes[0] : 1),
        size_(pes.size()),
        rank_(std::ranges::find(pes, me) - pes.begin()) {
    // Evenly spaced PEs need no list, which spares kernels a load.
    if (std::ranges::adjacent_find(pes, [&](int a, int b) { return b - a != stride_; }) == pes.end()) return;
    list_.assign(pes.begin(), pes.end());
    start_ = 0, stride_ = 1;
  }

  // It is valid for as long as this list is.
  Members members() const { return {start_, stride_, size_, rank_, list_.empty() ? nullptr : list_.data()}; }

 private:
  int start_, stride_, size_, rank_;
  std::vector<u16> list_;
};

}  // namespace pyshmem::core
