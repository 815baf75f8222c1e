// Moves regions between PEs for the tensor operations. ops/_exchange/plan.py writes each block's program, and
// ops/_exchange/workspace.py describes the protocol.
#include <pyshmem/device.cuh>

using pyshmem::Block, pyshmem::Cmp, pyshmem::core::DeviceHandle;
using Flag = unsigned long long;

constexpr int kDepth = 2, kRank = 3, kArrays = 18, kInFlight = 4;
constexpr long kSlot = -1;

struct Side {
  long array, offset, strides[kRank];
};

struct Box {
  long width, lines[kRank];
  Side source, target;
};

enum Action : long { kCopy, kSend, kReceive };

struct Step {
  Action action;
  long peer, pe, size, first_box, end_box;
};

enum Counter { kArrived, kFreed, kSent, kReceived };

struct ExchangeArgs {
  Flag* flags;
  char *inbox, *outbox;
  long lanes, slot_bytes, me, members;
  const long* first_steps;  // of each lane
  const Step* steps;
  const Box* boxes;
  char* arrays[kArrays];

  __device__ Flag* flag(Counter which, long peer) const {
    return flags + (which * members + peer) * lanes + blockIdx.x;
  }
  __device__ char* slot(char* box, long peer, Flag message) const {
    return box + ((peer * lanes + blockIdx.x) * kDepth + message % kDepth) * slot_bytes;
  }
};

// A box fits a slot, so its units can be counted in 32 bits. Few blocks are at work, so each thread keeps
// several loads in flight.
template <class Unit>
__device__ void copy_units(char* to, const char* from, const Box& box) {
  const unsigned width = box.width / sizeof(Unit), inner = box.lines[2], middle = box.lines[1];
  const unsigned count = width * inner * middle * box.lines[0];
  const auto offset = [&](const Side& side, unsigned i) -> long {
    if (count == width) return i * sizeof(Unit);
    const unsigned line = i / width;
    const long column = i % width * sizeof(Unit);
    if (count == width * inner) return line * side.strides[2] + column;
    const unsigned plane = line / inner;
    return plane / middle * side.strides[0] + plane % middle * side.strides[1] +
           line % inner * side.strides[2] + column;
  };
  for (unsigned first = threadIdx.x; first < count; first += kInFlight * blockDim.x) {
    Unit held[kInFlight];
#pragma unroll
    for (unsigned k = 0, i = first; k < kInFlight; ++k, i += blockDim.x) {
      if (i < count) held[k] = __ldcg(reinterpret_cast<const Unit*>(from + offset(box.source, i)));
    }
#pragma unroll
    for (unsigned k = 0, i = first; k < kInFlight; ++k, i += blockDim.x) {
      if (i < count) __stcg(reinterpret_cast<Unit*>(to + offset(box.target, i)), held[k]);
    }
  }
}

__device__ __noinline__ void copy_boxes(const ExchangeArgs& args, long first, long end, char* slot) {
  for (long i = first; i < end; ++i) {
    const Box box = args.boxes[i];
    const auto start = [&](const Side& side) {
      return (side.array == kSlot ? slot : args.arrays[side.array]) + side.offset;
    };
    char *to = start(box.target), *from = start(box.source);
    long alignment = reinterpret_cast<long>(to) | reinterpret_cast<long>(from) | box.width;
    for (int axis = 0; axis < kRank; ++axis) alignment |= box.source.strides[axis] | box.target.strides[axis];
    if (alignment % 16 == 0) {
      copy_units<uint4>(to, from, box);
    } else if (alignment % 4 == 0) {
      copy_units<unsigned>(to, from, box);
    } else if (alignment % 2 == 0) {
      copy_units<unsigned short>(to, from, box);
    } else {
      copy_units<char>(to, from, box);
    }
  }
}

// A put with a signal, for flags that have one writer.
struct FlagWriter : pyshmem::core::Router {
  __device__ explicit FlagWriter(const DeviceHandle& handle) : Router(handle) {}

  __device__ void put_with_flag(char* to, const char* from, long bytes, Flag* flag, Flag value,
                                int pe) const {
    using namespace pyshmem::core;
    if (!transfer<Block>(Direction::Put, to, from, bytes, pe, kDefer) || threadIdx.x != 0) return;
    if (handle_.peer_ptr(pe, flag)) fence(handle_.fence_scope);
    set_flag(flag, value, pe, kSignalIfIdle);
  }
};

// A wait returns false once the job has failed; the next blocking host call raises the error.
extern "C" __global__ void __launch_bounds__(1024)
    exchange(DeviceHandle handle, const __grid_constant__ ExchangeArgs args) {
  const pyshmem::Ctx ctx(handle);
  for (long i = args.first_steps[blockIdx.x]; i < args.first_steps[blockIdx.x + 1]; ++i) {
    const Step step = args.steps[i];
    if (step.action == kCopy) {
      copy_boxes(args, step.first_box, step.end_box, nullptr);
      continue;
    }
    const bool sends = step.action == kSend;
    const int pe = step.pe;
    Flag* done = args.flag(sends ? kSent : kReceived, step.peer);
    const Flag message = *done;
    const Flag awaited = sends ? max(message + 1, Flag{kDepth}) - kDepth : message + 1;
    if (!ctx.wait_until<Block>(args.flag(sends ? kFreed : kArrived, step.peer), Cmp::Ge, awaited)) return;
    if (threadIdx.x == 0) *done = message + 1;

    char* inbox = args.slot(args.inbox, sends ? args.me : step.peer, message);
    char* mapped = sends ? ctx.ptr(inbox, pe) : inbox;
    char* outbox = args.slot(args.outbox, step.peer, message);
    copy_boxes(args, step.first_box, step.end_box, mapped ? mapped : outbox);
    FlagWriter(handle).put_with_flag(inbox, outbox, mapped ? 0 : step.size,
                                     args.flag(sends ? kArrived : kFreed, args.me), message + 1, pe);
  }
}
