#include "attendant.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "csrc/cuda/capture.h"

namespace pyshmem::core {
namespace {

cuda::Stream new_stream() {
  cuda::Stream stream;
  cuda::cuStreamCreateWithPriority(&stream, cuda::kStreamNonBlocking, -1);
  return stream;
}

}  // namespace

Attendant::~Attendant() {
  if (!beside_) return;
  context_.device->clean_up([&] {
    for (const cuda::Stream stream : {beside_, beside_late_, marking_late_, beside_graphs_})
      cuda::cuStreamDestroy_v2.unchecked(stream);
    for (const cuda::Stream stream : branches_) cuda::cuStreamDestroy_v2.unchecked(stream);
    cuda::cuEventDestroy_v2.unchecked(posted_);
    for (const Launch& launch : recent_) {
      for (const cuda::Event event : {launch.begun, launch.ended}) cuda::cuEventDestroy_v2.unchecked(event);
    }
  });
}

void Attendant::start(const AttendingKernels& kernels) {
  const std::lock_guard lock(mutex_);
  if (!beside_) {
    for (cuda::Stream* stream : {&beside_, &beside_late_, &marking_late_, &beside_graphs_})
      *stream = new_stream();
    cuda::cuEventCreate(&posted_, cuda::kEventNoTiming);
    for (Launch& launch : recent_) {
      for (cuda::Event* event : {&launch.begun, &launch.ended})
        cuda::cuEventCreate(event, cuda::kEventNoTiming);
    }
  }
  kernels_ = kernels, held_ = 0;
  std::atomic_ref(*kernels_.marked).store(number_);
  active_ = true;
}

bool Attendant::stop() {
  const std::lock_guard lock(mutex_);
  active_ = false;
  first_unattended_ = count_;
  return in_graphs_;
}

// Every launch is noted, since another stream may post a message while it waits.
Attendant::Launch* Attendant::begin(cuda::Stream stream) {
  const u64 capture = cuda::capture_of(stream);
  std::unique_lock lock(mutex_);
  Launch& launch = recent_[count_++ % recent_.size()];
  launch.stream = stream, launch.capture = capture, launch.unattended = false;
  lock.unlock();
  cuda::cuEventRecord(launch.begun, stream);
  return &launch;
}

void Attendant::end(Launch& launch) {
  const std::lock_guard lock(mutex_);
  if (!active_) return;
  if (launch.capture) {
    in_graphs_ = true;
    const cuda::Stream branch = branch_of(launch.capture);
    attend(launch, branch, launch.stream, Until::MarkOrNoMessage);
    cuda::cuEventRecord(launch.ended, branch);
    cuda::cuStreamWaitEvent(launch.stream, launch.ended, 0);
  } else if (held_) {
    attend(launch, beside_, launch.stream, Until::Mark);
  } else {
    cuda::cuEventRecord(launch.ended, launch.stream);
    launch.unattended = true;
  }
}

void Attendant::attend_other_streams(cuda::Stream stream) {
  const std::lock_guard lock(mutex_);
  if (!branches_.empty()) attend_graphs_late(stream);
  if (cuda::capture_of(stream)) return;
  if (count_ - first_unattended_ > recent_.size()) first_unattended_ = count_ - recent_.size();
  const auto numbers = std::views::iota(first_unattended_, count_);
  auto launches =
      numbers | std::views::transform([&](u64 i) -> Launch& { return recent_[i % recent_.size()]; });
  // The message is behind those on its own stream.
  if (std::ranges::none_of(launches, [&](Launch& each) { return each.unattended && each.stream != stream; }))
    return;
  const cuda::RelaxedCapture relaxed;
  for (Launch& launch : launches) {
    if (!std::exchange(launch.unattended, false) || cuda::cuEventQuery.ready(launch.ended)) continue;
    attend(launch, beside_late_, marking_late_, Until::Mark);
  }
  first_unattended_ = count_;
}

// The block starts once the kernel's have, and ends after it. That needs neither a branch nor a mark, and
// costs a fifth as much.
void Attendant::follow_in_graph(cuda::Stream stream) {
  const std::lock_guard lock(mutex_);
  if (!active_) return;
  in_graphs_ = true;
  cuda::overlap_last_launch(stream, {.from_port = cuda::OverlapEdge::kBlocksStarted});
  enqueue(kernels_.attend, kernels_.threads, stream, Until::LaunchEnds);
}

cuda::Stream Attendant::branch_of(u64 capture) {
  for (const u64 wanted : {capture, u64{0}}) {
    const auto found = std::ranges::find(branches_, wanted, cuda::capture_of);
    if (found != branches_.end()) return *found;
  }
  return branches_.emplace_back(new_stream());
}

// The block follows the post, and nothing follows the block.
void Attendant::attend_graphs_late(cuda::Stream stream) {
  if (cuda::capture_of(stream)) {
    const cuda::GraphNode post = cuda::last_launch(stream);
    enqueue(kernels_.attend, kernels_.threads, stream, Until::AllMarksOrNoMessage);
    return cuda::cuStreamUpdateCaptureDependencies_v2(stream, &post, nullptr, 1, cuda::kReplaceDependencies);
  }
  cuda::cuEventRecord(posted_, stream);
  cuda::cuStreamWaitEvent(beside_graphs_, posted_, 0);
  enqueue(kernels_.attend, kernels_.threads, beside_graphs_, Until::AllMarksOrNoMessage);
}

// The block spans nothing but the launch, since it would keep out a kernel that needs every SM at once.
void Attendant::attend(const Launch& launch, cuda::Stream beside, cuda::Stream marking, Until until) {
  ++number_;
  cuda::cuStreamWaitEvent(beside, launch.begun, 0);
  enqueue(kernels_.attend, kernels_.threads, beside, until);
  // The mark comes second, since it would hold up a hardware queue that the two streams share.
  if (marking != launch.stream) cuda::cuStreamWaitEvent(marking, launch.ended, 0);
  enqueue(kernels_.mark, 1, marking, until);
  std::atomic_ref(*kernels_.marked).store(number_);
}

void Attendant::enqueue(cuda::Function kernel, u32 threads, cuda::Stream stream, Until until) {
  DeviceHandle handle = context_.latest_handle();
  void* parameters[] = {&handle, &kernels_.attendance, &number_, &until};
  cuda::cuLaunchKernel(kernel, 1, 1, 1, threads, 1, 1, 0, stream, parameters, nullptr);
}

}  // namespace pyshmem::core
