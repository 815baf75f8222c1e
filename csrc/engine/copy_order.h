// The blocks of a kernel post their transfers in any order, though their targets are often neighbours. A copy
// costs microseconds whatever its size, so the engine sorts them, and then copies the neighbours together.
#pragma once

#include <span>
#include <vector>

#include "backend.h"

namespace pyshmem::core {

// Whether `request` may be sorted with those from `first` up to it, of which the same is true.
bool may_move(const Request& first, const Request& request);

// Returns the order in which to take such requests. The transfers go by remote address, and 2-D ones down
// each column of tiles in turn. The others follow, as they came. It is empty if one may write what another
// touches.
std::vector<u32> copy_order(std::span<const Request* const> requests);

}  // namespace pyshmem::core
