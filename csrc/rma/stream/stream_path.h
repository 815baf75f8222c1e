// Host calls on the GPU heap. Each is a kernel on the caller's stream that makes the same device calls
// as a user's would.
#pragma once

#include <map>
#include <span>

#include "attendant.h"
#include "collective_plan.h"
#include "csrc/rma/layout.h"
#include "device_context.h"
#include "indexed_plan.h"
#include "stream_log.h"

namespace pyshmem::core {

struct TeamOnStream {
  Members members;
  int slot;
  cuda::Stream previous;  // the stream that took its last collective
};

struct CollectiveOptions {
  // Only with this can the caller learn when the collective has ended. An event costs as much as a small one.
  bool logs = false;
  bool host_counts = false;  // An alltoallv's `sent` and `expected` are in host memory.
};

class StreamPath {
 public:
  using Stream = cuda::Stream;

  // `kernels` are loaded already: a module load can wait for a kernel that waits for this call.
  StreamPath(const DeviceContext& context, TransportManager& transport,
             const std::map<std::string, u64>& kernels);

  // These enqueue, and can be captured in a graph. With `scalar`, the local side is that host value.
  // Some return whether they were captured.
  bool transfer(WaitContext& waiter, Stream stream, const Transfer& transfer, int pe, const Segment* scalar);
  bool update(WaitContext& waiter, Stream stream, char* word, const AtomicCall& atomic, int pe, void* result);
  bool access_by_index(WaitContext& waiter, Stream stream, const IndexedPlan& plan);
  void collective(WaitContext& waiter, Stream stream, const TeamOnStream& team, CollectiveLaunch args,
                  CollectiveOptions options);
  // Orders the streams as a collective does, but launches nothing.
  void follow(WaitContext& waiter, Stream stream, Stream previous);
  bool signal(WaitContext& waiter, Stream stream, const SignalLaunch& signal);
  // Overwrites a result if the job has failed by then.
  void poison_on_failure(WaitContext& waiter, Stream stream, char* result, u64 bytes, u8 filler);
  void enqueue_wait(WaitContext& waiter, Stream stream, const WaitLaunch& wait);
  void enqueue_quiet(WaitContext& waiter, Stream stream);
  void enqueue_barrier(WaitContext& waiter, Stream stream);

  // Launches the backend's kernel `messages`. The device's context must be current.
  void launch_for_messages(cuda::Function kernel, Stream stream, u32 blocks, u32 threads, const char* call,
                           u64 number);

  // Leaves the slot ready for another team. No member may be using this one.
  void forget_team(int slot);

  // Launches a graph behind call number `after` and the work of the `previous` streams. Returns its number.
  u64 replay(WaitContext& waiter, Stream stream, cuda::GraphExec graph, u64 after,
             std::span<const Stream> previous);
  bool finished(WaitContext& waiter, u64 number, bool wait);

  // Enqueues an atomic. Once call `number` has finished, `collect` gives its old value, and frees the slot.
  struct Fetch {
    u64 number;
    u64* slot;
  };
  Fetch start_fetch(WaitContext& waiter, Stream stream, char* word, const AtomicCall& atomic, int pe);
  u64 collect(u64* slot);

  // These wait for the stream's earlier work, and their own.
  u64 fetch(WaitContext& waiter, Stream stream, char* word, const AtomicCall& atomic, int pe);
  u64 peek(WaitContext& waiter, Stream stream, const char* word, u32 width);
  void quiet(WaitContext& waiter, Stream stream);
  void quiet(WaitContext& waiter, Stream stream, const Queue& queue);
  void synchronize(WaitContext& waiter, Stream stream);

  // Waits for all that kernels have rung.
  void drain(WaitContext& waiter, Stream stream);
  // Tries whether kernels can drive the NIC.
  SelfTestMemory self_test(WaitContext& waiter, Stream stream, cuda::Function kernel);

  // Whether all streams' work so far ends within `patience_ns`; 0 waits as long as any wait may.
  bool idle(WaitContext& waiter, u64 timeout_ns);

  // Whether a graph is capturing that stream.
  static bool capturing(Stream stream);

  void fence() { log_.fence(); }
  // Holds a call on the CPU heap back until what was fenced before it is complete.
  void respect_fence(WaitContext& waiter) {
    if (log_.fenced()) [[unlikely]]
      await_fenced(waiter);
  }

  const StreamLog& log() const { return log_; }

  Attendant attendant;

 private:
  class DriverScope;
  class Slot;

  struct Grid {
    Grid(u64 blocks, u32 shared_bytes = 0) : blocks(blocks), shared_bytes(shared_bytes) {}

    u32 blocks, shared_bytes;
  };

  struct TeamState {
    std::optional<TeamLayout> layout;  // from its first collective on
    bool has_list = false;
  };

  template <class... Arguments>
  void launch(cuda::Function kernel, Stream stream, Grid grid, u32 threads, const Arguments&... arguments);
  // For a kernel that waits for other PEs without limit.
  template <class... Arguments>
  void launch_waiting(cuda::Function kernel, Stream stream, Grid grid, u32 threads,
                      const Arguments&... arguments);
  template <class F>
  bool logged(WaitContext& waiter, Stream stream, F enqueue);
  void launch_transfer(Stream stream, TransferLaunch args);
  void launch_atomic(Stream stream, char* word, const AtomicCall& atomic, int pe, void* result);
  void enqueue_time_sliced_barrier(Stream stream);
  void write(Stream stream, void* target, const void* data, u64 bytes);
  const TeamLayout& prepare_team(Stream stream, const TeamOnStream& team, bool captured);
  void await(WaitContext& waiter, Stream stream);
  void await_fenced(WaitContext& waiter);

  const DeviceContext& context_;
  const DeviceHandle& handle_;
  TransportManager& transport_;
  const u32 max_blocks_;
  const cuda::Function transfer_contiguous_, transfer_strided_, transfer_queued_, word_atomic_, word_signal_,
      word_wait_, sync_quiet_, sync_queue_, sync_settle_, sync_barrier_, sync_arrive_, indexed_check_,
      indexed_claim_, indexed_copy_, indexed_update_, indexed_combine_, indexed_post_copies_,
      indexed_post_updates_, write_words_, spoil_;
  // A job in which no team can have a hierarchy does without that kernel.
  std::array<cuda::Function, std::size(kCollectiveKernelNames)> collectives_{};
  std::array<TeamState, kMaxTeams> teams_;  // by slot
  StreamLog log_;

  // Pinned words for results.
  const std::shared_ptr<char> slots_;
  std::mutex slots_mutex_;
  std::vector<u64*> free_slots_;
};

}  // namespace pyshmem::core
