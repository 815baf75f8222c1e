// The block-scope collectives, as a user would call them.
#include <pyshmem/device.cuh>

using namespace pyshmem;

// `argument` is the root or the operation.
template <class T>
__device__ bool run(Ctx ctx, void* target, const void* source, long count, long call, long argument) {
  const Reduce ops[] = {Reduce::Sum, Reduce::Prod, Reduce::Min, Reduce::Max,
                        Reduce::And, Reduce::Or,   Reduce::Xor, Reduce::Avg};
  T* dst = static_cast<T*>(target);
  const T* src = static_cast<const T*>(source);
  if (call == 0) return ctx.broadcast(dst, src, count, argument);
  if (call == 1) return ctx.fcollect(dst, src, count);
  if (call == 2) return ctx.alltoall(dst, src, count);
  return ctx.reduce(dst, src, count, ops[argument]);
}

// Counts the threads to which the call returned true.
extern "C" __global__ void collective(Ctx ctx, void* dst, const void* src, long count, long call,
                                      long argument, long width, int* succeeded) {
  const bool ok = width == 1   ? run<signed char>(ctx, dst, src, count, call, argument)
                  : width == 4 ? run<float>(ctx, dst, src, count, call, argument)
                               : run<long long>(ctx, dst, src, count, call, argument);
  atomicAdd(succeeded, ok);
}

// Calls follow each other with no __syncthreads: each thread writes one element just before a call, and
// reads another's just after. `a` and `b` have an element for each thread of each PE.
extern "C" __global__ void chain(Ctx ctx, long long* a, long long* b, long long* word, long rounds,
                                 int* wrong) {
  const long me = ctx.my_pe(), n = ctx.n_pes(), threads = Block::size();
  const long mine = Block::rank(), other = threads - 1 - mine;
  int errors = 0;
  for (long round = 1; round <= rounds; ++round) {
    a[mine] = round * mine + me;
    errors += !ctx.reduce(b, a, threads, Reduce::Sum);
    errors += b[other] != n * round * other + n * (n - 1) / 2;

    a[mine] = round + mine * me;
    errors += !ctx.broadcast(b, a, threads, round % n);
    errors += b[other] != round + other * (round % n);

    a[mine] = round - mine + me;
    errors += !ctx.fcollect(b, a, threads);
    for (long pe = 0; pe < n; ++pe) errors += b[pe * threads + other] != round - other + pe;

    for (long pe = 0; pe < n; ++pe) a[pe * threads + mine] = round * pe + mine * me;
    errors += !ctx.alltoall(b, a, threads);
    for (long pe = 0; pe < n; ++pe) errors += b[pe * threads + other] != round * me + other * pe;

    if (other == 0) ctx.p(word, round, (me + 1) % n);
    errors += !ctx.barrier_all<Block>();
    errors += *word != round;
  }
  atomicAdd(wrong, errors);
}
