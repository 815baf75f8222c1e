// One stream of the engine's CUDA context, with only those operations that need no SM. The kernels that
// wait for the engine may hold every SM, or the GPU's whole time slice.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "csrc/cuda/driver.h"
#include "csrc/memory/regions.h"

namespace pyshmem::core {

// A 1-D, 2-D or 3-D copy: rows of equal width, and planes of such rows. They lie apart at `place`, and back
// to back in pinned memory.
struct CopyDesc {
  static constexpr u64 kMaxPitch = 1 << 30;  // The driver refuses much more.

  MappedAddress place;
  char* staged;
  u32 width, rows = 1, planes = 1;
  u64 pitch = 0, plane_pitch = 0;

  u64 bytes() const { return u64{width} * rows * planes; }
  bool is_row() const { return rows == 1 && planes == 1; }
  const char* end() const { return place.address + (planes - 1) * plane_pitch + (rows - 1) * pitch + width; }
  // The size of the stream writes that upload it, or 0 if a copy must or is quicker.
  u32 word() const;

  template <class F>
  void for_each_row(F f) const {
    char* packed = staged;
    for (u64 plane = 0; plane < planes; ++plane) {
      for (u64 row = 0; row < rows; ++row, packed += width)
        f(place.address + plane * plane_pitch + row * pitch, packed);
    }
  }
};

// Replaces pieces that follow each other at a constant distance by one 2-D copy, which makes a column one
// copy. So too with 2-D pieces that lie one below another.
void join_rows(std::vector<CopyDesc>& descs);

class CopyStream {
 public:
  static constexpr u32 kMaxTickets = 8;  // that may be awaited at once

  // `marker` is a zeroed word of pinned memory. The stream and its events end with their context.
  CopyStream(u64* marker, bool under_mps);

  // The copies of one call run in any order, and after those of earlier calls.
  void download(std::span<const CopyDesc> descs);
  // Writes exactly the bytes described. No aligned word that is a row is torn.
  void upload(std::span<const CopyDesc> descs);

  // Returns a ticket for all that has been asked so far.
  u64 mark();
  bool has_reached(u64 ticket);
  // Throws if the stream has failed.
  void check() const { cuda::cuStreamQuery.ready(stream_); }

 private:
  void copy_rows(const CopyDesc& desc, bool to_gpu);
  void upload_row(char* to, char* from, u32 bytes);
  void add_to_batch(const CopyDesc& desc);
  void flush_batch(bool to_gpu);
  void write_word(void* address, u64 value, u32 width);
  void flush_words();

  cuda::Stream stream_;
  u64* const marker_;
  const bool under_mps_;
  u64 tickets_ = 0, reached_ = 0;
  bool busy_ = false;  // since the last ticket
  struct Ticket {
    cuda::Event event;
    bool by_marker;
  };
  std::array<Ticket, kMaxTickets> outstanding_{};
  std::vector<cuda::StreamOp> words_;
  // A batch of copies.
  std::vector<char*> on_gpu_, staged_;
  std::vector<size_t> sizes_;
};

}  // namespace pyshmem::core
