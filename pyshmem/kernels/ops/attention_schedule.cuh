// Which tiles of keys each tile of queries visits in attention_hopper.cu, and which of those need masking.
#pragma once

#include "ops/attention.cuh"

// Adjacent tiles of keys, which a tile of queries sees either all wholly or all in part.
class alignas(8) Run {
 public:
  __device__ Run(int first_key, int stop_key, bool partial) : start_(first_key | partial), stop_(stop_key) {}

  __device__ int first_key() const { return start_ & ~1; }
  __device__ int stop_key() const { return stop_; }
  __device__ bool partial() const { return start_ & 1; }

 private:
  int start_, stop_;  // Tiles have an even number of keys, which leaves a bit free.
};

struct alignas(16) QueryTile {
  int index, key_tiles, runs;
};

// As ops/_attention/hopper.py packs it. Its tables are one call's scratch memory.
struct Schedule {
  Spans* spans;       // Those past the last query repeat its own, to the end of the tile.
  QueryTile* tiles;   // in the order in which they are worked on
  Run* runs;          // `run_capacity` for each tile of queries
  unsigned* claimed;  // tasks, from zero
  int query_tiles, run_capacity;

  __device__ Run* runs_of(long tile) const { return runs + tile * run_capacity; }
};
