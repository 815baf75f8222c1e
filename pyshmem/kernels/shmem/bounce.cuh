// A block's use of the bounce slot that has its number. Kernels on other streams use the slots too.
#pragma once

#include <pyshmem/detail/rma/launches.h>

#include <pyshmem/scope.cuh>

namespace pyshmem::core {

// False if the job has failed. `pe` is for the message of a timeout.
__device__ inline bool lock_bounce_slot(const DeviceHandle& handle, Bounce* bounce, int pe) {
  return by_leader<Block>([&] {
    SpinGuard::Spin spin(&handle.state->guard, Awaited::Buffer, pe);
    while (!try_lock(&bounce->locks[blockIdx.x])) {
      if (!spin.again()) return false;
    }
    return true;
  });
}

__device__ inline void unlock_bounce_slot(Bounce* bounce) {
  __syncthreads();
  if (threadIdx.x == 0) unlock(&bounce->locks[blockIdx.x]);
}

}  // namespace pyshmem::core
