// Changes to a graph while a stream captures it.
#pragma once

#include "csrc/common/error.h"
#include "driver.h"

namespace pyshmem::core::cuda {

// The launch that a stream has just captured.
inline GraphNode last_launch(Stream stream) {
  int status;
  const GraphNode* last;
  size_t count;
  cuStreamGetCaptureInfo_v2(stream, &status, nullptr, nullptr, &last, &count);
  if (count != 1) throw_error(ErrorKind::Runtime, "the capture does not end in one launch");
  return *last;
}

// The next kernel that the stream captures must await that launch's end by itself.
inline void overlap_last_launch(Stream stream, const OverlapEdge& edge) {
  const GraphNode last = last_launch(stream);
  cuStreamUpdateCaptureDependencies_v2(stream, &last, &edge, 1, kReplaceDependencies);
}

}  // namespace pyshmem::core::cuda
