// Stands in for the CUDA driver's copy engines. "GPU memory" is plain memory, and streams move only when the
// test steps them, one row or word at a time, in any order that the driver's contract allows.
#pragma once

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <random>
#include <span>
#include <vector>

#include "csrc/cuda/driver.h"
#include "expect.h"

namespace pyshmem::core::simulated_gpu {

struct Stream {
  std::deque<std::function<void()>> steps;

  void copy(const void* to, const void* from, size_t bytes) {
    steps.push_back([=] { std::memcpy(const_cast<void*>(to), from, bytes); });
  }
};

inline std::deque<Stream> streams;
inline std::deque<int> pending_records;  // of each event
inline std::vector<std::vector<char>> pinned;
inline std::mt19937_64 random_bits;
inline bool under_mps;
inline u64 calls, batches, downloads, max_busy_streams;

inline Stream& called(cuda::Stream stream) { return ++calls, *reinterpret_cast<Stream*>(stream); }

// Takes one step of any stream.
inline void step() {
  const auto busy = [](const Stream& stream) { return !stream.steps.empty(); };
  max_busy_streams = std::max<u64>(max_busy_streams, std::ranges::count_if(streams, busy));
  Stream& stream = streams[random_bits() % streams.size()];
  if (!busy(stream)) return;
  stream.steps.front()();
  stream.steps.pop_front();
}

// Without MPS, such an upload would wait for the end of the kernel's time slice.
inline void check_upload(size_t bytes) { EXPECT(under_mps || bytes == 1 || bytes >= 32 << 10); }

inline bool is_pinned(const char* address) {
  return std::ranges::any_of(
      pinned, [&](const auto& block) { return size_t(address - block.data()) < block.size(); });
}

inline void install(bool mps, bool has_batches) {
  using namespace cuda;
  under_mps = mps;
  cuCtxCreate_v2.unchecked = [](Context* context, unsigned, int) { return *context = nullptr, 0; };
  cuCtxDestroy_v2.unchecked = [](Context) { return 0; };
  cuCtxGetCurrent.unchecked =
      cuCtxPopCurrent_v2.unchecked = [](Context* context) { return *context = nullptr, 0; };
  cuDeviceGetAttribute.unchecked = [](int* value, int, int) { return *value = under_mps, 0; };
  cuStreamQuery.unchecked = [](cuda::Stream) { return 0; };
  cuMemHostAlloc.unchecked = [](char** memory, size_t bytes, unsigned) {
    return *memory = pinned.emplace_back(bytes, '?').data(), 0;
  };
  cuStreamCreate.unchecked = [](cuda::Stream* stream, unsigned) {
    return *stream = reinterpret_cast<cuda::Stream>(&streams.emplace_back()), 0;
  };
  cuEventCreate.unchecked = [](cuda::Event* event, unsigned) {
    return *event = reinterpret_cast<cuda::Event>(&pending_records.emplace_back()), 0;
  };
  cuEventRecord.unchecked = [](cuda::Event event, cuda::Stream stream) {
    int* pending = reinterpret_cast<int*>(event);
    return ++*pending, called(stream).steps.push_back([=] { --*pending; }), 0;
  };
  cuEventQuery.unchecked = [](cuda::Event event) { return *reinterpret_cast<int*>(event) ? kNotReady : 0; };
  cuMemcpyDtoHAsync_v2.unchecked = [](void* to, const void* from, size_t bytes, cuda::Stream stream) {
    return ++downloads, called(stream).copy(to, from, bytes), 0;
  };
  cuMemcpyHtoDAsync_v2.unchecked = [](void* to, const void* from, size_t bytes, cuda::Stream stream) {
    return check_upload(bytes), called(stream).copy(to, from, bytes), 0;
  };
  cuMemcpy2DAsync_v2.unchecked = [](const Copy2D* c, cuda::Stream stream) {
    EXPECT(c->height > 1 && c->width && c->width <= std::min(c->to.pitch, c->from.pitch));
    Stream& chosen = called(stream);
    for (size_t y = c->height; y--;) {
      chosen.copy(static_cast<const char*>(c->to.address) + y * c->to.pitch,
                  static_cast<const char*>(c->from.address) + y * c->from.pitch, c->width);
    }
    return 0;
  };
  cuMemcpy3DAsync_v2.unchecked = [](const Copy3D* c, cuda::Stream stream) {
    EXPECT(c->width <= std::min(c->to.pitch, c->from.pitch) &&
           c->height <= std::min(c->to.height, c->from.height));
    Stream& chosen = called(stream);
    for (size_t row = 0; row < c->depth * c->height; ++row) {
      const auto at = [&](const Copy3D::Side& side) {
        return static_cast<const char*>(side.address) +
               (row / c->height * side.height + row % c->height) * side.pitch;
      };
      chosen.copy(at(c->to), at(c->from), c->width);
    }
    return 0;
  };
  cuStreamBatchMemOp_v2.unchecked = [](cuda::Stream stream, unsigned count, StreamOp* operations, unsigned) {
    EXPECT(count < 256);
    Stream& chosen = called(stream);
    for (const StreamOp& op : std::span(operations, count)) {
      const size_t width = op.operation == StreamOp::kWrite64 ? 8 : 4;
      EXPECT(reinterpret_cast<u64>(op.address) % width == 0);
      chosen.steps.push_back([=] { std::memcpy(op.address, &op.value, width); });
    }
    return 0;
  };
  if (!has_batches) return;
  cuMemcpyBatchAsync_v2.unchecked = [](char** to, char** from, size_t* bytes, size_t count, CopyAttributes*,
                                       size_t*, size_t, cuda::Stream stream) {
    Stream& chosen = called(stream);
    for (size_t i = 0; i < count; ++i) {
      is_pinned(from[i]) ? check_upload(bytes[i]) : void(++downloads);
      chosen.copy(to[i], from[i], bytes[i]);
    }
    std::shuffle(chosen.steps.end() - count, chosen.steps.end(), random_bits);
    return ++batches, 0;
  };
}

}  // namespace pyshmem::core::simulated_gpu
