#include "layout.h"

#include <pyshmem/detail/mlx5/strided_wqes.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <tuple>

#include "csrc/common/error.h"
#include "csrc/memory/rows.h"

namespace pyshmem::core {
namespace {

constexpr int kMaxDims = 64;  // NumPy's
// A strided WQE of this size costs more to copy than to post, however few its runs.
constexpr u64 kEnoughBytes = 16 << 10;

struct Axis {
  u64 extent;
  i64 stride;
};

// Axes, the fastest first.
struct Axes {
  char* data;
  int count = 0;
  Axis axis[kMaxDims];

  explicit Axes(const View& view) : data(view.data) {
    for (int i = view.ndim - 1; i >= 0; --i) axis[count++] = {u64(view.shape[i]), view.strides[i]};
  }

  // One element, repeated to the shape of `other`.
  void broadcast_to(const Axes& other) {
    for (count = 0; count < other.count; ++count) axis[count] = {other.axis[count].extent, 0};
  }

  // Keeps the first `elements` in C order, if those are a view of their own.
  bool truncate(u64 elements) {
    Axes kept = *this;
    for (int i = 0; i < count; ++i) {
      u64& extent = kept.axis[i].extent;
      if (elements > extent && elements % extent) return false;
      extent = std::min(extent, elements);
      elements /= extent;
    }
    return *this = kept, true;
  }

  // Takes the shape of `other`, if this view has it already or its elements are evenly spaced.
  bool reshape_like(const Axes& other) {
    const auto same = [](Axis a, Axis b) { return a.extent == b.extent; };
    if (std::equal(axis, axis + count, other.axis, other.axis + other.count, same)) return true;
    i64 step = 0;
    for (u64 i = 0, before = 1; i < u64(count); before *= axis[i++].extent) {
      if (before == 1) step = axis[i].stride;
      if (axis[i].extent > 1 && axis[i].stride != step * i64(before)) return false;
    }
    for (count = 0; count < other.count; step *= axis[count++].extent)
      axis[count] = {other.axis[count].extent, step};
    return true;
  }

  void reverse(int i) {
    data += (i64(axis[i].extent) - 1) * axis[i].stride;
    axis[i].stride = -axis[i].stride;
  }

  // Joins what is adjacent in memory.
  void merge_into(Strided& view, u64 itemsize) const {
    view.data = data;
    view.run = itemsize;
    view.rank = 0;
    for (int i = 0; i < count; ++i) {
      const auto [extent, stride] = axis[i];
      const u32 rank = view.rank;
      if (extent == 1) continue;
      if (!rank && stride == i64(view.run)) {
        view.run *= extent;
      } else if (rank && stride == view.stride[rank - 1] * i64(view.extent[rank - 1])) {
        view.extent[rank - 1] *= extent;
      } else if (rank == kMaxRank) {
        throw_error(ErrorKind::Value, "a view may have at most ", kMaxRank, " axes that cannot be merged");
      } else {
        view.extent[rank] = extent;
        view.stride[rank] = stride;
        ++view.rank;
      }
    }
  }
};

// With equal shapes any order of elements will do. The one that ascends through the remote view makes
// the longest runs, and so the fewest WQEs. An axis that only repeats goes last, and of two with one stride,
// as sliding windows have, the longer first.
void follow_remote_memory(Axes& remote, Axes& local) {
  const auto order = [](Axis axis) { return std::tuple(!axis.stride, axis.stride, -i64(axis.extent)); };
  for (int i = 0; i < remote.count; ++i) {
    if (remote.axis[i].stride < 0) remote.reverse(i), local.reverse(i);
    for (int k = i; k && order(remote.axis[k]) < order(remote.axis[k - 1]); --k) {
      std::swap(remote.axis[k], remote.axis[k - 1]);
      std::swap(local.axis[k], local.axis[k - 1]);
    }
  }
}

// A WQE covers the two fastest axes of the merged remote view. Where those are short, two others go first.
// Returns whether it has moved any.
bool choose_wqe_axes(Axes& remote, Axes& local, const Strided& merged, u64 itemsize, u64 enough_runs) {
  const auto runs = [&](u32 inner, u32 outer) -> u64 {
    const u64 rows = merged.extent[inner];
    if (!is_pitch(merged.stride[inner], merged.run)) return 1;
    const u64 plane = (rows - 1) * merged.stride[inner] + merged.run;
    return outer < merged.rank && is_pitch(merged.stride[outer], plane) ? rows * merged.extent[outer] : rows;
  };
  u64 best = runs(0, 1);
  if (best >= enough_runs || best * merged.run >= kEnoughBytes) return false;
  u32 inner = 0, outer = 1;
  for (u32 i = 0; i < merged.rank; ++i) {
    for (u32 k = i + 1; k <= merged.rank; ++k) {
      if (runs(i, k) > best) best = runs(inner = i, outer = k);
    }
  }
  if (inner == 0 && outer == 1) return false;

  // The merged axes are stretches of the others, so products of extents tell which belongs to which.
  int places[kMaxDims];
  u64 elements = 1, limit = merged.run / itemsize;
  for (int i = 0, group = -1; i < remote.count; ++i) {
    if ((elements *= remote.axis[i].extent) > limit) limit *= merged.extent[++group];
    places[i] = group < 0 ? 0 : u32(group) == inner ? 1 : u32(group) == outer ? 2 : 3;
    for (int k = i; k && places[k] < places[k - 1]; --k) {
      std::swap(places[k], places[k - 1]);
      std::swap(remote.axis[k], remote.axis[k - 1]);
      std::swap(local.axis[k], local.axis[k - 1]);
    }
  }
  return true;
}

bool same_shape(const View& a, const View& b) {
  if (a.ndim != b.ndim) return false;
  for (int i = 0; i < a.ndim; ++i) {
    if (a.shape[i] != b.shape[i]) return false;
  }
  return true;
}

u64 count_elements(const View& target, const View& source, const std::optional<i64>& size) {
  const u64 available = source.ndim ? source.count : target.count;
  if (size) {
    if (*size >= 0 && u64(*size) <= std::min(target.count, available)) return *size;
    throw_error(ErrorKind::Value, "size ", *size, " does not fit a source of ", source.count,
                " elements and a target of ", target.count);
  }
  const bool prefix = source.ndim == 1 && target.ndim == 1 && source.count <= target.count;
  if (prefix || !source.ndim || same_shape(target, source)) return available;
  throw_error(ErrorKind::Value, "a source of shape ", source.shape_text(), " does not fit a target of shape ",
              target.shape_text());
}

// Walks a view in pieces, a row at a time. It divides only at the start, since rows may be short.
class Cursor {
 public:
  Cursor(const Strided& view, u64 byte, u64 piece) : at_(view.data + view.offset(byte)) {
    if (!view.rank) {
      axes_[rank_++] = {~u64{0}, i64(piece), 0};
      return;
    }
    if (view.run > piece) axes_[rank_++] = {view.run / piece, i64(piece), byte % view.run / piece};
    u64 index = byte / view.run;
    for (u32 i = 0; i < view.rank; index /= view.extent[i++]) {
      axes_[rank_++] = {view.extent[i], view.stride[i], index % view.extent[i]};
    }
  }

  Row row() const { return {at_, axes_[0].stride}; }
  u64 left_in_row() const { return axes_[0].extent - axes_[0].index; }

  // By no more than the rest of the row.
  void advance(u64 pieces) {
    for (u32 i = 0; i < rank_; ++i, pieces = 1) {
      auto& [extent, stride, index] = axes_[i];
      at_ += i64(pieces) * stride;
      if ((index += pieces) < extent) return;
      at_ -= i64(extent) * stride;
      index = 0;
    }
  }

 private:
  struct Position {
    u64 extent;
    i64 stride;
    u64 index;
  };

  char* at_;
  u32 rank_ = 0;
  Position axes_[kMaxRank + 1];
};

}  // namespace

View::Extent View::strided_extent() const {
  Extent extent{data, data + itemsize};
  for (int i = 0; i < ndim; ++i) (strides[i] < 0 ? extent.low : extent.high) += (shape[i] - 1) * strides[i];
  return extent;
}

std::string View::shape_text() const {
  std::string out = "(";
  for (int i = 0; i < ndim; ++i) out += text(i ? ", " : "", shape[i]);
  return out + (ndim == 1 ? ",)" : ")");
}

void Transfer::plan(const View& target, const View& source, const std::optional<i64>& size, u64 enough_runs) {
  const u64 count = count_elements(target, source, size);
  take_contiguous(target, source, count);
  if (!bytes || (target.contiguous && source.contiguous && source.count >= count)) return;

  Axes to(target), from(source);
  if (!source.ndim) from.broadcast_to(to);
  Axes &there = direction == Direction::Put ? to : from, &here = direction == Direction::Put ? from : to;
  const bool alike =
      (!size && count == target.count) || (there.truncate(count) && here.truncate(count) &&
                                           (here.reshape_like(there) || there.reshape_like(here)));
  if (alike) follow_remote_memory(there, here);
  there.merge_into(remote, target.itemsize);
  if (alike && remote.rank > strided_wqe_rank(remote) && enough_runs &&
      choose_wqe_axes(there, here, remote, target.itemsize, enough_runs)) {
    there.merge_into(remote, target.itemsize);
  }
  here.merge_into(local, target.itemsize);
}

Strided flatten(const View& view) {
  Strided flat;
  Axes(view).merge_into(flat, view.itemsize);
  return flat;
}

void copy_strided(const Strided& to, u64 to_skip, const Strided& from, u64 from_skip, u64 bytes) {
  u64 piece = bytes;
  if (to.rank) piece = std::gcd(piece, std::gcd(to.run, to_skip));
  if (from.rank) piece = std::gcd(piece, std::gcd(from.run, from_skip));
  const auto copy = row_copier(piece);
  if (!bytes) return;
  Cursor writer(to, to_skip, piece), reader(from, from_skip, piece);
  for (u64 left = bytes / piece; left;) {
    const Row target = writer.row(), source = reader.row();
    const u64 count = std::min({writer.left_in_row(), reader.left_in_row(), left});
    if (target.step == i64(piece) && source.step == i64(piece)) {
      copy_bytes(target.first, source.first, count * piece);
    } else {
      copy(target, source, count, piece);
    }
    writer.advance(count);
    reader.advance(count);
    left -= count;
  }
}

// A halo's ghosts share cache lines with the face that their owner is sending meanwhile. Gathering first
// keeps the PEs from taking those lines from each other at every element.
void copy_between_pes(const Strided& to, const Strided& from, u64 bytes) {
  constexpr u64 kMinGathered = 4 << 10, kMaxGathered = 256 << 10;
  const auto sparse = [](const Strided& view) { return view.rank && is_sparse(view.stride[0], view.run); };
  if (bytes < kMinGathered || !sparse(to) || !sparse(from)) return copy_strided(to, 0, from, 0, bytes);
  const u64 size = std::min(bytes, kMaxGathered / to.run * to.run);
  const auto buffer = std::make_unique_for_overwrite<char[]>(size);
  const Strided packed = contiguous(buffer.get(), size);
  for (u64 done = 0; done < bytes; done += size) {
    copy_strided(packed, 0, from, done, std::min(size, bytes - done));
    copy_strided(to, done, packed, 0, std::min(size, bytes - done));
  }
}

}  // namespace pyshmem::core
