#include "device.h"

#include <cstring>

namespace pyshmem::core::cuda {

Device::Device(int ordinal) : ordinal_(ordinal) {
  load_driver();
  cuDevicePrimaryCtxRetain(&context_, ordinal);
  const ScopedContext current(context_);
  cuStreamCreate(&stream_, kStreamNonBlocking);
}

Device::~Device() {
  clean_up([&] { cuStreamDestroy_v2.unchecked(stream_); });
  cuDevicePrimaryCtxRelease_v2.unchecked(ordinal_);
}

int Device::get(int which) const {
  int value;
  cuDeviceGetAttribute(&value, which, ordinal_);
  return value;
}

u64 Device::memory_bytes() const {
  size_t bytes;
  cuDeviceTotalMem_v2(&bytes, ordinal_);
  return bytes;
}

std::array<char, 16> Device::uuid() const {
  std::array<char, 16> uuid;
  cuDeviceGetUuid_v2(uuid.data(), ordinal_);
  return uuid;
}

// The driver's flush does nothing where the driver sees no need for one, which may be so on Grace.
bool Device::can_flush_rdma_writes() const {
  if (get(kRdmaWritesOrdering) >= kOrderedForOwner) return !get(kUsesHostPageTables);
  return get(kRdmaFlushOptions) & kFlushFromHost;
}

std::shared_ptr<char> Device::allocate(u64 bytes) {
  const ScopedContext current(context_);
  char* memory;
  cuda::cuMemAlloc_v2(&memory, bytes);
  std::shared_ptr<char> owner(memory, [self = shared_from_this()](char* p) {
    self->clean_up([&] { cuda::cuMemFree_v2.unchecked(p); });
  });
  zero(memory, bytes);
  return owner;
}

std::shared_ptr<char> Device::allocate_pinned(u64 bytes) {
  const ScopedContext current(context_);
  char* memory;
  cuda::cuMemHostAlloc(&memory, bytes, kHostPortableMapped);
  std::memset(memory, 0, bytes);
  return {memory,
          [self = shared_from_this()](char* p) { self->clean_up([&] { cuMemFreeHost.unchecked(p); }); }};
}

std::shared_ptr<char> Device::pin(void* host, u64 bytes, unsigned flags) {
  const ScopedContext current(context_);
  const Result result = cuda::cuMemHostRegister_v2.unchecked(host, bytes, kHostPortableMapped | flags);
  // A page of registers may have other users, and the first to map it is the one to unmap it.
  const bool borrowed = result == kAlreadyPinned && flags & kHostIoMemory;
  if (result && !borrowed) raise(cuda::cuMemHostRegister_v2.symbol, result);
  char* mapped;
  cuMemHostGetDevicePointer_v2(&mapped, host, 0);
  if (borrowed) return {mapped, [](char*) {}};
  return {mapped, [self = shared_from_this(), host](char*) {
            self->clean_up([&] { cuMemHostUnregister.unchecked(host); });
          }};
}

int Device::dma_buf(char* address, u64 bytes) const {
  const ScopedContext current(context_);
  int fd;
  cuMemGetHandleForAddressRange(&fd, address, bytes, kDmaBuf, 0);
  return fd;
}

void Device::zero(void* device, u64 bytes) const {
  const ScopedContext current(context_);
  cuMemsetD8Async(device, 0, bytes, stream_);
  cuStreamSynchronize(stream_);
}

void Device::write(void* device, const void* host, u64 bytes) const {
  const ScopedContext current(context_);
  cuMemcpyHtoDAsync_v2(device, host, bytes, stream_);
  cuStreamSynchronize(stream_);
}

void Device::read(void* host, const void* device, u64 bytes) const {
  const ScopedContext current(context_);
  cuMemcpyDtoHAsync_v2(host, device, bytes, stream_);
  cuStreamSynchronize(stream_);
}

void Device::write_word(u32* device, u32 value) const {
  clean_up([&] {
    StreamOp write{.operation = StreamOp::kWrite32, .address = device, .value = value};
    if (!cuStreamBatchMemOp_v2.unchecked(stream_, 1, &write, 0)) cuStreamSynchronize.unchecked(stream_);
  });
}

}  // namespace pyshmem::core::cuda
