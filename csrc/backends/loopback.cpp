#include "loopback.h"

#include "../memory/host_access.h"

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

void copy_runs(const Request& request) {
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

void execute_on_host(Request& request) {
  if (request.strides.run) return copy_runs(request);
  char* remote = request.mapped.address;
  switch (request.kind) {
    case Request::Kind::Write:
      return copy_bytes(remote, request.local.address, request.bytes);
    case Request::Kind::Read:
      return copy_bytes(request.local.address, remote, request.bytes);
    default:
      request.old =
          update_word(remote, request.bytes, [&](u64 old) { return request.update.applied_to(old); });
  }
}

}  // namespace

void Loopback::serve_gpu(int ordinal) {
  std::call_once(once_, [&] { mover_ = std::make_unique<GpuMover>(ordinal); });
}

// As the peer's NIC would.
Outcome Loopback::check(int pe, std::span<Request> requests) const {
  for (size_t i = 0; i < requests.size(); ++i) {
    Request& request = requests[i];
    if (request.kind == Request::Kind::Nothing) continue;
    request.mapped = regions_.find(pe, request.remote, request.span());
    if (!request.mapped.address) return {i, Syndrome::RemoteAccess};
    if (request.kind == Request::Kind::Atomic && request.remote.address % request.bytes) {
      return {i, Syndrome::RemoteInvalidRequest};
    }
    if (i && !request.mapped.on_gpu())
      prefetch_for_store(request.mapped.address);  // so that the misses overlap
  }
  return {requests.size(), Syndrome::None};
}

Outcome Loopback::execute(Call& call, int pe, std::span<Request> requests) {
  const Outcome outcome = check(pe, requests);
  const bool noting = noting_landings.load(std::memory_order_relaxed);
  try {
    std::unique_ptr<GpuMover::Batch> gpu;
    for (Request& request : requests.first(outcome.completed)) {
      if (request.fence) {
        release_fence();
        if (gpu) gpu->fence();
      }
      if (request.kind == Request::Kind::Nothing) continue;
      if (request.mapped.on_gpu() || request.local.on_gpu()) {
        if (!gpu) gpu = std::make_unique<GpuMover::Batch>(*mover_, call, pe);
        gpu->add(request, request.mapped);
      } else {
        if (gpu) gpu->finish();
        execute_on_host(request);
        if (noting) [[unlikely]]
          request.landing = {clock_ns(), false};
      }
    }
    if (gpu) gpu->finish();
  } catch (const Error& error) {
    call.health.fail(ErrorKind::Transport,
                     text("the engine of PE ", call.health.me(), " stopped: ", error.what()));
    return {0, Syndrome::RemoteOperation};
  }
  return outcome;
}

}  // namespace pyshmem::core
