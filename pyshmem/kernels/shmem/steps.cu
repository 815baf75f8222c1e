// A command buffer's own commands. One block takes a run of small ones in order, since a graph spends more
// time between two launches than such a command takes. A large fill or copy has a grid to itself.
//
// A run starts with cold caches, so its time depends on the instructions that it fetches. That is why there
// are fast paths.
#include <pyshmem/device.cuh>

using namespace pyshmem;
using namespace pyshmem::core;

// As in _command_buffer/steps.py.
enum class Action : u32 { End, Fill, Copy, Post, Signal, Wait, Quiet, Barrier, SetEvent, AwaitEvent };

struct Step {
  Action action;
  int pe;
  char* target;  // for a Copy, the peer's mapped address
  const char* source;
  u64 bytes;
  u64 value;
  u32 op;  // a Signal or a Cmp
  u32 word;
};

struct Steps {
  Step steps[16];
};

namespace {

// `pattern` is the eight bytes that `target` starts with.
__device__ void fill(char* target, u64 bytes, u64 pattern, u32 rank, u32 threads) {
  const u64 head = smaller(bytes, -reinterpret_cast<u64>(target) % 8), words = (bytes - head) / 8;
  const u64 rotated = head ? pattern >> 8 * head | pattern << (64 - 8 * head) : pattern;
  for (u64 i = rank; i < words; i += threads) reinterpret_cast<u64*>(target + head)[i] = rotated;
  if (rank < head) target[rank] = char(pattern >> 8 * rank);
  if (const u64 at = head + 8 * words + rank; at < bytes) target[at] = char(rotated >> 8 * rank);
}

__device__ void move(char* target, const char* source, u64 bytes, u32 rank, u32 threads) {
  const u64 bits = reinterpret_cast<u64>(target) | reinterpret_cast<u64>(source) | bytes | 16;
  if (likely(bits % 16 == 0)) return copy_units<uint4, 4>(target, source, bytes, rank, threads);
  copy(bits & -bits, target, source, bytes, rank, threads);
}

struct Wait {
  const Ctx& ctx;
  const Step& step;

  template <class T>
  __device__ bool operator()(T) const {
    return ctx.wait_until(reinterpret_cast<const T*>(step.target), Cmp(step.op), bit_cast<T>(step.value));
  }
};

// Polls for some microseconds, with no branch on the comparison.
__device__ bool signal_arrives(const Step& step) {
  // For each Cmp, from the right: whether it holds of a word that is greater, equal, less.
  const u32 accepted = 0b011'001'110'100'101'010 >> 3 * step.op;
#pragma unroll 1
  for (int poll = 0; poll < 64; ++poll) {
    const u64 seen = load_acquire(reinterpret_cast<const u64*>(step.target));
    if (accepted >> ((seen >= step.value) + (seen > step.value)) & 1) return true;
  }
  return false;
}

// Does the commonest steps, if it can, without the jumps of `run_step`.
__device__ bool try_fast_path(const DeviceHandle& handle, const Step& step, bool healthy) {
  if (step.action == Action::Signal && !handle.rings) {
    u64* word = handle.peer_ptr(step.pe, reinterpret_cast<u64*>(step.target));
    Signal(step.op) == Signal::Set ? store(word, step.value) : void(add_to_peer(word, step.value));
    return true;
  }
  return step.action == Action::Wait && healthy && Word(step.word) == Word::Uint64 && !handle.needs_flush &&
         signal_arrives(step);
}

// One thread's part in a step, once the block has done the earlier ones. False if the job has failed.
__device__ bool run_step(const DeviceHandle& handle, const Step& step) {
  const Ctx ctx(handle);
  SpinGuard* const guard = &handle.state->guard;
  switch (step.action) {
    case Action::Post:  // The Signal that follows completes it, which saves a round trip.
      ctx.put_nbi(step.target, step.source, step.bytes, step.pe);
      return true;
    case Action::Signal:
      ctx.signal(reinterpret_cast<u64*>(step.target), step.value, Signal(step.op), step.pe);
      return !handle.rings || complete_ring(handle.queue(step.pe));
    case Action::Wait:
      return with_type(Word(step.word), Wait{ctx, step});
    case Action::Quiet:
      return ctx.quiet();
    case Action::Barrier:
      return ctx.barrier_all();
    case Action::SetEvent:
      fence(FenceScope::System);
      store(reinterpret_cast<u32*>(step.target), u32(step.value));
      return true;
    default:
      for (SpinGuard::Spin spin(guard, Awaited::Event, 0);
           !load_acquire(reinterpret_cast<u32*>(step.target));) {
        if (!spin.again()) return false;
      }
      return true;
  }
}

}  // namespace

extern "C" __global__ void __launch_bounds__(512)
    steps(DeviceHandle handle, const __grid_constant__ Steps run) {
#ifdef DIRECT  // Without the queue pairs' code, it is less than half the size.
  handle.rings = nullptr;
  handle.needs_flush = 0;
#endif
#if __CUDA_ARCH__ >= 900  // It may have started before the last kernel's end.
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
  const u32 rank = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  const bool healthy = handle.state->guard.cached_ok();  // once, since each wait empties the cache
  // The end of an earlier kernel has released its stores to this GPU alone.
  bool wrote = handle.fence_scope != FenceScope::Gpu;
#pragma unroll 1
  for (const Step& step : run.steps) {
    if (step.action == Action::End) return;
    // Whoever sees this step's effect must see the last one's. A wait has none, so the stores land meanwhile.
    const bool waits = step.action == Action::Wait;
    if (wrote && !waits) by_leader<Block>([&] { return fence(handle.fence_scope), true; });
    wrote = waits ? wrote : step.action != Action::AwaitEvent;
    if (step.action == Action::Fill) {
      fill(step.target, step.bytes, step.value, rank, threads);
    } else if (step.action == Action::Copy) {
      move(step.target, step.source, step.bytes, rank, threads);
    } else if (!by_leader<Block>(
                   [&] { return likely(try_fast_path(handle, step, healthy)) || run_step(handle, step); })) {
      return;
    }
  }
}
