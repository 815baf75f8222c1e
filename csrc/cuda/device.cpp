#include "device.h"

#include <cstring>

namespace pyshmem::core::cuda {

Device::Device(int ordinal) : ordinal_(ordinal) {
  load_driver();
  retain_primary(&context_, ordinal);
  const Using current(context_);
  create_stream(&stream_, kStreamNonBlocking);
}

Device::~Device() {
  clean_up([&] { destroy_stream.unchecked(stream_); });
  release_primary.unchecked(ordinal_);
}

int Device::get(int which) const {
  int value;
  attribute(&value, which, ordinal_);
  return value;
}

u64 Device::memory_bytes() const {
  size_t bytes;
  total_memory(&bytes, ordinal_);
  return bytes;
}

std::shared_ptr<char> Device::allocate(u64 bytes) {
  const Using current(context_);
  char* memory;
  cuda::allocate(&memory, bytes);
  std::shared_ptr<char> owner(
      memory, [self = shared_from_this()](char* p) { self->clean_up([&] { cuda::free.unchecked(p); }); });
  zero(memory, bytes);
  return owner;
}

std::shared_ptr<char> Device::allocate_pinned(u64 bytes) {
  const Using current(context_);
  char* memory;
  cuda::allocate_pinned(&memory, bytes, kHostPortableMapped);
  std::memset(memory, 0, bytes);
  return {memory,
          [self = shared_from_this()](char* p) { self->clean_up([&] { free_pinned.unchecked(p); }); }};
}

std::shared_ptr<char> Device::pin(void* host, u64 bytes, unsigned flags) {
  const Using current(context_);
  const Result result = cuda::pin.unchecked(host, bytes, kHostPortableMapped | flags);
  // A page of registers may have other users, and the first to map it is the one to unmap it.
  const bool borrowed = result == kAlreadyPinned && flags & kHostIoMemory;
  if (result && !borrowed) raise(cuda::pin.symbol, result);
  char* mapped;
  device_address(&mapped, host, 0);
  if (borrowed) return {mapped, [](char*) {}};
  return {mapped,
          [self = shared_from_this(), host](char*) { self->clean_up([&] { unpin.unchecked(host); }); }};
}

int Device::dma_buf(char* address, u64 bytes) const {
  const Using current(context_);
  int fd;
  export_range(&fd, address, bytes, kDmaBuf, 0);
  return fd;
}

void Device::zero(void* device, u64 bytes) const {
  const Using current(context_);
  fill(device, 0, bytes, stream_);
  synchronize_stream(stream_);
}

void Device::write(void* device, const void* host, u64 bytes) const {
  const Using current(context_);
  upload(device, host, bytes, stream_);
  synchronize_stream(stream_);
}

void Device::read(void* host, const void* device, u64 bytes) const {
  const Using current(context_);
  download(host, device, bytes, stream_);
  synchronize_stream(stream_);
}

void Device::write_word(u32* device, u32 value) const {
  clean_up([&] {
    StreamOp write{.operation = StreamOp::kWrite32, .address = device, .value = value};
    if (!stream_ops.unchecked(stream_, 1, &write, 0)) synchronize_stream.unchecked(stream_);
  });
}

}  // namespace pyshmem::core::cuda
