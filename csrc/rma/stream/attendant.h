// Keeps the PyTorch backend's messages moving while a launch waits for other PEs.
//
// A peer may need a message before it joins that launch. A host thread cannot be relied on to move it: CUDA
// blocks them all while one loads a kernel or finds its launch queue full, which lasts as long as the wait.
// So one block attends each such launch, from its beginning until a mark that follows it.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>

#include "device_context.h"

namespace pyshmem::core {

// Its parameters are the device handle, one of these structs, and a number.
struct MessageKernel {
  cuda::Function function;
  u32 threads;
  std::string attend, mark;
  u64* marked;  // in pinned memory, the number of the latest mark that has been launched
};

// All but `active` and `release` need the device's context to be current.
class Attendant {
 public:
  explicit Attendant(const DeviceContext& context) : context_(context) {}
  ~Attendant();

  void start(MessageKernel kernel);
  void stop();
  bool active() const { return active_; }

  // Calls `launch`, which enqueues something that may wait for other PEs.
  template <class F>
  void around(cuda::Stream stream, F launch) {
    Launch* const noted = active_ ? begin(stream) : nullptr;
    launch();
    if (noted) end(*noted);
  }

  // A message is held from its posting until it is finished, or a stream waits for it. `hold` returns the
  // stream's capture, which `release` takes.
  u64 hold(cuda::Stream stream);
  void release(u64 capture);
  // Attends the launches that may be under way on other streams than the one that has just posted.
  void attend_other_streams(cuda::Stream stream);

 private:
  struct Launch {
    cuda::Stream stream;
    cuda::Event begun, ended;
    u64 capture;
    bool unattended;
  };

  Launch* begin(cuda::Stream stream);
  void end(Launch& launch);
  bool holds(u64 capture);
  void attend(const Launch& launch, cuda::Stream beside, cuda::Stream marking);

  const DeviceContext& context_;
  std::atomic<bool> active_ = false;

  std::mutex mutex_;
  MessageKernel kernel_;
  u64 number_ = u64{1} << 62;  // No message has one so high.
  // Attending streams serve launches in order, so those that are attended late need their own.
  cuda::Stream beside_{}, beside_in_graphs_{}, beside_late_{}, marking_late_{};
  std::array<Launch, 1024> recent_{};  // CUDA's launch queue holds no more than these.
  u64 first_unattended_ = 0, count_ = 0;

  std::mutex held_mutex_;    // A thread may hold the other while CUDA blocks it.
  std::map<u64, u32> held_;  // by capture, how many messages
};

}  // namespace pyshmem::core
