// What the core uses of PyTorch, so that a plain tensor or PyTorch's stream costs a call no Python code.
// _base/tensors.py supplies it, and deals with every case that is not plain.
#pragma once

#include <map>
#include <optional>

#include "csrc/cuda/driver.h"
#include "python.h"

namespace pyshmem::core {

class TorchInterface {
 public:
  // Null until the first tensor has been seen, and for versions of PyTorch that are too old.
  static TorchInterface* get() { return instance_; }
  static void load_if_tensor(nb::handle object);

  // A dense tensor, whose memory holds its values.
  struct Tensor {
    nb::object storage;
    nb::tuple shape, strides;  // in elements
    PyArray_Descr* dtype;
    char* data;
    u64 offset, storage_bytes;  // The offset is in elements.
    int gpu_ordinal;            // negative on the CPU
    bool allocated_by_torch;    // PyTorch then keeps a GPU's memory for the current stream's work.
  };
  std::optional<Tensor> describe(nb::handle object);

  void note_write(nb::handle tensor) const;

  // PyTorch's current stream on a GPU, with the objects that PyTorch and the core take for it.
  struct Stream {
    cuda::Stream pointer;
    nb::object for_torch, for_core;
  };
  Stream current_stream(int ordinal);
  // Whether the program has used a GPU through PyTorch, as far as the core knows.
  bool uses_gpu() const { return !streams_.empty(); }

 private:
  explicit TorchInterface(const nb::dict& parts);
  std::optional<Tensor> read(nb::handle tensor);

  static inline TorchInterface* instance_ = nullptr;

  const nb::object tensor_type_, parameter_type_, strided_, dtypes_, is_tracing_, dispatch_modes_,
      function_modes_, without_function_modes_, increment_version_, raw_stream_, stream_objects_;
  std::map<std::pair<int, cuda::Stream>, Stream> streams_;
};

}  // namespace pyshmem::core
