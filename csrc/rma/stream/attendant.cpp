#include "attendant.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace pyshmem::core {

Attendant::~Attendant() {
  if (!beside_) return;
  context_.device->clean_up([&] {
    for (const cuda::Stream stream : {beside_, beside_in_graphs_, beside_late_, marking_late_})
      cuda::cuStreamDestroy_v2.unchecked(stream);
    for (const Launch& launch : recent_) {
      for (const cuda::Event event : {launch.begun, launch.ended}) cuda::cuEventDestroy_v2.unchecked(event);
    }
  });
}

void Attendant::start(MessageKernel kernel) {
  const std::lock_guard lock(mutex_);
  if (!beside_) {
    for (cuda::Stream* stream : {&beside_, &beside_in_graphs_, &beside_late_, &marking_late_})
      cuda::cuStreamCreateWithPriority(stream, cuda::kStreamNonBlocking, -1);
    for (Launch& launch : recent_) {
      for (cuda::Event* event : {&launch.begun, &launch.ended})
        cuda::cuEventCreate(event, cuda::kEventNoTiming);
    }
  }
  kernel_ = std::move(kernel);
  active_ = true;
}

void Attendant::stop() {
  const std::scoped_lock lock(mutex_, held_mutex_);
  active_ = false;
  first_unattended_ = count_;
  held_.clear();
}

// Outside a graph every launch is noted, since another stream may post a message while it waits.
Attendant::Launch* Attendant::begin(cuda::Stream stream) {
  const u64 capture = cuda::capture_of(stream);
  if (capture && !holds(capture)) return nullptr;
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
    attend(launch, beside_in_graphs_, launch.stream);
    cuda::cuEventRecord(launch.ended, beside_in_graphs_);
    cuda::cuStreamWaitEvent(launch.stream, launch.ended, 0);
  } else if (holds(0)) {
    attend(launch, beside_, launch.stream);
  } else {
    cuda::cuEventRecord(launch.ended, launch.stream);
    launch.unattended = true;
  }
}

u64 Attendant::hold(cuda::Stream stream) {
  const u64 capture = cuda::capture_of(stream);
  const std::lock_guard lock(held_mutex_);
  ++held_[capture];
  return capture;
}

void Attendant::attend_other_streams(cuda::Stream stream) {
  const std::lock_guard lock(mutex_);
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
    attend(launch, beside_late_, marking_late_);
  }
  first_unattended_ = count_;
}

void Attendant::release(u64 capture) {
  const std::lock_guard lock(held_mutex_);
  if (const auto found = held_.find(capture); found != held_.end() && !--found->second) held_.erase(found);
}

bool Attendant::holds(u64 capture) {
  const std::lock_guard lock(held_mutex_);
  return held_.contains(capture);
}

// The block spans nothing but the launch, since it would keep out a kernel that needs every SM at once.
void Attendant::attend(const Launch& launch, cuda::Stream beside, cuda::Stream marking) {
  DeviceHandle handle = context_.latest_handle();
  const auto enqueue = [&](cuda::Stream stream, std::string& call) {
    void* parameters[] = {&handle, call.data(), &number_};
    cuda::cuLaunchKernel(kernel_.function, 1, 1, 1, kernel_.threads, 1, 1, 0, stream, parameters, nullptr);
  };
  ++number_;
  cuda::cuStreamWaitEvent(beside, launch.begun, 0);
  enqueue(beside, kernel_.attend);
  // The mark comes second, since it would hold up a hardware queue that the two streams share.
  if (marking != launch.stream) cuda::cuStreamWaitEvent(marking, launch.ended, 0);
  enqueue(marking, kernel_.mark);
  std::atomic_ref(*kernel_.marked).store(number_);
}

}  // namespace pyshmem::core
