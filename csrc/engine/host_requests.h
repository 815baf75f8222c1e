// Checked requests that touch only host memory.
#pragma once

#include "backend.h"
#include "csrc/memory/host_access.h"

namespace pyshmem::core {

void copy_strided_runs(const Request& request);

inline void execute_on_host(Request& request) {
  char* remote = request.mapped.address;
  if (request.strides.run) {
    copy_strided_runs(request);
  } else if (request.kind == Request::Kind::Write) {
    copy_bytes(remote, request.local.address, request.bytes);
  } else if (request.kind == Request::Kind::Read) {
    copy_bytes(request.local.address, remote, request.bytes);
  } else if (request.kind == Request::Kind::Indexed) {
    execute_list(request.list, remote, request.records(), request.results);
  } else {
    request.old = update_word(remote, request.bytes, [&](u64 old) { return request.update.applied_to(old); });
  }
  if (tracing_arrivals.load(std::memory_order_relaxed)) [[unlikely]]
    request.arrival = {clock_ns(), false};
}

}  // namespace pyshmem::core
