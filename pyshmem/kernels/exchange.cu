// Moves rows between PEs for the tensor operations. ops/_workspace.py describes the protocol.
#include <pyshmem/device.cuh>

// `height` lines of `width` bytes, at byte offsets into two buffers.
struct Box {
  long target, target_pitch, source, source_pitch, height, width;
};

template <class Word>
__device__ void copy_words(char* target, const char* source, const Box& box) {
  const long words = box.width / sizeof(Word), threads = long{gridDim.x} * blockDim.x;
  for (long i = long{blockIdx.x} * blockDim.x + threadIdx.x; i < box.height * words; i += threads) {
    const long line = i / words, word = i % words;
    reinterpret_cast<Word*>(target + line * box.target_pitch)[word] =
        reinterpret_cast<const Word*>(source + line * box.source_pitch)[word];
  }
}

// Packs or unpacks messages. Blocks along x share a box; blocks along y take different ones.
extern "C" __global__ void copy_boxes(char* target, const char* source, const Box* boxes, long count) {
  for (long i = blockIdx.y; i < count; i += gridDim.y) {
    const Box box = boxes[i];
    char* to = target + box.target;
    const char* from = source + box.source;
    const long alignment = (long)to | (long)from | box.target_pitch | box.source_pitch | box.width;
    if (alignment % 16 == 0) {
      copy_words<uint4>(to, from, box);
    } else if (alignment % 4 == 0) {
      copy_words<unsigned>(to, from, box);
    } else {
      copy_words<char>(to, from, box);
    }
  }
}

enum Step { kInvite = 1, kSend = 2, kReceive = 4 };

using Flag = unsigned long long;

// Runs `steps` of one round. Every array is indexed by peer, and one block does all the work for a peer.
// A wait returns false once the job has failed; the next blocking host call raises the error.
extern "C" __global__ void __launch_bounds__(512)
    swap_messages(pyshmem::Ctx ctx, char* inbox, const char* outbox, long slot, Flag* invited, Flag* arrived,
                  Flag* epochs, const long* sending, const long* receiving, int steps) {
  using pyshmem::Block, pyshmem::Cmp, pyshmem::Signal;
  const int me = ctx.my_pe(), n = ctx.n_pes();

  if (steps & kInvite && threadIdx.x == 0) {
    for (int pe = blockIdx.x; pe < n; pe += gridDim.x) {
      ++epochs[pe];
      // The kernel that last read this slot has finished, so the invitation needs no fence.
      if (receiving[pe]) ctx.signal(invited + me, epochs[pe], Signal::Set, pe);
    }
  }
  __syncthreads();

  if (steps & kSend) {
    for (int pe = blockIdx.x; pe < n; pe += gridDim.x) {
      if (!sending[pe]) continue;
      if (!ctx.wait_until<Block>(invited + pe, Cmp::Ge, epochs[pe])) return;
      ctx.put_signal<Block>(inbox + me * slot, outbox + pe * slot, sending[pe], arrived + me, epochs[pe],
                            Signal::Set, pe);
    }
  }

  if (steps & kReceive && threadIdx.x == 0) {
    for (int pe = blockIdx.x; pe < n; pe += gridDim.x) {
      if (receiving[pe] && !ctx.wait_until(arrived + pe, Cmp::Ge, epochs[pe])) return;
    }
  }
}
