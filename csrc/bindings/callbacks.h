// All that the core calls in Python. `import pyshmem` registers the table, and _core.pyi gives its types.
#pragma once

#include "python.h"

namespace pyshmem::core {

struct Callbacks {
  // Operands that are not plain arrays.
  nb::handle require_array, check_target, as_source, as_bits, runs_on_gpu, is_tensor, note_write,
      torch_interface;
  // Streams.
  nb::handle join_streams, stream_pointer, note_wait;
  // Temporary copies.
  nb::handle dense_copy, copy_beside, assign, assign_bits, staged_get;
  // Collective steps that are written in Python.
  nb::handle start_gpu, reclaim_heaps;
  // For the core's own threads.
  nb::handle flush_files, close_files, main_thread_waits;
  // Classes.
  nb::handle team_type, index_error, timeout_error, mismatch_error, peer_error, transport_error, kernel_error;
};

const Callbacks& callbacks();

void bind_callbacks(nb::module_& module);

}  // namespace pyshmem::core
