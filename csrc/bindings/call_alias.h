// Lets a library's call that is made of our collectives stand for them: the PEs compare its description along
// with their own arguments, and errors speak of it.
#pragma once

#include <utility>

#include "csrc/common/signature.h"
#include "csrc/failure/activity.h"

namespace pyshmem::core {

// It applies to this thread's collectives for as long as it lives.
class CallAlias {
 public:
  CallAlias(const char* name, const char* description)
      : name_(name), description_(description), outer_(std::exchange(current_, this)) {
    ++living_;
  }
  CallAlias(const CallAlias&) = delete;
  ~CallAlias() { current_ = outer_, --living_; }

  static const char* name_for(const char* name, Activity& activity) {
    if (!living_ || !current_) [[likely]]
      return name;
    activity.set_dynamic_name(current_->name_);
    return current_->name_;
  }

  static void apply(Signature& signature) {
    if (!living_ || !current_) [[likely]]
      return;
    signature.name = current_->description_.name;
    signature.details = {};
    signature.fingerprint = mix(signature.fingerprint, current_->description_.fingerprint);
  }

 private:
  static inline thread_local const CallAlias* current_ = nullptr;
  static inline int living_ = 0;  // Guarded by the GIL. Thread-local storage would cost a function call.

  const char* const name_;
  const Signature description_;
  const CallAlias* const outer_;
};

}  // namespace pyshmem::core
