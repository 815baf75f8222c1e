// The part of the CUDA driver that we call, declared here and loaded at run time, so that building needs
// no CUDA. tests/native/headers.cpp holds these declarations to <cuda.h>.
#pragma once

#include <pyshmem/detail/platform/platform.h>

#include <cstddef>

namespace pyshmem::core::cuda {

using Result = int;
using Context = struct ContextTag*;
using Stream = struct StreamTag*;
using Event = struct EventTag*;
using Function = struct FunctionTag*;
using GraphExec = struct GraphExecTag*;
using GraphNode = struct GraphNodeTag*;
using ExternalMemory = struct ExternalMemoryTag*;
using Semaphore = struct SemaphoreTag*;
using Allocation = u64;

constexpr Result kOutOfMemory = 2;
constexpr Result kNotReady = 600;
constexpr Result kAlreadyPinned = 712;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventNoTiming = 2;
constexpr int kRelaxedCapture = 2;
constexpr unsigned kHostPortableMapped = 3, kHostIoMemory = 4;
constexpr unsigned kWaitEqual = 1;
constexpr int kPosixDescriptor = 1, kDmaBuf = 1;
constexpr int kMultiprocessorCount = 16;
constexpr int kComputeMode = 20, kExclusiveProcess = 3;
constexpr int kUsesHostPageTables = 100;
constexpr int kRdmaWithVirtualMemory = 110;
constexpr int kRdmaFlushOptions = 117, kFlushFromHost = 1;
constexpr int kRdmaWritesOrdering = 118, kOrderedForOwner = 100;
constexpr int kMpsEnabled = 133;
constexpr int kDeviceUpdatable = 13;
constexpr unsigned kReplaceDependencies = 1;
constexpr int kPeerAccess = 2, kPeerAtomics = 3;

struct Location {
  int type = 1;  // a device
  int id;
};

struct AllocationProperties {
  int type = 1;  // pinned
  int handle_types = kPosixDescriptor;
  Location location;
  void* windows_only = nullptr;
  u8 compression = 0;
  u8 rdma_capable = 0;
  u8 other_flags[6] = {};
};

struct Access {
  Location location;
  int flags = 3;  // read and write
};

struct Copy2D {
  struct Side {
    size_t x = 0, y = 0;
    int memory_type = 4;  // CU_MEMORYTYPE_UNIFIED
    const void* host = nullptr;
    const void* address;
    void* array = nullptr;
    size_t pitch;
  };
  Side from, to;
  size_t width, height;
};

struct Copy3D {
  struct Side {
    size_t x = 0, y = 0, z = 0, level = 0;
    int memory_type = 4;  // CU_MEMORYTYPE_UNIFIED
    const void* host = nullptr;
    const void* address;
    void *array = nullptr, *reserved = nullptr;
    size_t pitch, height;
  };
  Side from, to;
  size_t width, height, depth;
};

// The attributes of a batch of copies.
struct CopyAttributes {
  int source_order = 1;  // the stream's
  int location_hints[4] = {};
  unsigned flags = 1;  // to leave the SMs to kernels
};

// A kernel node's attribute.
struct DeviceUpdatable {
  int enabled = 1;
  u64 node = 0;
  u64 padding[6] = {};
};

// An edge between kernels that lets the second start once the first's blocks have all exited, or all started.
struct OverlapEdge {
  static constexpr u8 kBlocksExited = 1, kBlocksStarted = 2;
  u8 from_port = kBlocksExited, to_port = 0, type = 1;
  u8 reserved[5] = {};
};

// By default, a wait is for a value at least this.
struct StreamOp {
  static constexpr int kWrite32 = 2, kWait64 = 4, kWrite64 = 5;
  int operation;
  void* address;
  u64 value;
  unsigned flags = 0;
  u64 padding[2] = {};
};

// Another API's memory or semaphore. The driver owns the descriptor once it has accepted it.
struct MemoryImport {
  static constexpr unsigned kDedicated = 1;
  int type = 1;  // an opaque descriptor
  alignas(8) int fd;
  u64 other_handles = 0;
  u64 bytes;
  unsigned flags;
  unsigned reserved[16] = {};
};

struct MemoryRange {
  u64 offset = 0, bytes;
  unsigned reserved[17] = {};
};

struct SemaphoreImport {
  static constexpr int kBinary = 1, kTimeline = 9;
  int type;
  alignas(8) int fd;
  u64 other_handles = 0;
  unsigned reserved[17] = {};
};

// The parameters of a semaphore's wait or signal.
struct SemaphoreValue {
  u64 value;
  u64 reserved[17] = {};
};

// Each function has the name of its symbol. Device addresses are pointers, which is how the ABI passes them
// anyway.
#define PYSHMEM_CUDA_CALLS(X)                                                                                \
  X(cuGetErrorName, (Result, const char**))                                                                  \
  X(cuDeviceGetAttribute, (int*, int, int))                                                                  \
  X(cuDeviceGetByPCIBusId, (int*, const char*))                                                              \
  X(cuDeviceGetP2PAttribute, (int*, int, int, int))                                                          \
  X(cuFlushGPUDirectRDMAWrites, (int, int))                                                                  \
  X(cuDeviceTotalMem_v2, (size_t*, int))                                                                     \
  X(cuDevicePrimaryCtxRetain, (Context*, int))                                                               \
  X(cuDevicePrimaryCtxRelease_v2, (int))                                                                     \
  X(cuCtxCreate_v2, (Context*, unsigned, int))                                                               \
  X(cuCtxDestroy_v2, (Context))                                                                              \
  X(cuCtxGetCurrent, (Context*))                                                                             \
  X(cuCtxPushCurrent_v2, (Context))                                                                          \
  X(cuCtxPopCurrent_v2, (Context*))                                                                          \
  X(cuCtxRecordEvent, (Context, Event))                                                                      \
  X(cuCtxSynchronize, ())                                                                                    \
  X(cuMemAddressReserve, (char**, size_t, size_t, void*, u64))                                               \
  X(cuMemAddressFree, (char*, size_t))                                                                       \
  X(cuMemCreate, (Allocation*, size_t, const AllocationProperties*, u64))                                    \
  X(cuMemRelease, (Allocation))                                                                              \
  X(cuMemExportToShareableHandle, (void*, Allocation, int, u64))                                             \
  X(cuMemImportFromShareableHandle, (Allocation*, void*, int))                                               \
  X(cuMemGetHandleForAddressRange, (void*, char*, size_t, int, u64))                                         \
  X(cuMemMap, (char*, size_t, size_t, Allocation, u64))                                                      \
  X(cuMemUnmap, (char*, size_t))                                                                             \
  X(cuMemSetAccess, (char*, size_t, const Access*, size_t))                                                  \
  X(cuMemAlloc_v2, (char**, size_t))                                                                         \
  X(cuMemFree_v2, (char*))                                                                                   \
  X(cuMemHostAlloc, (char**, size_t, unsigned))                                                              \
  X(cuMemFreeHost, (char*))                                                                                  \
  X(cuMemHostRegister_v2, (void*, size_t, unsigned))                                                         \
  X(cuMemHostUnregister, (void*))                                                                            \
  X(cuMemHostGetDevicePointer_v2, (char**, void*, unsigned))                                                 \
  X(cuMemcpyHtoDAsync_v2, (void*, const void*, size_t, Stream))                                              \
  X(cuMemcpyDtoHAsync_v2, (void*, const void*, size_t, Stream))                                              \
  X(cuMemcpy2DAsync_v2, (const Copy2D*, Stream))                                                             \
  X(cuMemcpy3DAsync_v2, (const Copy3D*, Stream))                                                             \
  X(cuMemsetD8Async, (void*, u8, size_t, Stream))                                                            \
  X(cuStreamCreate, (Stream*, unsigned))                                                                     \
  X(cuStreamCreateWithPriority, (Stream*, unsigned, int))                                                    \
  X(cuStreamDestroy_v2, (Stream))                                                                            \
  X(cuStreamQuery, (Stream))                                                                                 \
  X(cuStreamSynchronize, (Stream))                                                                           \
  X(cuStreamIsCapturing, (Stream, int*))                                                                     \
  X(cuThreadExchangeStreamCaptureMode, (int*))                                                               \
  X(cuStreamWaitEvent, (Stream, Event, unsigned))                                                            \
  X(cuStreamWaitValue64_v2, (Stream, void*, u64, unsigned))                                                  \
  X(cuStreamBatchMemOp_v2, (Stream, unsigned, StreamOp*, unsigned))                                          \
  X(cuEventCreate, (Event*, unsigned))                                                                       \
  X(cuEventDestroy_v2, (Event))                                                                              \
  X(cuEventRecord, (Event, Stream))                                                                          \
  X(cuEventQuery, (Event))                                                                                   \
  X(cuStreamGetCaptureInfo_v2, (Stream, int*, u64*, void**, const GraphNode**, size_t*))                     \
  X(cuStreamUpdateCaptureDependencies_v2, (Stream, const GraphNode*, const OverlapEdge*, size_t, unsigned))  \
  X(cuGraphKernelNodeSetAttribute, (GraphNode, int, const DeviceUpdatable*))                                 \
  X(cuGraphKernelNodeGetAttribute, (GraphNode, int, DeviceUpdatable*))                                       \
  X(cuGraphLaunch, (GraphExec, Stream))                                                                      \
  X(cuMemRetainAllocationHandle, (Allocation*, void*))                                                       \
  X(cuDeviceGetUuid_v2, (char*, int))                                                                        \
  X(cuImportExternalMemory, (ExternalMemory*, const MemoryImport*))                                          \
  X(cuExternalMemoryGetMappedBuffer, (char**, ExternalMemory, const MemoryRange*))                           \
  X(cuDestroyExternalMemory, (ExternalMemory))                                                               \
  X(cuImportExternalSemaphore, (Semaphore*, const SemaphoreImport*))                                         \
  X(cuWaitExternalSemaphoresAsync, (const Semaphore*, SemaphoreValue*, u32, Stream))                         \
  X(cuSignalExternalSemaphoresAsync, (const Semaphore*, SemaphoreValue*, u32, Stream))                       \
  X(cuDestroyExternalSemaphore, (Semaphore))                                                                 \
  X(cuFuncGetParamInfo, (Function, size_t, size_t*, size_t*))                                                \
  X(cuLaunchKernel, (Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream, \
                     void**, void**))

// These came with CUDA 13, and are null under older drivers.
#define PYSHMEM_NEWER_CUDA_CALLS(X) \
  X(cuMemcpyBatchAsync_v2, (char**, char**, size_t*, size_t, CopyAttributes*, size_t*, size_t, Stream))

[[noreturn]] void raise(const char* symbol, Result result);

// A driver function. Calling it throws on failure; `unchecked` does not.
template <class Signature>
struct Entry;

template <class... Parameters>
struct Entry<Result(Parameters...)> {
  const char* symbol;
  Result (*unchecked)(Parameters...) = nullptr;

  void operator()(Parameters... arguments) const {
    if (const Result result = unchecked(arguments...)) raise(symbol, result);
  }

  // For queries: whether the work has finished.
  bool ready(Parameters... arguments) const {
    const Result result = unchecked(arguments...);
    if (result && result != kNotReady) raise(symbol, result);
    return !result;
  }
};

#define PYSHMEM_DECLARE(symbol, parameters) inline Entry<Result parameters> symbol{#symbol};
PYSHMEM_CUDA_CALLS(PYSHMEM_DECLARE)
PYSHMEM_NEWER_CUDA_CALLS(PYSHMEM_DECLARE)
#undef PYSHMEM_DECLARE

// Finds all of the above, once. CuPy has initialised the driver by then.
void load_driver();

}  // namespace pyshmem::core::cuda
