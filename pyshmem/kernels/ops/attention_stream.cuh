// The data that flows through a block of attention_hopper.cu, and the thread that loads it.
#pragma once

#include "common/tma.cuh"
#include "ops/attention_schedule.cuh"

constexpr int kWidth = WIDTH, kValueWidth = VALUE_WIDTH;  // rounded up to whole panels
constexpr int kTileQueries = TILE_QUERIES, kTileKeys = TILE_KEYS;
constexpr int kStages = 2;  // more are no faster
constexpr int kGroupThreads = 128, kGroupQueries = 64, kWarpQueries = 16;
constexpr int kGroups = kTileQueries / kGroupQueries;  // that compute; one more moves data
constexpr int kWarps = kTileQueries / kWarpQueries;

// As ops/_attention/hopper.py packs it.
struct Problem {
  Schedule schedule;
  Batch<float> lse;
  Batch<const unsigned short> v;
  Grouping grouping;
  int queries, heads, value_width;
  int all_heads;      // of all entries, as the next one counts them too
  int section_heads;  // whose keys and values fit in L2 together
  int quota;          // of key tiles, after which a block makes room for other kernels
  int leaving;        // the blocks that do so. The later ones stay to the end.
  float scale;        // positive, and for powers of two
};
static_assert(sizeof(Problem) == 144);

struct Maps {
  TensorMap y, q, k, v;
};

// A tile of queries of one head.
struct Task {
  int entry, first_query, head;
  int key_tiles;   // zero after the block's last task
  Span nonfinite;  // holds the keys whose values were cleaned although a query sees them
};

// A tile of values that needs masking, on its way to be cleaned.
struct Partial {
  int slot;  // negative after the last
  int first_key, task;
};

using QueryBuffer = Tile<kTileQueries, (kWidth > kValueWidth ? kWidth : kValueWidth)>;
using KeyBuffer = Tile<kTileKeys, kWidth>;
using ValueBuffer = Tile<kTileKeys, kValueWidth>;

struct Shared {
  QueryBuffer q[2];  // a task's result replaces its queries
  KeyBuffer k[kStages];
  ValueBuffer v[kStages];
  Task tasks[2];
  int partial_from[kStages];  // the first key of a tile that needs masking, or else kNoKey
  Ring<2> q_ring;
  Ring<kStages> k_ring, v_ring;
  Partial partials[kStages];
  Barrier landed[kStages];  // in place of `filled`, for those
  Barrier finished[2];      // the result is in q
};
static_assert(sizeof(Shared) == SHARED_BYTES);

// Tasks go by sections of heads, then in the schedule's order of tiles. The short section, if any, is first:
// the last one has to even out the blocks' work.
__device__ inline bool claim(const Problem& p, QueryTile& tile, int& head) {
  const unsigned task = atomicAdd(p.schedule.claimed, 1), tiles = p.schedule.query_tiles;
  if (task >= tiles * p.all_heads) return false;
  const unsigned later_sections = (p.all_heads - 1 - task / tiles) / p.section_heads;
  const int stop_head = p.all_heads - later_sections * p.section_heads;
  const int first_head = max(stop_head - p.section_heads, 0);
  const unsigned index = task - first_head * tiles, heads = stop_head - first_head;
  tile = p.schedule.tiles[index / heads];
  head = first_head + index % heads;
  return true;
}

// A task is claimed only when the last one's keys are all on their way, so that no block hoards work.
__device__ inline void load_tiles(Shared& s, const Problem& p, const Maps& maps) {
  unsigned tasks = 0, steps = 0, partials = 0;
  Corner last{};
  int last_partial_task;
  // Values are used a step after their keys, so they are loaded a step later too.
  const auto load_last_values = [&] {
    if (steps == 0) return;
    const int slot = s.v_ring.await_free(steps - 1);
    Barrier* loaded = &s.v_ring.filled[slot];
    if (last_partial_task >= 0) {
      s.partials[partials % kStages] = {slot, last.token, last_partial_task};
      loaded = &s.landed[partials++ % kStages];
    }
    s.v[slot].load(maps.v, last, *loaded);
  };

  QueryTile tile;
  for (int head; (steps < p.quota || blockIdx.x >= p.leaving) && claim(p, tile, head); ++tasks) {
    const int buffer = s.q_ring.await_free(tasks), entry = unsigned(head) / p.heads;
    head -= entry * p.heads;
    const int key_head = p.grouping.key_head(head), first_query = tile.index * kTileQueries;
    s.tasks[buffer] = {entry, first_query, head, tile.key_tiles, {kNoKey, 0}};
    s.q[buffer].load<kWidth>(maps.q, {entry, first_query, head}, s.q_ring.filled[buffer]);
#pragma unroll 1
    for (int index = 0; index < tile.runs; ++index) {
      const Run run = p.schedule.runs_of(tile.index)[index];
#pragma unroll 1
      for (int key = run.first_key(); key < run.stop_key(); key += kTileKeys, ++steps) {
        const int slot = s.k_ring.await_free(steps);
        s.partial_from[slot] = run.partial() ? key : kNoKey;
        s.k[slot].load(maps.k, {entry, key, key_head}, s.k_ring.filled[slot]);
        load_last_values();
        last = {entry, key, key_head}, last_partial_task = run.partial() ? buffer : -1;
      }
    }
  }
  load_last_values();
  const int buffer = s.q_ring.await_free(tasks);
  s.tasks[buffer].key_tiles = 0;
  s.q_ring.filled[buffer].arrive();
  s.v_ring.await_free(steps);  // and so is an entry of `partials`
  s.partials[partials % kStages].slot = -1;
  s.landed[partials % kStages].arrive();
}
