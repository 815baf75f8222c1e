#include "host_requests.h"

#include <algorithm>

namespace pyshmem::core {
namespace {

// A constant `Run` becomes plain loads and stores; 0 stands for any.
template <u32 Run>
void copy_runs(const Request& request) {
  const auto [run, rows, row_pitch, plane_pitch] = request.strides;
  const bool writes = request.kind == Request::Kind::Write;
  const u64 to_step = writes ? row_pitch : run, from_step = writes ? run : row_pitch;
  const u64 runs = request.bytes / run;
  for (u64 first = 0, plane = 0; first < runs; first += rows, plane += plane_pitch) {
    char *remote = request.mapped.address + plane, *packed = request.local.address + first * run;
    char *to = writes ? remote : packed, *from = writes ? packed : remote;
    for (u64 row = 0, count = std::min<u64>(rows, runs - first); row < count; ++row) {
      std::memmove(to + row * to_step, from + row * from_step, Run ? Run : run);
    }
  }
}

}  // namespace

void copy_strided_runs(const Request& request) {
  switch (request.strides.run) {
    case 1:
      return copy_runs<1>(request);
    case 2:
      return copy_runs<2>(request);
    case 4:
      return copy_runs<4>(request);
    case 8:
      return copy_runs<8>(request);
    case 16:
      return copy_runs<16>(request);
    default:
      return copy_runs<0>(request);
  }
}

}  // namespace pyshmem::core
