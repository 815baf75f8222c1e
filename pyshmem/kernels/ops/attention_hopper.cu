// One PE's share of attention on Hopper (sm_90a), for 16-bit floats.
//
// In each block, one thread claims tasks and loads their tiles, two or three warpgroups take 64 of a task's
// queries each, and one warp stores the results. Two more clean the values of tiles that need masking. The
// tiles of keys form one stream across tasks, so the tensor cores do not drain between them.
#include "common/wgmma.cuh"
#include "ops/attention_nonfinite.cuh"
#include "ops/softmax.cuh"

// One warpgroup's share of every task.
class ConsumerWarpgroup {
 public:
  __device__ ConsumerWarpgroup(Shared& s, const Problem& p, int group) : s_(s), p_(p), group_(group) {}

  __device__ void run() {
    if (!begin_task()) return;
    if (group_ == kGroups - 1) pass_turn();
    start_scores();
    softmax_scores<0>();
    pack_weights();

    for (;;) {
#pragma unroll 1
      for (int left = key_tiles_ - 1; left > 0; --left) {
        step();
        softmax_.rescale(sums_);
      }
      float norms[2];
      end_task(norms);
      if (!begin_task()) {
        await_turn();
        start_sums();
        pass_turn();
        await_product<0>(sums_);
        return write_result(norms);
      }
      step();  // the new task's first scores, and the old one's last sums
      write_result(norms);
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int warp_row() { return (threadIdx.x - kGroupThreads) / 32 * kWarpQueries; }
  __device__ const Task& task() const { return s_.tasks[tasks_ % 2]; }
  __device__ int query(int row) const { return task().first_query + warp_row() + lane() / 4 + 8 * row; }

  // The warpgroups start their products in turn, so that one's softmax runs beside another's products.
  __device__ void await_turn() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group_), "n"(2 * kGroupThreads) : "memory");
  }

  __device__ void pass_turn() const {
    const int next = group_ == kGroups - 1 ? 0 : group_ + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * kGroupThreads) : "memory");
  }

  __device__ bool begin_task() {
    s_.q_ring.await_filled(tasks_);
    key_tiles_ = uniform(task().key_tiles);
    if (key_tiles_ == 0) return false;
    softmax_ = {};
    asm volatile("prefetch.global.L1 [%0];" ::"l"(p_.schedule.spans + query(lane() % 2)));
    return true;
  }

  // The softmax of one tile of keys starts while the tensor cores sum the values of the one before.
  __device__ void step() {
    start_scores();
    start_sums();
    softmax_scores<1>();
    await_product<0>(sums_);
    if (lane() == 0) s_.v_ring.release(steps_ - 1);
    pack_weights();
  }

  __device__ void start_scores() {
    const Operand q(shared_address(&s_.q[tasks_ % 2]) + group_ * QueryBuffer::offset(kGroupQueries, 0));
    const Operand k(shared_address(&s_.k[s_.k_ring.await_filled(steps_)]));
    await_turn();
    begin_product();
#pragma unroll
    for (int column = 0; column < kWidth; column += 16) {
      multiply_transposed<SCALE_SIGN>(scores_, q.at(QueryBuffer::offset(0, column)),
                                      k.at(KeyBuffer::offset(0, column)), column > 0);
    }
    commit_product();
  }

  __device__ void start_sums() {
    constexpr int kColumns = kValueWidth % 128 ? 64 : 128;  // in one instruction
    const Operand v(shared_address(&s_.v[s_.v_ring.await_filled(steps_ - 1)]));
    begin_product();
#pragma unroll
    for (int key = 0; key < kTileKeys; key += 16) {
#pragma unroll
      for (int column = 0; column < kValueWidth; column += kColumns) {
        multiply_add(reinterpret_cast<float (&)[kColumns / 2]>(sums_[column / 2]), weights_[key / 16],
                     v.at(ValueBuffer::offset(key, column), ValueBuffer::kPanelBytes));
      }
    }
    commit_product();
  }

  template <int kLaterProducts>
  __device__ void softmax_scores() {
    const int partial_from = s_.partial_from[steps_ % kStages];
    const bool partial = __any_sync(~0u, partial_from != kNoKey);
    await_product<kLaterProducts>(scores_);
    pass_turn();
    if (lane() == 0) s_.k_ring.release(steps_);
    if (partial) mask_scores(scores_, p_.schedule.spans + query(0), partial_from);
    softmax_.exponentiate(scores_, p_.scale);
    fence_registers(scores_);
  }

  __device__ void pack_weights() {
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; ++i) weights_[i / 4][i % 4] = pack(scores_[2 * i], scores_[2 * i + 1]);
    ++steps_;
  }

  // Writes the log-sum-exp, and gives the factors for the sums, whose last product is yet to come.
  __device__ void end_task(float (&norms)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = softmax_.total(row);
      norms[row] = total == 0 ? 0 : __fdividef(1, total);
      if (lane() % 4 == 0 && query(row) < p_.queries) {
        *p_.lse.at(task().entry, query(row), task().head) = softmax_.log_sum_exp(row, total, p_.scale);
      }
    }
    ++tasks_;
  }

  // Of the task that has ended.
  __device__ void write_result(const float (&norms)[2]) {
    const int buffer = (tasks_ - 1) % 2;
#pragma unroll
    for (int column = 0; column < kValueWidth; column += 16) {
      const float* sums = sums_ + column / 2;
      const auto pair = [&](int i) {
        return pack(sums[i] * norms[row_of(i)], sums[i + 1] * norms[row_of(i)]);
      };
      s_.q[buffer].write(warp_row(), column, {pair(0), pair(2), pair(4), pair(6)});
    }
    fence_for_tma();
    s_.finished[buffer].arrive();
#pragma unroll
    for (int i = 0; i < kValueWidth / 2; ++i) sums_[i] = 0;
    fence_registers(sums_);
  }

  Shared& s_;
  const Problem& p_;
  const int group_;
  unsigned tasks_ = 0, steps_ = 0;
  int key_tiles_;
  Softmax softmax_;
  float scores_[kTileKeys / 2], sums_[kValueWidth / 2] = {};
  unsigned weights_[kTileKeys / 16][4];
};

// One warp.
__device__ inline void store_results(Shared& s, const Problem& p, const TensorMap& y) {
  for (unsigned tasks = 0;; ++tasks) {
    const int buffer = s.q_ring.await_filled(tasks);
    const Task& task = s.tasks[buffer];
    if (task.key_tiles == 0) return;
    s.finished[buffer].wait(tasks / 2 & 1);
    if (task.nonfinite.start < task.nonfinite.stop) restore_visible(s.q[buffer], p, task);
    __syncwarp();
    if (threadIdx.x % 32 == 0) {
      s.q[buffer].store<kValueWidth>(y, {task.entry, task.first_query, task.head});
      await_reads();
      s.q_ring.release(tasks);
    }
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__((1 + kGroups) * kGroupThreads, 1)
    attention(const __grid_constant__ Maps maps, const __grid_constant__ Problem problem) {
  extern __shared__ Shared shared[];
  Shared& s = *shared;
  if (threadIdx.x == 0) {
    s.q_ring.init(1);
    s.k_ring.init(kWarps);
    s.v_ring.init(kWarps);
    for (Barrier& barrier : s.finished) barrier.init(kGroups * kGroupThreads);
    for (Barrier& barrier : s.landed) barrier.init(1);
    fence_for_tma();
  }
  __syncthreads();

  const int group = uniform(threadIdx.x / kGroupThreads);
  if (group == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kGroups == 2 ? 40 : 32));
    if (threadIdx.x == 0) load_tiles(s, problem, maps);
    if (threadIdx.x / 32 == 1) store_results(s, problem, maps.y);
    if (threadIdx.x >= kGroupThreads - kCleaners) clean_values(s, problem);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kGroups == 2 ? 232 : 160));
    ConsumerWarpgroup(s, problem, group - 1).run();
  }
}
