// One stream of the engine's CUDA context, with only those operations that need no SM. The kernels that
// wait for the engine may hold every SM, or the GPU's whole time slice.
#pragma once

#include <vector>

#include "../cuda/driver.h"
#include "../job/call.h"

namespace pyshmem::core {

// Rows of equal width: `pitch` apart in GPU memory, and back to back in pinned memory.
struct Strip {
  char* address;
  char* staged;
  u64 pitch;
  u32 width, rows;

  // The size of the stream writes that upload it, or 0 if a copy must or is quicker.
  u32 word() const;
};

class GpuLane {
 public:
  // `marker` is a zeroed word of pinned memory. The stream ends with its context.
  explicit GpuLane(u64* marker);

  void download(const Strip& strip);
  // Writes exactly the strip's bytes, after all earlier uploads. No aligned word that is a row is torn.
  void upload(const Strip& strip);

  // Returns a ticket for all that has been asked so far.
  u64 mark();
  void await(Call& call, u64 ticket, int pe) const;

 private:
  void write_word(void* address, u64 value, u32 width);
  void flush_words();
  void upload_rows(char* to, u64 pitch, const char* from, u32 width, u32 rows);

  cuda::Stream stream_;
  u64* const marker_;
  u64 tickets_ = 0;
  bool busy_ = false;  // since the last ticket
  std::vector<cuda::StreamOp> words_;
};

}  // namespace pyshmem::core
