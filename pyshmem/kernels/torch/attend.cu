// The kernels of csrc/rma/stream/attendant.h, which move messages while another launch waits for a peer.
#include "torch/progress.cuh"

using namespace pyshmem;
using namespace pyshmem::core;

namespace {

constexpr u32 kMarks = 4096;  // _gpu_mailboxes.py has this too.
constexpr u64 kMarkNs = 100'000'000, kLookNs = 10'000;

// As in attendant.h.
enum class Until : u32 { Mark, MarkOrNoMessage, LaunchEnds };

// It outlives the mailboxes, as a graph may.
struct Attendance {
  Mailboxes boxes;  // zero while there are none
  u64 marks[kMarks];
};

__device__ bool any_pending(const Mailboxes& boxes) {
  u32 pending = 0;
  for (u32 lane = 0; boxes.lanes && lane < kLanes; ++lane) pending |= load(&lane_of(boxes, lane).pending);
  return pending;
}

// Of a mark and the block that attends its launch, the first to end sets their word, and the second clears
// it.
__device__ void toggle_mark(const DeviceHandle& handle, u64* word, u64 number) {
  SpinGuard::Spin spin(&handle.state->guard, Awaited::Value, handle.me);
  while (const u64 seen = atomicCAS(word, 0, number)) {
    if (seen == number) return store(word, u64{0});
    if (!spin.again()) return;  // Another launch has the word.
  }
}

}  // namespace

// One block. The deadline is the attended launch's, whose error says more.
extern "C" __global__ void __launch_bounds__(kThreads + 32, 1)
    attend(const __grid_constant__ DeviceHandle handle, Attendance* attendance, u64 number, Until until) {
  __shared__ Mailboxes boxes;
  __shared__ volatile bool has_ended;
  if (threadIdx.x == 0) has_ended = false;
  __syncthreads();
  if (threadIdx.x >= kThreads) {
#if __CUDA_ARCH__ >= 900
    if (until != Until::LaunchEnds) return;
    asm volatile("griddepcontrol.wait;" : : : "memory");
    has_ended = true;
#endif
    return;
  }
  if (threadIdx.x == 0) boxes = attendance->boxes;

  u64* const mark = &attendance->marks[number % kMarks];
  const u64 start = clock_ns();
  const auto ended = [&] {
    if (until == Until::LaunchEnds) return bool(has_ended);
    // The host launches the mark after this, and cannot while another of its threads waits for all kernels.
    const bool abandoned =
        boxes.status && clock_ns() - start > kMarkNs && load(&boxes.status->marked) < number;
    return load(mark) == number || abandoned;
  };
  // It looks at the lanes only now and then, so that it ends promptly after a short launch.
  const auto await_work = [&] {
    for (u64 looked = clock_ns(); !ended();) {
      if (clock_ns() - looked < kLookNs) continue;
      if (!handle.state->guard.cached_ok()) return false;
      if (any_pending(boxes)) return true;
      if (until == Until::MarkOrNoMessage) return false;
      looked = clock_ns();
    }
    return false;
  };
  while (by_leader<Workers>(await_work)) Progress(handle, boxes, 0).attend(ended);
  if (threadIdx.x == 0 && until != Until::LaunchEnds) toggle_mark(handle, mark, number);
}

// One thread.
extern "C" __global__ void mark(const __grid_constant__ DeviceHandle handle, Attendance* attendance,
                                u64 number) {
  toggle_mark(handle, &attendance->marks[number % kMarks], number);
}
