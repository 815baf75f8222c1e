#include "loopback.h"

#include <optional>

#include "../memory/host_access.h"

namespace pyshmem::core {
namespace {

void execute_on_host(Request& request, char* remote) {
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

Outcome Loopback::execute(Call& call, int pe, std::span<Request> requests) {
  Outcome outcome{0, Syndrome::None};
  try {
    std::optional<GpuMover::Batch> gpu;
    for (Request& request : requests) {
      if (request.fence) {
        release_fence();
        if (gpu) gpu->fence();
      }
      if (request.kind != Request::Kind::Nothing) {
        const Place remote = regions_.find(pe, request.remote, request.bytes);
        if (!remote.address) {
          outcome.syndrome = Syndrome::RemoteAccess;
          break;
        }
        if (request.kind == Request::Kind::Atomic && request.remote.address % request.bytes) {
          outcome.syndrome = Syndrome::RemoteInvalidRequest;
          break;
        }
        if (remote.on_gpu() || request.local.on_gpu()) {
          if (!gpu) gpu.emplace(*mover_, call, pe);
          gpu->add(request, remote);
        } else {
          if (gpu) gpu->finish();
          execute_on_host(request, remote.address);
        }
      }
      ++outcome.completed;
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
