// Keeps the PyTorch backend's messages moving while a launch waits for other PEs.
//
// A peer may need a message before it joins that launch. A host thread cannot be relied on to move it: CUDA
// blocks them all while one loads a kernel or finds its launch queue full, which lasts as long as the wait.
// So one block attends each such launch, from its beginning until a mark that follows it. A graph may be
// replayed with any messages pending, so all its launches that wait are attended.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "device_context.h"

namespace pyshmem::core {

// From kernels/torch/attend.cu.
struct AttendingKernels {
  cuda::Function attend, mark;
  u32 threads;
  void* attendance;  // their memory, which lasts as long as the job
  u64* marked;       // in pinned memory, the number of the latest mark that has been launched
  bool overlaps;     // The GPU lets a kernel start before its predecessor in a graph has ended.
};

// All but `active`, `hold` and `release` need the device's context to be current.
class Attendant {
 public:
  explicit Attendant(const DeviceContext& context) : context_(context) {}
  ~Attendant();

  void start(const AttendingKernels& kernels);
  bool stop();  // Returns whether any graph has an attending block.
  bool active() const { return active_; }

  // Calls `launch`, which enqueues one kernel that may wait for other PEs.
  template <class F>
  void around_kernel(cuda::Stream stream, F launch) {
    if (!active_ || !kernels_.overlaps || !cuda::capture_of(stream)) return around(stream, launch);
    launch();
    follow_in_graph(stream);
  }

  // The same for any work.
  template <class F>
  void around(cuda::Stream stream, F launch) {
    Launch* const noted = active_ ? begin(stream) : nullptr;
    launch();
    if (noted) end(*noted);
  }

  // A message that no graph has captured is held from its posting until it is finished, or a stream waits for
  // it.
  void hold() { ++held_; }
  void release() { --held_; }
  // Attends the launches that may be under way on other streams than the one that has just posted.
  void attend_other_streams(cuda::Stream stream);

 private:
  enum class Until : u32 {
    LaunchEnds,  // that of the kernel before it in a graph
    Mark,
    MarkOrNoMessage,      // CUDA may run a graph's branches in turn, so an idle one must not await its mark.
    AllMarksOrNoMessage,  // for a message that may come too late for those branches
  };

  struct Launch {
    cuda::Stream stream;
    cuda::Event begun, ended;
    u64 capture;
    bool unattended;
  };

  Launch* begin(cuda::Stream stream);
  void end(Launch& launch);
  void follow_in_graph(cuda::Stream stream);
  cuda::Stream branch_of(u64 capture);
  void attend_graphs_late(cuda::Stream stream);
  void attend(const Launch& launch, cuda::Stream beside, cuda::Stream marking, Until until);
  void enqueue(cuda::Function kernel, u32 threads, cuda::Stream stream, Until until);

  const DeviceContext& context_;
  std::atomic<bool> active_ = false;
  std::atomic<u32> held_ = 0;

  std::mutex mutex_;
  AttendingKernels kernels_{};
  u64 number_ = 0;
  bool in_graphs_ = false;
  // Attending streams serve launches in order, so those that are attended late need their own.
  cuda::Stream beside_{}, beside_late_{}, marking_late_{}, beside_graphs_{};
  cuda::Event posted_{};
  std::vector<cuda::Stream> branches_;  // one for each capture that is under way
  std::array<Launch, 1024> recent_{};   // CUDA's launch queue holds no more than these.
  u64 first_unattended_ = 0, count_ = 0;
};

}  // namespace pyshmem::core
