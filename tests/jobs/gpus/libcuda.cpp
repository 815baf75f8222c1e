// As much of the CUDA driver as a job needs to start its GPUs. Their memory is the host's, and no kernel
// runs, but the NIC's self-test gets an outcome.
//
// CUDA_VISIBLE_DEVICES lists the GPUs by single digits, and MOCK_GPU holds any of these words. Both are read
// at each call, so that one process can play many machines.
//   mig        All GPUs are instances of one card.
//   exclusive  They are in exclusive-process mode.
//   unordered  Kernels see a NIC's writes only after a flush, and the driver has no call for it.
//   ampere     The same, but the driver has that call.
//   grace      They share the host's page tables, and the driver says that they need no flush.
//   overtaken  The driver says that they need no flush, but the self-test fails without one.
#include <pyshmem/detail/rma/device_state.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace {

constexpr int kInvalidValue = 1, kDeviceUnavailable = 46, kInvalidDevice = 101, kNotSupported = 801;
constexpr long kFirstPrimary = 100, kEngineContext = 200;
constexpr long kSelfTestKernel = 2;  // as in fake_cupy.py

thread_local std::vector<long> contexts;
std::atomic<int> flushes;

bool is(const char* word) { return std::getenv("MOCK_GPU") && std::strstr(std::getenv("MOCK_GPU"), word); }
int count() { return (std::strlen(std::getenv("CUDA_VISIBLE_DEVICES")) + 1) / 2; }
int gpu(int ordinal) { return std::getenv("CUDA_VISIBLE_DEVICES")[2 * ordinal] - '0'; }

template <class T, class V>
int succeed(T* result, V value) {
  *result = T(value);
  return 0;
}

int copy(void* to, const void* from, size_t bytes) { return std::memcpy(to, from, bytes), 0; }

}  // namespace

extern "C" {

int cuDriverGetVersion(int* version) { return succeed(version, 13000); }
int cuDeviceGetCount(int* gpus) { return succeed(gpus, count()); }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return succeed(bytes, 1 << 30); }
int cuDeviceGetUuid_v2(char* uuid, int ordinal) { return std::memset(uuid, gpu(ordinal), 16), 0; }
int cuDeviceGetP2PAttribute(int* value, int, int, int) { return succeed(value, 1); }

int cuDeviceGetPCIBusId(char* address, int size, int ordinal) {
  return std::snprintf(address, size, "0000:0%d:00.0", is("mig") ? 0 : gpu(ordinal)), 0;
}

int cuDeviceGetByPCIBusId(int* ordinal, const char* address) {
  for (*ordinal = 0; *ordinal < count(); ++*ordinal) {
    char own[16];
    cuDeviceGetPCIBusId(own, sizeof own, *ordinal);
    if (!std::strcmp(own, address)) return 0;
  }
  return kInvalidDevice;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  constexpr int kComputeMode = 20, kUsesHostPageTables = 100, kRdmaFlushOptions = 117,
                kRdmaWritesOrdering = 118, kMpsEnabled = 133;
  if (attribute == kComputeMode) return succeed(value, is("exclusive") ? 3 : 0);
  if (attribute == kMpsEnabled) return succeed(value, is("mps"));
  if (attribute == kUsesHostPageTables) return succeed(value, is("grace"));
  if (attribute == kRdmaFlushOptions) return succeed(value, is("ampere"));
  return succeed(value, attribute == kRdmaWritesOrdering && !is("unordered") && !is("ampere") ? 100 : 0);
}

int cuFlushGPUDirectRDMAWrites(int, int) { return is("unordered") ? kNotSupported : (++flushes, 0); }
int mock_take_flushes() { return flushes.exchange(0); }

int cuLaunchKernel(long kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                   void** arguments, void**) {
  using namespace pyshmem::core;
  if (kernel != kSelfTestKernel) return 0;
  const DeviceHandle& handle = *static_cast<DeviceHandle*>(arguments[0]);
  SelfTestMemory& outcome = reinterpret_cast<DeviceControl*>(handle.heap)->self_test;
  return succeed(&outcome.step,
                 is("overtaken") && !handle.needs_flush ? SelfTestStep::Visibility : SelfTestStep::Passed);
}

int cuDevicePrimaryCtxRetain(long* context, int ordinal) { return succeed(context, kFirstPrimary + ordinal); }
int cuCtxGetCurrent(long* context) { return succeed(context, contexts.empty() ? 0 : contexts.back()); }
int cuCtxPushCurrent_v2(long context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(long* context) { return cuCtxGetCurrent(context), contexts.pop_back(), 0; }

int cuCtxSetCurrent(long context) {
  if (!contexts.empty()) contexts.pop_back();
  return context ? cuCtxPushCurrent_v2(context) : 0;
}

int cuCtxCreate_v2(long* context, unsigned, int) {
  return is("exclusive") ? kDeviceUnavailable : cuCtxPushCurrent_v2(*context = kEngineContext);
}

// An allocation's handle is a descriptor.
int cuMemCreate(uint64_t* handle, size_t bytes, const void*, uint64_t) {
  return ftruncate(*handle = memfd_create("gpu", MFD_CLOEXEC), bytes);
}
int cuMemRelease(uint64_t handle) { return close(handle); }
int cuMemExportToShareableHandle(int* fd, uint64_t handle, int, uint64_t) { return succeed(fd, dup(handle)); }
int cuMemImportFromShareableHandle(uint64_t* handle, long fd, int) {
  return is("mig") ? kNotSupported : succeed(handle, dup(fd));
}

int cuMemAddressReserve(void** base, size_t bytes, size_t, void*, uint64_t) {
  return succeed(base, mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}
int cuMemAddressFree(void* base, size_t bytes) { return munmap(base, bytes); }
int cuMemMap(void* address, size_t bytes, size_t, uint64_t handle, uint64_t) {
  return mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, handle, 0) != address;
}

int cuMemAlloc_v2(void** memory, size_t bytes) { return succeed(memory, std::calloc(1, bytes)); }
int cuMemHostAlloc(void** memory, size_t bytes, unsigned) { return cuMemAlloc_v2(memory, bytes); }
int cuMemHostGetDevicePointer_v2(void** mapped, void* host, unsigned) { return succeed(mapped, host); }
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void*) { return copy(to, from, bytes); }
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void*) { return copy(to, from, bytes); }

// With these, a NIC takes the memory for the host's.
int cuMemGetHandleForAddressRange() { return kNotSupported; }
int cuPointerGetAttribute() { return kInvalidValue; }
}
