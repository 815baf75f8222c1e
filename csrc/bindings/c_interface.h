// The calls of <pyshmem/host.h>, and the way by which they leave all that is unusual to Python's own.
#pragma once

#include <pyshmem/host.h>

#include "python.h"

namespace pyshmem::core {

void bind_c_interface(nb::module_& module);

// Each of these needs the GIL.
namespace in_python {

int query(const char* name);
int transfer(const char* name, const pyshmem_array& target, const pyshmem_array& source, long pe,
             const long* size);
int put_signal(const char* name, const pyshmem_array& target, const pyshmem_array& source, long pe,
               const pyshmem_array& signal, const void* value, int sigop, const long* size);
// At most one of `old` and `fetch` is given.
void atomic(const char* name, const pyshmem_array& target, const void* cond, const void* value, long pe,
            void* old, const pyshmem_array* fetch);
// Returns the result of a test. Without a `value`, there is no comparison.
int wait(const char* name, const pyshmem_array& ivar, int cmp, const void* value, void* seen);
int wait_many(const char* prefix, int form, const pyshmem_array& ivars, int cmp, const pyshmem_array& values,
              const pyshmem_array* status, long* indices);
void call(const char* name);
void convert(const pyshmem_array& to, const pyshmem_array& from);

}  // namespace in_python
}  // namespace pyshmem::core
