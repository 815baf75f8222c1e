#include "copy_order.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

namespace pyshmem::core {
namespace {

using Kind = Request::Kind;

// Larger transfers have nothing to gain.
constexpr u32 kLargest = 128 << 10;

// Bytes that lie in [low, high), and in [column, column + width) modulo a pitch.
struct Box {
  u64 column, low, high;
  u32 width, number;
};

// A stable radix sort on the bits that differ. Few do, so it is several times as fast as one that compares.
void sort_by(std::vector<Box>& boxes, u64 Box::* key) {
  constexpr u64 kDigit = 0xff;
  u64 varying = 0;
  for (const Box& box : boxes) varying |= box.*key ^ boxes[0].*key;
  for (std::vector<Box> sorted; varying; boxes.swap(sorted)) {
    const int shift = std::countr_zero(varying);
    varying &= ~(kDigit << shift);
    std::array<u32, kDigit + 1> starts{};
    for (const Box& box : boxes) ++starts[box.*key >> shift & kDigit];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0u);
    sorted.resize(boxes.size());
    for (const Box& box : boxes) sorted[starts[box.*key >> shift & kDigit]++] = box;
  }
}

// Sorts them, and returns whether they are sure to share no byte.
bool sort_apart(std::vector<Box>& boxes, u64 pitch) {
  sort_by(boxes, &Box::low);
  sort_by(boxes, &Box::column);
  u64 reach = boxes[0].column + boxes[0].width;  // of the columns so far
  for (size_t i = 1; i < boxes.size(); ++i) {
    const Box &last = boxes[i - 1], &next = boxes[i];
    if (next.column == last.column ? next.low < last.high : next.column < reach) return false;
    reach = std::max(reach, next.column + next.width);
  }
  return reach <= boxes[0].column + pitch;
}

struct Bounds {
  explicit Bounds(const std::vector<Box>& boxes)
      : low(std::ranges::min(boxes, {}, &Box::low).low), high(std::ranges::max(boxes, {}, &Box::high).high) {}

  bool overlap(u64 from, u64 to) const { return low < to && from < high; }

  u64 low, high;
};

bool is_small_sheet(const Request& request) {
  const Strides& strides = request.strides;
  return (request.kind == Kind::Write || request.kind == Kind::Read) && request.bytes <= kLargest &&
         request.local.on_gpu() && request.mapped.on_gpu() &&
         (!strides.run || (strides.rows > 1 && request.bytes <= u64{strides.run} * strides.rows));
}

}  // namespace

bool may_move(const Request& first, const Request& request) {
  if (request.fence || !is_small_sheet(first)) return false;
  return request.kind == Kind::Nothing || request.kind == Kind::Atomic ||
         (request.kind == first.kind && is_small_sheet(request) &&
          request.strides.row_pitch == first.strides.row_pitch);
}

std::vector<u32> copy_order(std::span<const Request* const> requests) {
  const Request& first = *requests[0];
  const u32 pitch = first.strides.row_pitch;
  std::vector<Box> remote, local;
  remote.reserve(requests.size()), local.reserve(requests.size());
  std::vector<u32> order;
  for (u32 number = 0; number < requests.size(); ++number) {
    const Request& request = *requests[number];
    if (request.kind != first.kind) {
      order.push_back(number);
      continue;
    }
    const u64 there = u64(request.mapped.address), here = u64(request.local.address);
    remote.push_back({pitch ? there % pitch : 0, there, there + request.span(), request.strides.run, number});
    local.push_back({0, here, here + request.bytes, 0, number});
  }

  const Bounds remote_bounds(remote), local_bounds(local);
  const auto is_in_the_way = [&](u32 number) {
    const u64 word = u64(requests[number]->mapped.address), end = word + requests[number]->bytes;
    return requests[number]->kind == Kind::Atomic &&
           (remote_bounds.overlap(word, end) || local_bounds.overlap(word, end));
  };
  if (remote_bounds.overlap(local_bounds.low, local_bounds.high) || std::ranges::any_of(order, is_in_the_way))
    return {};
  const bool remote_apart = sort_apart(remote, pitch);
  if (first.kind == Kind::Write ? !remote_apart : !sort_apart(local, 0)) return {};

  order.insert(order.begin(), remote.size(), 0);
  std::ranges::transform(remote, order.begin(), &Box::number);
  return order;
}

}  // namespace pyshmem::core
