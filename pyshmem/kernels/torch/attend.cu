// The kernels of csrc/rma/stream/attendant.h, which move messages while another launch waits for a peer.
#include "torch/progress.cuh"

using namespace pyshmem;
using namespace pyshmem::core;

namespace {

constexpr u32 kMarks = 4096;  // _gpu_mailboxes.py has this too.
constexpr u64 kMarkNs = 100'000'000, kLookNs = 10'000;

// As in attendant.h.
enum class Until : u32 { LaunchEnds, Mark, MarkOrNoMessage, AllMarksOrNoMessage };

// It outlives the mailboxes, as a graph may.
struct Attendance {
  Mailboxes boxes;  // zero while there are none
  u64 unmarked;     // how many launches are under way that a block has attended until MarkOrNoMessage
  u64 marks[kMarks];
};

__device__ bool any_pending(const Mailboxes& boxes) {
  u32 pending = 0;
  for (u32 lane = 0; boxes.lanes && lane < kLanes; ++lane) pending |= load(&lane_of(boxes, lane).pending);
  return pending;
}

// Of a mark and the block that attends its launch, the first to end sets their word, and the second clears
// it.
__device__ void toggle_mark(const DeviceHandle& handle, Attendance& attendance, u64 number, Until until) {
  u64* const word = &attendance.marks[number % kMarks];
  SpinGuard::Spin spin(&handle.state->guard, Awaited::Value, handle.me);
  for (u64 seen; (seen = atomicCAS(word, 0, number)) != number;) {
    if (!seen || !spin.again()) return;  // If it spins, another launch has the word.
  }
  store(word, u64{0});
  if (until == Until::MarkOrNoMessage) atomicAdd(&attendance.unmarked, ~u64{0});
}

__shared__ volatile bool launch_has_ended;

// The deadline is the attended launch's, whose error says more.
__device__ __noinline__ void move_messages(const DeviceHandle& handle, Attendance& attendance, u64 number,
                                           Until until) {
  __shared__ Mailboxes boxes;
  if (threadIdx.x == 0) {
    boxes = attendance.boxes;
    // A message that is posted from now on either is seen here, or sees this launch.
    if (until == Until::MarkOrNoMessage) atomicAdd(&attendance.unmarked, 1), fence(FenceScope::Gpu);
  }
  const u64 start = clock_ns();
  const auto ended = [&] {
    if (until == Until::LaunchEnds) return bool(launch_has_ended);
    if (until == Until::AllMarksOrNoMessage) return !load(&attendance.unmarked);
    // The host launches the mark after this, and cannot while another of its threads waits for all kernels.
    const bool abandoned =
        boxes.status && clock_ns() - start > kMarkNs && load(&boxes.status->marked) < number;
    return load(&attendance.marks[number % kMarks]) == number || abandoned;
  };
  const auto await_work = [&] {
    while (!ended() && handle.state->guard.cached_ok()) {
      if (any_pending(boxes)) return true;
      if (until >= Until::MarkOrNoMessage) break;
      for (const u64 looked = clock_ns(); clock_ns() - looked < kLookNs && !ended();) {
      }
    }
    return false;
  };
  while (by_leader<Workers>(await_work)) Progress(handle, boxes, 0).attend(ended);
  if (threadIdx.x == 0 && (until == Until::Mark || until == Until::MarkOrNoMessage))
    toggle_mark(handle, attendance, number, until);
}

}  // namespace

// One block, with a warp more than the workers.
extern "C" __global__ void __launch_bounds__(kThreads + 32, 1)
    attend(const __grid_constant__ DeviceHandle handle, Attendance* attendance, u64 number, Until until) {
#if __CUDA_ARCH__ >= 900
  if (until == Until::LaunchEnds) {
    if (threadIdx.x == 0) launch_has_ended = false;
    __syncthreads();
    if (threadIdx.x >= kThreads) {
      asm volatile("griddepcontrol.wait;" : : : "memory");
      launch_has_ended = true;
      return;
    }
    // A short launch should not be held up by a look at the messages.
    for (const u64 start = clock_ns(); !launch_has_ended && clock_ns() - start < kLookNs;) {
    }
    if (Workers::all(launch_has_ended)) return;
  }
#endif
  if (threadIdx.x < kThreads) move_messages(handle, *attendance, number, until);
}

// One thread.
extern "C" __global__ void mark(const __grid_constant__ DeviceHandle handle, Attendance* attendance,
                                u64 number, Until until) {
  toggle_mark(handle, *attendance, number, until);
}
