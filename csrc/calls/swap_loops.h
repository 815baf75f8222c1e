// Many atomics that a NIC lacks, as compare-and-swap loops that share their round trips.
#pragma once

#include <span>

#include "queue.h"

namespace pyshmem::core {

struct SwapLoop {
  char* word;
  u64 value;         // the operand
  u64 expected = 0;  // a guess at first, and then what the word was last seen to hold
};

constexpr size_t kMostSwapLoops = 4096;

// Applies `op` to each word through a NIC's ring, and waits. Loops on one word would each take a round.
void run_swap_loops(Call& call, Queue& queue, const Heap& heap, Atomic op, Word type,
                    std::span<SwapLoop> loops);

}  // namespace pyshmem::core
