// The kernels that test_commands*.py dispatch. commands_helpers.py has their twins for the CPU.
#include <pyshmem/device.cuh>

extern "C" __global__ void axpy(long* y, const long* x, long a, long n) {
  const long i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}

// Counts the blocks that run, and notes their grid.
extern "C" __global__ void census(unsigned long long* seen) {
  if (threadIdx.x) return;
  atomicAdd(seen, 1);
  seen[1] = gridDim.x, seen[2] = gridDim.y, seen[3] = gridDim.z;
}

// A step of a ring of cells that forgets nothing: a stale halo shows for good.
extern "C" __global__ void mix(unsigned long long* next, const unsigned long long* last) {
  const int i = threadIdx.x + 1;
  next[i] = 3 * last[i - 1] + 5 * last[i] + 7 * last[i + 1] + 1;
}

// Lets the next launch start, and only then writes.
extern "C" __global__ void dawdle(long* x, long value) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  __nanosleep(300'000);
  x[threadIdx.x] = value;
}

extern "C" __global__ void scale(float* x, float factor) { x[threadIdx.x] *= factor; }

extern "C" __global__ void post(pyshmem::Ctx ctx, long* target, const long* source, long n, long pe) {
  ctx.put_nbi<pyshmem::Block>(target, source, n, pe);
}
