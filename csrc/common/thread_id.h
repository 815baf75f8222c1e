#pragma once

#include <sys/syscall.h>
#include <unistd.h>

namespace pyshmem::core {

// The C library has gettid only from version 2.30 on, which RHEL 8 lacks.
inline int thread_id() { return int(syscall(SYS_gettid)); }

}  // namespace pyshmem::core
