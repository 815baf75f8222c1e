#include "callbacks.h"

#include <optional>

#include "eager.h"

namespace pyshmem::core {
namespace {

std::optional<Callbacks> registered;

// The references are never dropped, since the core may need them until the process ends.
void register_callbacks(const nb::kwargs& given) {
  const auto type = [&](const char* name) { return nb::object(given[name]).release(); };
  const auto function = [&](const char* name) { return eager(given[name]).release(); };
  registered = {
      .require_array = function("require_array"),
      .check_target = function("check_target"),
      .as_source = function("as_source"),
      .as_bits = function("as_bits"),
      .runs_on_gpu = function("runs_on_gpu"),
      .is_tensor = function("is_tensor"),
      .note_write = function("note_write"),
      .torch_interface = function("torch_interface"),
      .join_streams = function("join_streams"),
      .stream_pointer = function("stream_pointer"),
      .note_wait = function("note_wait"),
      .dense_copy = function("dense_copy"),
      .copy_beside = function("copy_beside"),
      .assign = function("assign"),
      .assign_bits = function("assign_bits"),
      .staged_get = function("staged_get"),
      .start_gpu = function("start_gpu"),
      .reclaim_heaps = function("reclaim_heaps"),
      .flush_files = function("flush_files"),
      .close_files = function("close_files"),
      .main_thread_waits = function("main_thread_waits"),
      .team_type = type("team_type"),
      .index_error = type("index_error"),
      .timeout_error = type("timeout_error"),
      .mismatch_error = type("mismatch_error"),
      .peer_error = type("peer_error"),
      .transport_error = type("transport_error"),
      .kernel_error = type("kernel_error"),
  };
}

}  // namespace

const Callbacks& callbacks() {
  if (!registered) throw std::logic_error("pyshmem._core was used before its callbacks were registered");
  return *registered;
}

void bind_callbacks(nb::module_& module) { module.def("register_callbacks", register_callbacks); }

}  // namespace pyshmem::core
