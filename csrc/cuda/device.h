// A GPU's primary context, which CuPy shares, and owners of what is made in it.
#pragma once

#include <array>
#include <memory>

#include "driver.h"

namespace pyshmem::core::cuda {

// Makes a context current for a scope, whatever the thread had before.
class ScopedContext {
 public:
  explicit ScopedContext(Context context) {
    Context current;
    cuCtxGetCurrent(&current);
    if ((pushed_ = current != context)) cuCtxPushCurrent_v2(context);
  }
  ScopedContext(const ScopedContext&) = delete;
  ~ScopedContext() {
    Context popped;
    if (pushed_) cuCtxPopCurrent_v2.unchecked(&popped);
  }

 private:
  bool pushed_;
};

// Lets this thread query events for a scope, which would otherwise spoil another thread's capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cuThreadExchangeStreamCaptureMode.unchecked(&mode_); }

 private:
  int mode_ = kRelaxedCapture;
};

// The number of the capture that a stream is in, or zero.
inline u64 capture_of(Stream stream) {
  int status = 0;
  u64 number = 0;
  if (stream) cuStreamGetCaptureInfo_v2(stream, &status, &number, nullptr, nullptr, nullptr);
  return status ? number + 1 : 0;
}

class Device : public std::enable_shared_from_this<Device> {
 public:
  explicit Device(int ordinal);
  Device(const Device&) = delete;
  ~Device();

  int ordinal() const { return ordinal_; }
  Context context() const { return context_; }
  int get(int attribute) const;
  u64 memory_bytes() const;
  // Unlike the PCI address, this differs between the MIG instances of one card.
  std::array<char, 16> uuid() const;
  // Whether a host thread can make a NIC's writes visible to running kernels, or has no need to.
  bool can_flush_rdma_writes() const;

  // These return zeroed memory. Freeing it waits for the GPU, so the engine's thread must never free it.
  std::shared_ptr<char> allocate(u64 bytes);
  std::shared_ptr<char> allocate_pinned(u64 bytes);

  // Lets kernels reach host memory, at the address returned; with kHostIoMemory, another device's registers.
  std::shared_ptr<char> pin(void* host, u64 bytes, unsigned flags = 0);

  // Returns a descriptor by which another device can reach whole pages of GPU memory. The caller closes it.
  int dma_buf(char* address, u64 bytes) const;

  // Blocking copies that wait for none of the user's streams.
  void zero(void* device, u64 bytes) const;
  void write(void* device, const void* host, u64 bytes) const;
  void read(void* host, const void* device, u64 bytes) const;

  // Sets a word without an SM, so it works while kernels fill the GPU.
  void write_word(u32* device, u32 value) const;

  // Runs a destructor's driver calls, unless the process is ending and the driver has gone first.
  template <class F>
  void clean_up(F calls) const {
    if (cuCtxPushCurrent_v2.unchecked(context_)) return;
    calls();
    Context popped;
    cuCtxPopCurrent_v2.unchecked(&popped);
  }

 private:
  const int ordinal_;
  Context context_;
  Stream stream_;
};

}  // namespace pyshmem::core::cuda
