// Turns a mask into a schedule for attention_hopper.cu. The host plans nothing, so any call may bring a new
// one.
#include "ops/attention_schedule.cuh"

constexpr int kWarps = 4, kMaxTileQueries = 192;
// Neighbouring queries share keys, so tiles are reordered only within bands of this many.
constexpr int kBand = 256;

struct Problem {
  Mask mask;
  Schedule schedule;
  int queries, keys, tile_queries, tile_keys;
};
static_assert(sizeof(Problem) == 96);

// A warp takes a tile of queries. The last ones go first, since under a causal mask they have the most to do.
extern "C" __global__ void __launch_bounds__(32 * kWarps) find_runs(const __grid_constant__ Problem p) {
  const int lane = threadIdx.x % 32, place = blockIdx.x * kWarps + threadIdx.x / 32;
  if (place >= p.schedule.query_tiles) return;
  QueryTile tile{p.schedule.query_tiles - 1 - place, 0, 0};
  Spans own[kMaxTileQueries / 32];
#pragma unroll
  for (int i = 0; i < kMaxTileQueries / 32; ++i) {
    const int query = tile.index * p.tile_queries + (32 * i + lane) % p.tile_queries;
    own[i] = p.schedule.spans[query] = p.mask.spans_of(min(query, p.queries - 1), p.keys);
  }
  const auto least = [&](auto value) {
    int result = kNoKey;
#pragma unroll
    for (const Spans& spans : own) result = min(result, value(spans));
    return __reduce_min_sync(~0u, result);
  };
  const auto tile_start = [&](int key) { return key / p.tile_keys * p.tile_keys; };

  // Queries that see nothing still get their zeros, by visiting the keys before the first.
  Run run(-p.tile_keys, 0, true);
  for (int key; (key = least([&](Spans spans) { return spans.next(run.stop_key()); })) != kNoKey;) {
    key = tile_start(key);
    const int all_see_until = tile_start(least([&](Spans spans) { return spans.next_hidden(key); }));
    const bool partial = all_see_until == key;
    const bool continues = tile.runs && key == run.stop_key() && partial == run.partial();
    run = Run(continues ? run.first_key() : key, partial ? key + p.tile_keys : all_see_until, partial);
    tile.key_tiles += (run.stop_key() - key) / p.tile_keys;
    tile.runs += !continues;
    if (lane == 0) p.schedule.runs_of(tile.index)[tile.runs - 1] = run;
  }
  if (lane > 0) return;
  if (!tile.runs) *p.schedule.runs_of(tile.index) = run, tile.key_tiles = tile.runs = 1;
  p.schedule.tiles[place] = tile;
  if (place == 0) *p.schedule.claimed = 0;
}

// A block takes a band of tiles, and puts the longest first.
extern "C" __global__ void __launch_bounds__(kBand) sort_tiles(const __grid_constant__ Problem p) {
  __shared__ int lengths[kBand];
  QueryTile* const band = p.schedule.tiles + blockIdx.x * kBand;
  const int own = threadIdx.x, count = min(p.schedule.query_tiles - int(blockIdx.x) * kBand, kBand);
  const QueryTile tile = own < count ? band[own] : QueryTile{};
  lengths[own] = tile.key_tiles;
  __syncthreads();
  int place = 0;
  for (int other = 0; other < count; ++other) place += lengths[other] + (other < own) > tile.key_tiles;
  if (own < count) band[place] = tile;
}
