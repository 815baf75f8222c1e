// The device interface, as a user would call it.
#include <pyshmem/device.cuh>

using namespace pyshmem;
using u64 = unsigned long long;

__device__ long thread() { return blockIdx.x * long{Block::size()} + Block::rank(); }
__device__ int right(Ctx ctx) { return (ctx.my_pe() + 1) % ctx.n_pes(); }
__device__ int left(Ctx ctx) { return (ctx.my_pe() + ctx.n_pes() - 1) % ctx.n_pes(); }

extern "C" __global__ void ring(Ctx ctx, float* dst, const float* src, long n, u64* ready) {
  ctx.put_signal<Block>(dst, src, n, ready, 1, Signal::Add, right(ctx));
  ctx.wait_until(ready, Cmp::Ge, 1ull);
}

// Each scope moves its own `each` bytes: to the right, or from there.
template <class Scope>
__device__ void move(Ctx ctx, char* dst, const char* src, long each, long scope, long how) {
  dst += scope * each, src += scope * each;
  if (how == 0) ctx.put<Scope>(dst, src, each, right(ctx));
  if (how == 1) ctx.put_nbi<Scope>(dst, src, each, right(ctx));
  if (how == 2) ctx.get<Scope>(dst, src, each, right(ctx));
  if (how == 3) ctx.get_nbi<Scope>(dst, src, each, right(ctx));
  if (how == 3) ctx.quiet<Scope>();
}

extern "C" __global__ void bulk(Ctx ctx, char* dst, const char* src, long each, long scope, long how) {
  const long warps = (Block::size() + 31) / 32;
  if (scope == 0) move<Thread>(ctx, dst, src, each, thread(), how);
  if (scope == 1) move<Warp>(ctx, dst, src, each, blockIdx.x * warps + Block::rank() / 32, how);
  if (scope == 2) move<Block>(ctx, dst, src, each, blockIdx.x, how);
}

// Lanes of one warp talk to different PEs.
template <class T>
__device__ void echo(Ctx ctx, T* inbox, const T* values, T* back) {
  const long i = thread(), threads = gridDim.x * long{Block::size()};
  const int pe = i % ctx.n_pes();
  ctx.p(inbox + ctx.my_pe() * threads + i, values[i], pe);
  ctx.quiet();
  back[i] = ctx.g(inbox + ctx.my_pe() * threads + i, pe);
}

extern "C" __global__ void elements(Ctx ctx, void* inbox, const void* values, void* back, long size) {
  if (size == 1) echo(ctx, (char*)inbox, (const char*)values, (char*)back);
  if (size == 2) echo(ctx, (short*)inbox, (const short*)values, (short*)back);
  if (size == 4) echo(ctx, (float*)inbox, (const float*)values, (float*)back);
  if (size == 8) echo(ctx, (double*)inbox, (const double*)values, (double*)back);
  if (size == 16) echo(ctx, (double2*)inbox, (const double2*)values, (double2*)back);
}

template <class T>
__device__ void sequence(Ctx ctx, T* word, const T* v, T* olds) {
  const int pe = right(ctx);
  *olds++ = ctx.atomic_fetch_add(word, v[0], pe);
  *olds++ = ctx.atomic_fetch_min(word, v[1], pe);
  *olds++ = ctx.atomic_fetch_max(word, v[2], pe);
  *olds++ = ctx.atomic_swap(word, v[3], pe);
  *olds++ = ctx.atomic_compare_swap(word, v[4], v[5], pe);
  *olds++ = ctx.atomic_compare_swap(word, v[3], v[5], pe);
  ctx.atomic_set(word, 5, pe);
  ctx.fence();
  ctx.atomic_inc(word, pe);
  ctx.atomic_add(word, 3, pe);
  ctx.fence();
  *olds++ = ctx.atomic_fetch_inc(word, pe);
  if constexpr (T(0.5) == T(0)) {
    *olds++ = ctx.atomic_fetch_or(word, v[6], pe);
    *olds++ = ctx.atomic_fetch_and(word, v[7], pe);
    *olds++ = ctx.atomic_fetch_xor(word, v[8], pe);
  }
  *olds = ctx.atomic_fetch(word, pe);
}

extern "C" __global__ void atomics(Ctx ctx, void* word, const void* v, void* olds, long type) {
  if (type == 0) sequence(ctx, (int*)word, (const int*)v, (int*)olds);
  if (type == 1) sequence(ctx, (unsigned*)word, (const unsigned*)v, (unsigned*)olds);
  if (type == 2) sequence(ctx, (long*)word, (const long*)v, (long*)olds);
  if (type == 3) sequence(ctx, (u64*)word, (const u64*)v, (u64*)olds);
  if (type == 4) sequence(ctx, (float*)word, (const float*)v, (float*)olds);
  if (type == 5) sequence(ctx, (double*)word, (const double*)v, (double*)olds);
}

extern "C" __global__ void tickets(Ctx ctx, int* counter, float* sum, int* drawn) {
  drawn[thread()] = ctx.atomic_fetch_inc(counter, 0);
  if (thread() < 40) ctx.atomic_add(sum, 0.5f, 0);
}

// Block 0 sends stamped payloads to the right, through a window of slots. Block 1 checks those from the left.
extern "C" __global__ void stamps(Ctx ctx, long* slots, long* sources, u64* sent, u64* taken, long rounds,
                                  long window, long width, long how, long* stale) {
  for (long stamp = 1; stamp <= rounds; ++stamp) {
    const long at = stamp % window * width, count = stamp % 2 ? width : 1;
    if (blockIdx.x == 0) {
      if (stamp > window && !ctx.wait_until<Block>(taken, Cmp::Ge, stamp - window)) return;
      for (long i = threadIdx.x; i < count; i += blockDim.x) sources[at + i] = stamp;
      if (how == 0)
        ctx.put_signal_nbi<Block>(slots + at, sources + at, count, sent, stamp, Signal::Set, right(ctx));
      if (how == 1) ctx.put_signal<Block>(slots + at, sources + at, count, sent, 1, Signal::Add, right(ctx));
      if (how == 2) {
        ctx.put_nbi<Block>(slots + at, sources + at, count, right(ctx));
        ctx.fence<Block>();
        if (threadIdx.x == 0) ctx.p(sent, stamp, right(ctx));
      }
    } else {
      if (!ctx.wait_until<Block>(sent, Cmp::Ge, stamp)) return;
      for (long i = threadIdx.x; i < count; i += blockDim.x) {
        if (slots[at + i] != stamp) atomicAdd((u64*)stale, 1);
      }
      __syncthreads();
      if (threadIdx.x == 0 && stamp % (window / 4) == 0) ctx.signal(taken, stamp, Signal::Set, left(ctx));
    }
  }
}

// Where stores reach a PE but atomics take a ring, only the fences keep these in order.
extern "C" __global__ void fences(Ctx ctx, long* words) {
  ctx.atomic_add(words + thread(), 1000, right(ctx));
  ctx.fence();
  ctx.p(words + thread(), 7, right(ctx));
  ctx.fence();
  ctx.atomic_inc(words + thread(), right(ctx));
}

extern "C" __global__ void barriers(Ctx ctx, long* words, long rounds, long* wrong) {
  for (long i = 1; i <= rounds; ++i) {
    if (threadIdx.x == blockDim.x - 1) ctx.p(words + i % 2, i, (ctx.my_pe() + i) % ctx.n_pes());
    if (!ctx.barrier_all<Block>()) return;
    if (threadIdx.x == 1 && words[i % 2] != i) ++*wrong;
  }
}

extern "C" __global__ void queries(Ctx ctx, long* word, long* out) {
  const long* theirs = ctx.ptr(word, right(ctx));
  out[0] = ctx.my_pe(), out[1] = ctx.n_pes(), out[2] = ctx.ok(), out[3] = theirs ? *theirs : -1;
  out[4] = ctx.ptr(word, ctx.my_pe()) == word, out[5] = ctx.ptr(word, -1) || ctx.ptr(out, 0);
  out[6] = ctx.test(word, Cmp::Eq, 10 + ctx.my_pe()), out[7] = ctx.test(word, Cmp::Lt, 0);
}

// Every block waits for the left PE's signal. The first also sends ours, if asked.
extern "C" __global__ void waits(Ctx ctx, u64* signal, long value, long sends) {
  if (sends && thread() == 0) ctx.signal(signal, 1, Signal::Add, right(ctx));
  ctx.wait_until<Block>(signal, Cmp::Ge, value);
}

extern "C" __global__ void slow_fill(long* array, long count, long value, long cycles) {
  for (const long start = clock64(); clock64() - start < cycles;) {
  }
  for (long i = threadIdx.x; i < count; i += blockDim.x) array[i] = value;
}
