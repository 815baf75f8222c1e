// The kernel that posts a message, withdraws it, waits for it or moves it along.
#include "torch/progress.cuh"

using namespace pyshmem;
using namespace pyshmem::core;

namespace {

// _gpu_mailboxes.py has these too.
enum class Action : int { Send, Receive, Withdraw, Wait, Help };

struct Call {
  Mailboxes boxes;
  Action action;
  int pe;
  Envelope envelope;
  char* data;
  unsigned char* finished;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    messages(const __grid_constant__ DeviceHandle handle, const __grid_constant__ Call call, u64 number) {
  const Action action = call.action;
  const int pe = call.pe;
  const Message message{number, call.envelope, call.data, call.finished};
  if (action == Action::Wait) {
    for (u32 lane = blockIdx.x; lane < kLanes; lane += gridDim.x)
      Progress(handle, call.boxes, lane).wait(pe, number);
    return;
  }
  Progress progress(handle, call.boxes, blockIdx.x);
  if (action == Action::Help) return progress.help();
  if (threadIdx.x != 0) return;
  if (action == Action::Withdraw) return progress.withdraw(number);
  progress.post(action == Action::Send ? Role::Send : Role::Receive, pe, message);
}
