// Puts and gets of a tile: elements of one PE that lie at even steps along up to three axes. The block holds
// them packed, in symmetric memory.
//
// `post_strided` could post them too, but it would take as long again to compile for each new kernel.
#pragma once

#include <pyshmem/detail/mlx5/strided_wqes.h>

#include "posts.cuh"
#include "slots.cuh"

namespace pyshmem::link {

struct Axis {
  u32 extent;
  u64 stride;  // in bytes
};

// Runs of contiguous bytes. Those along the first axis make a sheet.
struct Tile {
  PYSHMEM_FN Tile(char* data, u32 element_bytes, Axis first, Axis second, Axis third)
      : data(data), run(element_bytes), axes{first, second, third} {
    PYSHMEM_UNROLL
    for (int left = 3; left && (axes[0].stride == run || axes[0].extent == 1); --left)
      run *= axes[0].extent, axes[0] = axes[1], axes[1] = axes[2], axes[2] = {1, 0};
  }

  PYSHMEM_FN u32 sheet_bytes() const { return run * axes[0].extent; }

  // How far the `byte`th packed byte lies from `data`.
  PYSHMEM_FN u64 offset(u32 byte) const {
    const u32 sheet = byte / sheet_bytes();
    return byte % run + byte / run % axes[0].extent * axes[0].stride +
           sheet % axes[1].extent * axes[1].stride + sheet / axes[1].extent * axes[2].stride;
  }

  char* data;
  u32 run;
  Axis axes[3];
};

// Posts bytes [begin, end) of the tile, which `packed` holds. Each thread takes a sheet, which is one WQE for
// the engine, or else a run.
PYSHMEM_FN void queue_tile(core::QueueHandle queue, core::Direction direction, const Tile& tile,
                           const char* packed, u32 begin, u32 end) {
  const u32 pitch = tile.axes[0].stride;
  const bool strided = queue.ring->memory.by_engine && core::is_pitch(tile.axes[0].stride, tile.run);
  const u32 share = strided ? tile.sheet_bytes() : tile.run;
  PYSHMEM_NO_UNROLL
  for (u32 number = begin / share + Block::rank(); number <= (end - 1) / share; number += Block::size()) {
    const u32 start = number * share, stop = core::smaller(start + share, end);
    PYSHMEM_NO_UNROLL
    for (u32 from = core::larger(start, begin), bytes; from < stop; from += bytes) {
      const char *there = tile.data + tile.offset(from), *here = packed + (from - begin);
      const u32 room = room_at(queue, there);
      u32 rows = from % tile.run || room < tile.run ? 0 : (stop - from) / tile.run;
      if (rows > 1) rows = core::smaller(rows, (room - tile.run) / pitch + 1);
      bytes = rows > 1 ? rows * tile.run
                       : core::smaller(core::smaller(stop - from, room), tile.run - from % tile.run);
      core::count_bytes(queue, direction, bytes);
      const core::Wqe wqe =
          rows > 1
              ? core::Wqe::strided(direction == core::Direction::Put, core::remote_of(queue, there),
                                   {tile.run, rows, pitch, 0}, queue.state->chunks.local(here).start, bytes)
              : run_wqe(queue, direction, there, here, bytes);
      queue_wqe(queue, wqe, rows > 1 || from + bytes == end ? core::kSignal : 0);
    }
  }
}

// Posts elements [begin, end) of a tile, on a PE that loads and stores do not reach. A get is complete on
// return, and a put is noted in the `parts` records of its slot. The axes come fastest first.
template <core::Direction Dir, class T>
PYSHMEM_FN u64 transfer_tile(const Ctx& ctx, u64 records, u64 parts, u64 packed, u64 begin, u64 end, u64 pe,
                             u64 address, u64 extent0, u64 stride0, u64 extent1, u64 stride1, u64 extent2,
                             u64 stride2) {
  const auto handle = bit_cast<core::DeviceHandle>(ctx);
  const Tile tile(at<char>(address), sizeof(T), {u32(extent0), stride0}, {u32(extent1), stride1},
                  {u32(extent2), stride2});
  const u64 span = sizeof(T) + (extent0 - 1) * stride0 + (extent1 - 1) * stride1 + (extent2 - 1) * stride2;
  Block::sync();
  if (pe >= u64(handle.pes)) return refuse_element(ctx, address, pe);
  if (core::check_symmetric(handle.state, tile.data, span))
    queue_tile(handle.queue(pe), Dir, tile, at<char>(packed), begin * sizeof(T), end * sizeof(T));
  if (Dir == core::Direction::Get) return ctx.quiet<Block>();
  return record_put(handle.queue(pe), records, parts), 1;
}

}  // namespace pyshmem::link
