#include "loopback.h"

#include <algorithm>

#include "host_requests.h"

namespace pyshmem::core {
namespace {

bool may_touch_gpu(const Request& request) {
  return request.kind != Request::Kind::Nothing &&
         (request.local.on_gpu() || Regions::on_gpu(request.remote.key));
}

}  // namespace

GpuCopier& Loopback::serve_gpu(int ordinal) {
  std::call_once(once_, [&] { copier_ = &owned_copier_.emplace(ordinal); });
  return *copier_;
}

// Checks keys, bounds and alignment, as the peer's NIC would.
Outcome Loopback::check(int pe, std::span<Request> requests) const {
  for (size_t i = 0; i < requests.size(); ++i) {
    Request& request = requests[i];
    if (request.kind == Request::Kind::Nothing) continue;
    request.mapped = regions_.find(pe, request.remote, request.span());
    if (!request.mapped.address) return {i, Syndrome::RemoteAccess};
    if (request.kind == Request::Kind::Atomic && request.remote.address % request.bytes) {
      return {i, Syndrome::RemoteInvalidRequest};
    }
    if (request.kind == Request::Kind::Indexed &&
        (request.mapped.on_gpu() || !request.list.covers(request.remote.address, request.records()))) {
      return {i, Syndrome::RemoteInvalidRequest};
    }
    if (i && !request.mapped.on_gpu())
      prefetch_for_store(request.mapped.address);  // so that the misses overlap
  }
  return {requests.size(), Syndrome::None};
}

std::unique_ptr<InFlightBatch> Loopback::launch(int pe, std::span<Request> requests) {
  GpuCopier* copier = copier_.load(std::memory_order_acquire);
  if (!copier || std::ranges::none_of(requests, may_touch_gpu)) return nullptr;
  return copier->launch(pe, requests, check(pe, requests));
}

Outcome Loopback::execute(WaitContext& waiter, int pe, std::span<Request> requests) {
  if (const std::unique_ptr<InFlightBatch> in_flight = launch(pe, requests))
    return await(waiter, *in_flight, pe);
  const Outcome outcome = check(pe, requests);
  for (Request& request : requests.first(outcome.completed)) {
    if (request.fence) release_fence();
    if (request.kind != Request::Kind::Nothing) execute_on_host(request);
  }
  return outcome;
}

}  // namespace pyshmem::core
