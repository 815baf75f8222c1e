// Host collectives on GPU arrays. Each block has a channel of its own, and a share of the data.
#include <pyshmem/core/launches.h>

#include <pyshmem/core/folds.cuh>
#include <pyshmem/core/moves.cuh>

using namespace pyshmem;
using namespace pyshmem::core;

namespace {

// In the order of Number.
__device__ const Folder kFolders[] = {
    fold<signed char>,
    fold<short>,
    fold<int>,
    fold<i64>,
    fold<u8>,
    fold<u16>,
    fold<u32>,
    fold<u64>,
    fold<Float16>,
    fold<BFloat16>,
    fold<float>,
    fold<double>,
    fold<Complex<float>>,
    fold<Complex<double>>,
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kCollectiveThreads)
    collective(DeviceHandle handle, const __grid_constant__ CollectiveLaunch job) {
  Channel channel(handle, job.team, blockIdx.x, job.fingerprint);
  switch (job.kind) {
    case Collective::Nothing:
      channel.exchange(0);
      break;
    case Collective::Collect:
      collect_pieces(channel, job.operands, blockIdx.x, gridDim.x);
      break;
    case Collective::Reduce:
    case Collective::ReduceScatter:
      Reduction(channel, job.operands, kFolders[u32(job.number)], job.op, blockIdx.x, gridDim.x)
          .run(job.kind == Collective::ReduceScatter);
      break;
    default:
      move_pieces(channel, job.kind, job.operands, job.root, blockIdx.x, gridDim.x);
  }
}
