#include "runtime.h"

namespace pyshmem::core {

// A program that never calls quiet must not keep every operand for ever.
constexpr size_t kMostHeld = 4096;

void Runtime::hold_for_rings(const char* name, nb::handle operand) {
  held_for_rings.push_back(nb::borrow(operand));
  if (held_for_rings.size() < kMostHeld) return;
  const u64 held = released_ + held_for_rings.size();
  run(name, [&](Call& call) { job.host.quiet(call); });
  release(held);
}

void Runtime::hold_for_streams(nb::handle operand) {
  held_for_streams.emplace_back(job.gpu->path.log().latest(), nb::borrow(operand));
  release(released_);
}

// Dropping an object can run any Python code, so the lists are put in order first.
void Runtime::release(u64 held) {
  std::vector<nb::object> dropped;
  if (held > released_) {
    const auto end = held_for_rings.begin() + (held - released_);
    dropped.assign(std::move_iterator(held_for_rings.begin()), std::move_iterator(end));
    held_for_rings.erase(held_for_rings.begin(), end);
    released_ = held;
  }
  while (!held_for_streams.empty() && held_for_streams.front().first <= job.gpu->path.log().finished()) {
    dropped.push_back(std::move(held_for_streams.front().second));
    held_for_streams.pop_front();
  }
}

nb::dict counters_dict(const Counters& counters) {
  nb::dict out;
  out["wqes"] = counters.wqes;
  out["doorbells"] = counters.doorbells;
  out["cqes"] = counters.cqes;
  out["quiets"] = counters.quiets;
  out["bytes_put"] = counters.bytes_put;
  out["bytes_got"] = counters.bytes_got;
  return out;
}

void Current::set(nb::handle runtime) {
  const nb::object previous = nb::steal(object_);
  pointer_ = runtime.is_none() ? nullptr : nb::cast<Runtime*>(runtime);
  object_ = pointer_ ? runtime.inc_ref().ptr() : nullptr;
}

PyObject* Current::absent() {
  refuse(ErrorKind::Runtime, "pyshmem is not running: call pyshmem.init() first");
}

}  // namespace pyshmem::core
