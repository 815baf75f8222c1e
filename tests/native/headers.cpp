// Holds what we declare for ourselves to its makers' headers. CHECK_MLX5 and CHECK_CUDA each enable a part.
#include <cstddef>

#define SAME_VALUE(ours, theirs) static_assert(u64(ours) == u64(theirs))
#define SAME_FIELD(Ours, our_field, Theirs, their_field)                      \
  static_assert(offsetof(Ours, our_field) == offsetof(Theirs, their_field) && \
                sizeof(Ours::our_field) == sizeof(Theirs::their_field))

#ifdef CHECK_MLX5
#include <infiniband/mlx5dv.h>
#include <pyshmem/detail/mlx5/ring.h>

#include <cstring>
#include <random>
#include <vector>

#include "expect.h"

namespace pyshmem::core {

SAME_VALUE(kBlockBytes, MLX5_SEND_WQE_BB);
SAME_VALUE(sizeof(Segment), sizeof(mlx5_wqe_ctrl_seg));
SAME_VALUE(sizeof(Segment), sizeof(mlx5_wqe_raddr_seg));
SAME_VALUE(sizeof(Segment), sizeof(mlx5_wqe_atomic_seg));
SAME_VALUE(sizeof(Segment), sizeof(mlx5_wqe_data_seg));
SAME_VALUE(sizeof(AddressVector::segments), sizeof(mlx5_wqe_av));

SAME_VALUE(Opcode::Nop, MLX5_OPCODE_NOP);
SAME_VALUE(Opcode::Write, MLX5_OPCODE_RDMA_WRITE);
SAME_VALUE(Opcode::WriteImmediate, MLX5_OPCODE_RDMA_WRITE_IMM);
SAME_VALUE(Opcode::Read, MLX5_OPCODE_RDMA_READ);
SAME_VALUE(Opcode::CompareSwap, MLX5_OPCODE_ATOMIC_CS);
SAME_VALUE(Opcode::FetchAdd, MLX5_OPCODE_ATOMIC_FA);
SAME_VALUE(Opcode::MaskedSwap, MLX5_OPCODE_ATOMIC_MASKED_CS);
SAME_VALUE(Opcode::MaskedAdd, MLX5_OPCODE_ATOMIC_MASKED_FA);

SAME_VALUE(kControlSignaled, MLX5_WQE_CTRL_CQ_UPDATE);
SAME_VALUE(kControlFence, MLX5_WQE_CTRL_FENCE);
static_assert(kControlFenceModes & MLX5_WQE_CTRL_FENCE);
static_assert(kControlFenceModes & MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE);
static_assert(!(kControlFenceModes & (MLX5_WQE_CTRL_CQ_UPDATE | MLX5_WQE_CTRL_SOLICITED)));
SAME_VALUE(kInlineFlag, MLX5_INLINE_SEG);
SAME_VALUE(kLongAddressFlag, MLX5_EXTENDED_UD_AV);

SAME_VALUE(sizeof(Cqe), sizeof(mlx5_cqe64));
SAME_FIELD(Cqe, byte_count, mlx5_cqe64, byte_cnt);
SAME_FIELD(Cqe, vendor_syndrome, mlx5_err_cqe, vendor_err_synd);
SAME_FIELD(Cqe, syndrome, mlx5_err_cqe, syndrome);
SAME_VALUE(offsetof(Cqe, tail), offsetof(mlx5_cqe64, sop_drop_qpn));
SAME_VALUE(offsetof(Cqe, tail), offsetof(mlx5_err_cqe, s_wqe_opcode_qpn));

SAME_VALUE(CqeKind::Success, MLX5_CQE_REQ);
SAME_VALUE(CqeKind::RequesterError, MLX5_CQE_REQ_ERR);
SAME_VALUE(CqeKind::ResponderError, MLX5_CQE_RESP_ERR);
SAME_VALUE(CqeKind::Empty, MLX5_CQE_INVALID);
SAME_VALUE(kEmptyCqeTail >> 56, MLX5_CQE_INVALID << 4);

SAME_VALUE(Syndrome::LocalLength, MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR);
SAME_VALUE(Syndrome::LocalOperation, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR);
SAME_VALUE(Syndrome::LocalProtection, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR);
SAME_VALUE(Syndrome::Flushed, MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
SAME_VALUE(Syndrome::WindowBind, MLX5_CQE_SYNDROME_MW_BIND_ERR);
SAME_VALUE(Syndrome::BadResponse, MLX5_CQE_SYNDROME_BAD_RESP_ERR);
SAME_VALUE(Syndrome::LocalAccess, MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR);
SAME_VALUE(Syndrome::RemoteInvalidRequest, MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR);
SAME_VALUE(Syndrome::RemoteAccess, MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR);
SAME_VALUE(Syndrome::RemoteOperation, MLX5_CQE_SYNDROME_REMOTE_OP_ERR);
SAME_VALUE(Syndrome::RetriesExhausted, MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR);
SAME_VALUE(Syndrome::ReceiverNotReady, MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR);
SAME_VALUE(Syndrome::RemoteAbort, MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR);

using Bytes = std::vector<u8>;

template <class T>
void append(Bytes& bytes, const T& part, size_t size = sizeof(T)) {
  for (size_t i = 0; i < size; ++i) bytes.push_back(reinterpret_cast<const u8*>(&part)[i]);
}

// One set of inputs, for their encoder and ours.
struct Trial {
  std::mt19937_64& random;
  const KeyedAddress remote{random(), u32(random())}, local{random(), u32(random())};
  const u64 index = random(), dc_key = random();
  const u32 qpn = random() >> 40, dct = random() >> 40;
  const u16 lid = random();
  const u8 service_level = random() % 16, flags = random() & (kControlSignaled | kControlFence);
  const u32 vector_segments = (1 << random() % 3) - 1;  // RC, short or long

  Bytes data(u32 length) const {
    mlx5_wqe_data_seg segment;
    mlx5dv_set_data_seg(&segment, length, local.key, local.address);
    Bytes bytes;
    return append(bytes, segment), bytes;
  }

  Bytes atomic(u64 operand, u64 compare) const {
    Bytes bytes;
    append(bytes, mlx5_wqe_atomic_seg{htobe64(operand), htobe64(compare)});
    for (u8 byte : data(8)) bytes.push_back(byte);
    return bytes;
  }

  // `rest` is what follows the remote address.
  Bytes theirs(u8 opcode, const Bytes& rest, u32 immediate) const {
    mlx5_wqe_ctrl_seg control{};
    const u8 segments = 2 + vector_segments + (rest.size() + 15) / 16;
    mlx5dv_set_ctrl_seg(&control, u16(index), opcode, 0, qpn, flags, segments, 0, htobe32(immediate));
    mlx5_wqe_datagram_seg vector{};
    u8 zeros[16] = {};
    mlx5dv_set_dgram_seg(&vector, dc_key, dct, vector_segments == 3, service_level, 0, lid, zeros, 0, 0, 0,
                         zeros);
    Bytes bytes;
    append(bytes, control);
    append(bytes, vector, 16 * vector_segments);
    append(bytes, mlx5_wqe_raddr_seg{htobe64(remote.address), htobe32(remote.key), 0});
    for (u8 byte : rest) bytes.push_back(byte);
    return bytes;
  }

  void agree(Wqe ours, u8 opcode, const Bytes& rest, u32 immediate = 0) const {
    Segment ring[kMinDepth * kSegmentsPerBlock];
    std::memset(ring, 0xee, sizeof ring);
    BlockInfo block_infos[kMinDepth];
    const auto address = AddressVector::infiniband(dc_key, dct, lid, service_level, vector_segments == 1);
    RingMemory at{};
    at.wqes = ring, at.block_infos = block_infos, at.depth = kMinDepth, at.qpn = qpn;
    at.address = vector_segments ? &address : nullptr;
    if (ours.is_atomic()) ours.set_result_address(local);
    const u64 doorbell = Ring::write(at, index, ours, flags);

    const Bytes expected = theirs(opcode, rest, immediate);
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT(reinterpret_cast<u8*>(ring)[(index * MLX5_SEND_WQE_BB + i) % sizeof ring] == expected[i]);
    }
    EXPECT(std::memcmp(&doorbell, expected.data(), sizeof doorbell) == 0);
  }
};

void compare_wqes(std::mt19937_64& random) {
  const Trial t{random};
  const u32 length = 1 + random() % kMaxMessage, immediate = random();
  const u64 operand = random(), compare = random();
  t.agree(Wqe::write(t.remote, t.local, length), MLX5_OPCODE_RDMA_WRITE, t.data(length));
  t.agree(Wqe::read(t.remote, t.local, length), MLX5_OPCODE_RDMA_READ, t.data(length));
  t.agree(Wqe::write_immediate(t.remote, t.local, length, immediate), MLX5_OPCODE_RDMA_WRITE_IMM,
          t.data(length), immediate);
  t.agree(Wqe::fetch_add(t.remote, operand), MLX5_OPCODE_ATOMIC_FA, t.atomic(operand, 0));
  t.agree(Wqe::compare_swap(t.remote, operand, compare), MLX5_OPCODE_ATOMIC_CS, t.atomic(operand, compare));

  const u32 carried = 1 + random() % kMaxInline;
  Bytes rest;
  append(rest, mlx5_wqe_inl_data_seg{htobe32(carried | MLX5_INLINE_SEG)});
  for (u32 i = 0; i < carried; ++i) rest.push_back(random());
  t.agree(Wqe::write_inline(t.remote, &rest[sizeof(mlx5_wqe_inl_data_seg)], carried), MLX5_OPCODE_RDMA_WRITE,
          rest);
}

void compare_cqes(std::mt19937_64& random) {
  Cqe ours{};
  ours.tail = random();
  const CqeTail tail{ours.tail};
  auto theirs = bit_cast<mlx5_cqe64>(ours);
  EXPECT(tail.owner() == mlx5dv_get_cqe_owner(&theirs));
  EXPECT(u8(tail.kind()) == mlx5dv_get_cqe_opcode(&theirs));
  EXPECT(tail.wqe_index() == be16toh(theirs.wqe_counter));
  EXPECT((u32{tail.opcode()} << 24 | tail.qpn()) == be32toh(theirs.sop_drop_qpn));

  theirs.signature = 0;
  theirs.op_own &= 0xf0 | MLX5_CQE_OWNER_MASK;
  const CqeTail made = CqeTail::make(tail.kind(), tail.owner(), tail.opcode(), tail.qpn(), tail.wqe_index());
  EXPECT(made.bytes == bit_cast<Cqe>(theirs).tail);
}

}  // namespace pyshmem::core

int main() {
  std::mt19937_64 random(5);
  for (int trial = 0; trial < 10'000; ++trial) {
    pyshmem::core::compare_wqes(random);
    pyshmem::core::compare_cqes(random);
  }
}
#endif

#ifdef CHECK_CUDA
#define __CUDA_API_VERSION_INTERNAL  // also declares the older symbols, which the driver keeps for good
#include <cuda.h>

#include <array>

#include "csrc/cuda/driver.h"

namespace pyshmem::core::cuda {

SAME_VALUE(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
SAME_VALUE(kNotReady, CUDA_ERROR_NOT_READY);
SAME_VALUE(kStreamNonBlocking, CU_STREAM_NON_BLOCKING);
SAME_VALUE(kEventNoTiming, CU_EVENT_DISABLE_TIMING);
SAME_VALUE(kHostPortableMapped, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
SAME_VALUE(kHostPortableMapped, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
SAME_VALUE(kAlreadyPinned, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
SAME_VALUE(kHostIoMemory, CU_MEMHOSTREGISTER_IOMEMORY);
SAME_VALUE(kDmaBuf, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
SAME_VALUE(kRdmaWithVirtualMemory, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
SAME_VALUE(kWaitEqual, CU_STREAM_WAIT_VALUE_EQ);
SAME_VALUE(kPosixDescriptor, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
SAME_VALUE(kMultiprocessorCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
SAME_VALUE(kMpsEnabled, CU_DEVICE_ATTRIBUTE_MPS_ENABLED);
SAME_VALUE(kComputeMode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE);
SAME_VALUE(kExclusiveProcess, CU_COMPUTEMODE_EXCLUSIVE_PROCESS);
SAME_VALUE(kRdmaFlushOptions, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
SAME_VALUE(kFlushFromHost, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST);
SAME_VALUE(kRdmaWritesOrdering, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING);
SAME_VALUE(kOrderedForOwner, CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER);
SAME_VALUE(kOrderedForOwner, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
SAME_VALUE(kPeerAccess, CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED);
SAME_VALUE(kPeerAtomics, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED);

SAME_VALUE(sizeof(Location), sizeof(CUmemLocation));
SAME_FIELD(Location, type, CUmemLocation, type);
SAME_FIELD(Location, id, CUmemLocation, id);
SAME_VALUE(Location{}.type, CU_MEM_LOCATION_TYPE_DEVICE);

SAME_VALUE(sizeof(AllocationProperties), sizeof(CUmemAllocationProp));
SAME_FIELD(AllocationProperties, type, CUmemAllocationProp, type);
SAME_FIELD(AllocationProperties, handle_types, CUmemAllocationProp, requestedHandleTypes);
SAME_FIELD(AllocationProperties, location, CUmemAllocationProp, location);
SAME_FIELD(AllocationProperties, windows_only, CUmemAllocationProp, win32HandleMetaData);
SAME_FIELD(AllocationProperties, compression, CUmemAllocationProp, allocFlags.compressionType);
SAME_FIELD(AllocationProperties, rdma_capable, CUmemAllocationProp, allocFlags.gpuDirectRDMACapable);
SAME_VALUE(AllocationProperties{}.type, CU_MEM_ALLOCATION_TYPE_PINNED);

SAME_VALUE(sizeof(Access), sizeof(CUmemAccessDesc));
SAME_FIELD(Access, location, CUmemAccessDesc, location);
SAME_FIELD(Access, flags, CUmemAccessDesc, flags);
SAME_VALUE(Access{}.flags, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);

SAME_VALUE(sizeof(Copy2D), sizeof(CUDA_MEMCPY2D));
#define SAME_SIDE(side, prefix)                                            \
  SAME_FIELD(Copy2D, side.x, CUDA_MEMCPY2D, prefix##XInBytes);             \
  SAME_FIELD(Copy2D, side.y, CUDA_MEMCPY2D, prefix##Y);                    \
  SAME_FIELD(Copy2D, side.memory_type, CUDA_MEMCPY2D, prefix##MemoryType); \
  SAME_FIELD(Copy2D, side.host, CUDA_MEMCPY2D, prefix##Host);              \
  SAME_FIELD(Copy2D, side.address, CUDA_MEMCPY2D, prefix##Device);         \
  SAME_FIELD(Copy2D, side.array, CUDA_MEMCPY2D, prefix##Array);            \
  SAME_FIELD(Copy2D, side.pitch, CUDA_MEMCPY2D, prefix##Pitch)
SAME_SIDE(from, src);
SAME_SIDE(to, dst);
SAME_FIELD(Copy2D, width, CUDA_MEMCPY2D, WidthInBytes);
SAME_FIELD(Copy2D, height, CUDA_MEMCPY2D, Height);
SAME_VALUE(Copy2D::Side{}.memory_type, CU_MEMORYTYPE_UNIFIED);

SAME_VALUE(sizeof(Copy3D), sizeof(CUDA_MEMCPY3D));
#define SAME_3D_SIDE(side, prefix)                                         \
  SAME_FIELD(Copy3D, side.x, CUDA_MEMCPY3D, prefix##XInBytes);             \
  SAME_FIELD(Copy3D, side.memory_type, CUDA_MEMCPY3D, prefix##MemoryType); \
  SAME_FIELD(Copy3D, side.address, CUDA_MEMCPY3D, prefix##Device);         \
  SAME_FIELD(Copy3D, side.pitch, CUDA_MEMCPY3D, prefix##Pitch);            \
  SAME_FIELD(Copy3D, side.height, CUDA_MEMCPY3D, prefix##Height)
SAME_3D_SIDE(from, src);
SAME_3D_SIDE(to, dst);
SAME_FIELD(Copy3D, width, CUDA_MEMCPY3D, WidthInBytes);
SAME_FIELD(Copy3D, height, CUDA_MEMCPY3D, Height);
SAME_FIELD(Copy3D, depth, CUDA_MEMCPY3D, Depth);
SAME_VALUE(Copy3D::Side{}.memory_type, CU_MEMORYTYPE_UNIFIED);

SAME_VALUE(kDeviceUpdatable, CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE);
SAME_VALUE(sizeof(DeviceUpdatable), sizeof(CUkernelNodeAttrValue));
SAME_FIELD(DeviceUpdatable, enabled, CUkernelNodeAttrValue, deviceUpdatableKernelNode.deviceUpdatable);
SAME_FIELD(DeviceUpdatable, node, CUkernelNodeAttrValue, deviceUpdatableKernelNode.devNode);

SAME_VALUE(kReplaceDependencies, CU_STREAM_SET_CAPTURE_DEPENDENCIES);
SAME_VALUE(sizeof(OverlapEdge), sizeof(CUgraphEdgeData));
SAME_FIELD(OverlapEdge, from_port, CUgraphEdgeData, from_port);
SAME_FIELD(OverlapEdge, type, CUgraphEdgeData, type);
SAME_VALUE(OverlapEdge::kBlocksExited, CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC);
SAME_VALUE(OverlapEdge::kBlocksStarted, CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER);
SAME_VALUE(OverlapEdge{}.type, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC);

SAME_VALUE(sizeof(StreamOp), sizeof(CUstreamBatchMemOpParams));
#define SAME_STREAM_OP(member)                                                 \
  SAME_FIELD(StreamOp, operation, CUstreamBatchMemOpParams, member.operation); \
  SAME_FIELD(StreamOp, address, CUstreamBatchMemOpParams, member.address);     \
  SAME_FIELD(StreamOp, value, CUstreamBatchMemOpParams, member.value64);       \
  SAME_FIELD(StreamOp, flags, CUstreamBatchMemOpParams, member.flags)
SAME_STREAM_OP(waitValue);
SAME_STREAM_OP(writeValue);
SAME_VALUE(StreamOp::kWrite32, CU_STREAM_MEM_OP_WRITE_VALUE_32);
SAME_VALUE(StreamOp::kWait64, CU_STREAM_MEM_OP_WAIT_VALUE_64);
SAME_VALUE(StreamOp::kWrite64, CU_STREAM_MEM_OP_WRITE_VALUE_64);
SAME_VALUE(StreamOp{}.flags, CU_STREAM_WAIT_VALUE_GEQ);
SAME_VALUE(StreamOp{}.flags, CU_STREAM_WRITE_VALUE_DEFAULT);

SAME_VALUE(sizeof(MemoryImport), sizeof(CUDA_EXTERNAL_MEMORY_HANDLE_DESC));
SAME_FIELD(MemoryImport, type, CUDA_EXTERNAL_MEMORY_HANDLE_DESC, type);
SAME_FIELD(MemoryImport, fd, CUDA_EXTERNAL_MEMORY_HANDLE_DESC, handle.fd);
SAME_FIELD(MemoryImport, bytes, CUDA_EXTERNAL_MEMORY_HANDLE_DESC, size);
SAME_FIELD(MemoryImport, flags, CUDA_EXTERNAL_MEMORY_HANDLE_DESC, flags);
SAME_VALUE(MemoryImport{}.type, CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD);
SAME_VALUE(MemoryImport::kDedicated, CUDA_EXTERNAL_MEMORY_DEDICATED);

SAME_VALUE(sizeof(MemoryRange), sizeof(CUDA_EXTERNAL_MEMORY_BUFFER_DESC));
SAME_FIELD(MemoryRange, offset, CUDA_EXTERNAL_MEMORY_BUFFER_DESC, offset);
SAME_FIELD(MemoryRange, bytes, CUDA_EXTERNAL_MEMORY_BUFFER_DESC, size);

SAME_VALUE(sizeof(SemaphoreImport), sizeof(CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC));
SAME_FIELD(SemaphoreImport, type, CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC, type);
SAME_FIELD(SemaphoreImport, fd, CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC, handle.fd);
SAME_VALUE(SemaphoreImport::kBinary, CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD);
SAME_VALUE(SemaphoreImport::kTimeline, CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_TIMELINE_SEMAPHORE_FD);

SAME_VALUE(sizeof(SemaphoreValue), sizeof(CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS));
SAME_VALUE(sizeof(SemaphoreValue), sizeof(CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS));
SAME_FIELD(SemaphoreValue, value, CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS, params.fence.value);
SAME_FIELD(SemaphoreValue, value, CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS, params.fence.value);

// The sizes of a function's result and parameters. With another count, the arrays do not even compare.
template <class Signature>
constexpr int kSizes = 0;
template <class Returned, class... Parameters>
constexpr std::array<size_t, 1 + sizeof...(Parameters)> kSizes<Returned(Parameters...)>{
    sizeof(Returned), sizeof(Parameters)...};

#define SAME_CALL(symbol, parameters) \
  static_assert(kSizes<Result parameters> == kSizes<decltype(::symbol)>, #symbol);
PYSHMEM_CUDA_CALLS(SAME_CALL)

#if CUDA_VERSION >= 13000
PYSHMEM_NEWER_CUDA_CALLS(SAME_CALL)
SAME_VALUE(sizeof(CopyAttributes), sizeof(CUmemcpyAttributes));
SAME_FIELD(CopyAttributes, source_order, CUmemcpyAttributes, srcAccessOrder);
SAME_FIELD(CopyAttributes, flags, CUmemcpyAttributes, flags);
SAME_VALUE(CopyAttributes{}.source_order, CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);
SAME_VALUE(CopyAttributes{}.flags, CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE);
#endif

}  // namespace pyshmem::core::cuda
#endif
